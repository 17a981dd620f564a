"""Which uses of which operators the kernels can compute, and as what step."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..core.operator import Call, Family, Operator, Spec
from ..core.promotion import standard_promotion
from ..fixedpoint.scales import divide, double, namespace
from ..ops.accumulate import has_wide_accumulator
from ..ops.binary import add_multipliers, product_multiplier
from ..ops.reductions import mean_multiplier, resolve_axes
from ..ops.windows import Window
from ..typing import Array
from .steps import Image, Kind, Pair, Step

KINDS = {
    "CONV_2D": Kind.CONVOLUTION,
    "FULLY_CONNECTED": Kind.CONVOLUTION,
    "DEPTHWISE_CONV_2D": Kind.DEPTHWISE,
    "MAX_POOL_2D": Kind.MAX_POOL,
    "AVERAGE_POOL_2D": Kind.AVERAGE_POOL,
    "MEAN": Kind.MEAN,
    "ADD": Kind.ADD,
    "SUB": Kind.ADD,
    "MUL": Kind.MULTIPLY,
    "CONCATENATION": Kind.JOIN,
    "SOFTMAX": Kind.SOFTMAX,
    "PAD": Kind.PAD,
    "RESIZE_BILINEAR": Kind.RESIZE,
    "SUM": Kind.SUM,
    "TRANSPOSE": Kind.MOVE,
    "SLICE": Kind.MOVE,
    "STRIDED_SLICE": Kind.MOVE,
    "BATCH_MATMUL": Kind.MATMUL,
    "SQUARED_DIFFERENCE": Kind.SQUARED_DIFFERENCE,
    "MAXIMUM": Kind.MAXIMUM,
    "MINIMUM": Kind.MINIMUM,
}
"""The kernel of each operator that has one. A function of one element needs no row."""

FUNCTIONS_OF_INT16 = {
    "QUANTIZE": Kind.REQUANTIZE,
    "RELU": Kind.REQUANTIZE,
    "GELU": Kind.INTERPOLATE,
    "EXP": Kind.INTERPOLATE,
    "LOG": Kind.INTERPOLATE,
    "LOGISTIC": Kind.LOGISTIC,
    "TANH": Kind.TANH,
    "RSQRT": Kind.INVERSE_ROOT,
}
"""Those that need less than a table of all 65536 results, which training would fill at every step."""

LAYERS_OF_INT16 = {Kind.CONVOLUTION: Kind.CONVOLUTION16, Kind.DEPTHWISE: Kind.DEPTHWISE16}

BINARY = (Kind.ADD, Kind.MULTIPLY)

MOST_GROUPS = 16
"""A grouped convolution runs as a full one with zeros, which pays only while the groups are few."""

LARGEST_TENSOR = 2**28
"""Elements of one sample. The kernels count its bytes in 32 bits."""

DEEPEST_SUM = 2**16
"""Products in one sum of a batched product or an int16 layer. In XLA, twice as many can overflow."""

MOST_INT16_TAPS = 511
"""Of a depthwise filter. Its sum then fits 32 bits."""

LARGEST_INT16_WINDOW = 2**15
"""Of a pooling, for the same reason."""


def kind_of(operator: Operator) -> Kind | None:
    """A function of one element is looked up in a table that the operator itself fills."""
    gives_floats = operator.kinds_of_result(0) == "f"
    return Kind.TABLE if operator.is_lookup and not gives_floats else KINDS.get(operator.name)


def subtracts(operator: Operator) -> bool:
    return operator.name == "SUB"


def slides(operator: Operator) -> bool:
    """Whether it moves a window over an image."""
    return operator.family in (Family.CONVOLUTION, Family.POOL)


def data_operands(operator: Operator) -> int:
    """How many operands, from the first, change with each sample."""
    return 2 if kind_of(operator) in BINARY else 1


def reads(operator: Operator, call: Call) -> tuple[int, ...]:
    """Those operands, in the order in which the step takes them: one that repeats comes second."""
    if kind_of(operator) not in BINARY:
        return (0,)
    return (0, 1) if repeats_in(call.inputs[1], call.inputs[0]) else (1, 0)


def repeats_in(row: Spec | None, whole: Spec | None) -> bool:
    """Whether `row` has the shape of `whole`, or broadcasts to it along the leading axes only."""
    if row is None or whole is None or not is_feature_map(row):
        return False
    ends = (tuple(whole.shape[start:]) for start in range(len(whole.shape) + 1))
    repeats = any(tuple(row.shape) == (1,) * (len(row.shape) - len(end)) + end for end in ends)
    return row.dtype == whole.dtype and repeats


def has_kernel(operator: Operator) -> bool:
    """Whether `describe` knows this operator."""
    return kind_of(operator) in _DESCRIBE


def supports(operator: Operator, call: Call, *constants: Array | None) -> bool:
    """Whether `describe` takes this 8-bit call, if it is valid. `constants` are the operands after its data."""
    kind, data = kind_of(operator), call.inputs[: data_operands(operator)]
    if kind not in _DESCRIBE or not all(map(is_feature_map, (*data, call.output))):
        return False
    if kind is Kind.TABLE:
        return True
    if any(spec.dtype != call.output.dtype for spec in data):
        return False
    if kind in BINARY:
        return len(data) == 2 and (repeats_in(data[0], data[1]) or repeats_in(data[1], data[0]))
    return _supports_shapes(operator, call, constants)


def supports_int16(operator: Operator, call: Call, *constants: Array | None) -> bool:
    """The same for a layer, a pooling or a reduction of int16."""
    if not has_kernel(operator) or operator.is_elementwise:
        return False
    if not all(is_activation(spec) and spec.dtype == np.int16 for spec in (call.input, call.output)):
        return False
    if not _supports_shapes(operator, call, constants):
        return False
    if operator.weights is None:
        return not slides(operator) or math.prod(call["window"]) <= LARGEST_INT16_WINDOW
    shape = call.inputs[1].shape
    return (
        math.prod(shape[1:3]) <= MOST_INT16_TAPS
        if operator.is_depthwise
        else math.prod(shape[1:]) <= DEEPEST_SUM
    )


def _supports_shapes(operator: Operator, call: Call, constants: Sequence[Array | None]) -> bool:
    if operator.weights is not None and not _supports_weights(operator, call):
        return False
    if slides(operator):
        return _padded_size(call) <= LARGEST_TENSOR
    if operator.family is Family.REDUCTION:
        listed = np.ravel(np.asarray(constants[:1]))
        over = sorted({int(axis) % max(len(call.input.shape), 1) for axis in listed})
        return bool(over) and over[-1] - over[0] + 1 == len(over)
    return True


def _padded_size(call: Call) -> int:
    """At least the elements of the image, with the most padding that a window may need."""
    size = call["window"] if "window" in call.attrs else call.inputs[1].shape[1:3]
    steps = zip(call.input.shape[1:3], size, call.attrs.get("dilation", (1, 1)), call["stride"], strict=False)
    sides = (side + int(window) * int(dilation) + int(stride) for side, window, dilation, stride in steps)
    return math.prod((*sides, *call.input.shape[3:]))


def _supports_weights(operator: Operator, call: Call) -> bool:
    if len(call.inputs) < 2:
        return False
    x, weights = call.inputs[:2]
    if not _is_bytes(weights) or weights.dtype != (np.int8 if x.dtype == np.int16 else x.dtype):
        return False
    if slides(operator):
        if len(x.shape) != 4 or len(weights.shape) != 4:
            return False
        multiplies_channels = operator.is_depthwise and weights.shape[3] != x.shape[3]
        depth = 1 if multiplies_channels else weights.shape[3]
        if x.shape[3] > MOST_GROUPS * depth:
            return False
    if weights.dtype == np.uint8:
        return weights.zero_point.size == 1
    return isinstance(weights.zero_point, jax.Array) or not weights.zero_point.any()


def is_feature_map(spec: Spec) -> bool:
    """Whether the kernels take this tensor as 8-bit data."""
    return _is_bytes(spec) and spec.scale.size == 1


def is_activation(spec: Spec | None) -> bool:
    """Whether the kernels take this tensor as data of 8 or 16 bits."""
    return spec is not None and _is_quantized(spec, (np.int8, np.uint8, np.int16)) and spec.scale.size == 1


def _is_bytes(spec: Spec | None) -> bool:
    return spec is not None and _is_quantized(spec, (np.int8, np.uint8))


def _is_quantized(spec: Spec, types: Sequence[type]) -> bool:
    """Whether it has a scale, one of these types, and a size that the kernels take."""
    if spec.scale is None or spec.dtype not in types:
        return False
    return spec.shape is None or 0 < math.prod(spec.shape) <= LARGEST_TENSOR


def describe(operator: Operator, call: Call, *constants: Array | None) -> Step:
    """The step for a supported call, from the operands after its data."""
    step = _DESCRIBE[kind_of(operator)](operator, call, *constants)
    if call.input.dtype != np.int16 or operator.weights is None:
        return step
    bias = call.inputs[2] if len(call.inputs) > 2 else None
    wide_sums = has_wide_accumulator(call.input, bias, call.attrs.get("quantized_bias_type", 0))
    return dataclasses.replace(step, kind=LAYERS_OF_INT16[step.kind], wide_sums=wide_sums)


def geometry(operator: Operator, call: Call) -> Step | None:
    """The step of a backward pass, without its weights, or None where the kernels have none."""
    kind = kind_of(operator)
    assert kind is not None
    if operator.is_elementwise:
        sizes = [math.prod(call.inputs[index].shape) for index in reads(operator, call)]
        if kind is Kind.ADD and sizes[0] != sizes[1]:
            return None
        return plain_step(call, kind, (sizes[0], 1, 1), (sizes[0], 1, 1), second_size=sizes[-1])
    if operator.weights is None:
        return _pool(operator, call)
    weights = call.inputs[1].shape
    if weights[3] != call.input.shape[3]:
        return None
    step = _sliding(call, kind, weights[1:3], weights[operator.weights[1]])
    if kind is Kind.CONVOLUTION and step.kernel == (1, 1) == step.stride:  # One long row is copied fastest.
        (pixels, _, depth), filters = step.input, step.output[2]
        return dataclasses.replace(step, input=(1, pixels, depth), output=(1, pixels, filters))
    return step


def plain_step(call: Call, kind: Kind, image: Image, output: Image, **fields: Any) -> Step:
    """A step with the types, zero points and bounds of a call."""
    return Step(
        kind,
        image,
        output,
        unsigned_input=call.input.dtype == np.uint8,
        unsigned_output=call.output.dtype == np.uint8,
        input_width=call.input.dtype.itemsize,
        output_width=call.output.dtype.itemsize,
        input_zero=call.input.zero_point,
        output_zero=call.output.zero_point,
        bounds=call.bounds(),
        **fields,
    )


def _sliding(call: Call, kind: Kind, size: Pair, channels: int, **fields: Any) -> Step:
    window = Window.of(call, call.input, tuple(size))
    if kind is Kind.CONVOLUTION and window.size == (1, 1) == tuple(window.stride):
        pixels = math.prod(window.image)
        return plain_step(call, kind, (pixels, 1, call.input.shape[3]), (pixels, 1, channels), **fields)
    fields.update(kernel=window.size, stride=window.stride, dilation=window.dilation)
    before = tuple(before for before, _ in window.padding)
    return plain_step(call, kind, call.input.shape[1:], (*window.output, channels), before=before, **fields)


def _weighted(call: Call, weights: Array, bias: Array | None) -> dict[str, Any]:
    multiplier, shift = product_multiplier(call)
    unsigned = weights.dtype == np.uint8
    return {
        "weights": weights,
        "unsigned_weights": unsigned,
        "second_zero": call.inputs[1].zero_point if unsigned else 0,
        "bias": 0 if bias is None else bias,
        "multiplier": multiplier,
        "shift": shift,
    }


def _convolution(operator: Operator, call: Call, weights: Array, bias: Array | None = None) -> Step:
    if not slides(operator):
        return _dense(call, weights, bias)
    filters, height, width, depth = weights.shape
    groups = call.input.shape[3] // depth
    if groups > 1:
        xp = namespace(weights, call.inputs[1].zero_point)
        group_of_filter = np.arange(filters) // (filters // groups)
        own = group_of_filter[:, None, None, None] == np.arange(groups * depth) // depth
        zero = call.inputs[1].zero_point.ravel()[0].astype(weights.dtype)
        weights = xp.where(own, xp.tile(weights, (1, 1, 1, groups)), zero)
    return _sliding(call, Kind.CONVOLUTION, (height, width), filters, **_weighted(call, weights, bias))


def _depthwise(operator: Operator, call: Call, weights: Array, bias: Array | None = None) -> Step:
    channels = weights.shape[3]
    if channels != call.input.shape[3]:
        return _convolution(operator, call, weights.transpose(3, 1, 2, 0), bias)
    return _sliding(call, Kind.DEPTHWISE, weights.shape[1:3], channels, **_weighted(call, weights, bias))


def _dense(call: Call, weights: Array, bias: Array | None) -> Step:
    units, depth = weights.shape
    rows = math.prod(call.input.shape) // depth
    fields = _weighted(call, weights, bias)
    if call.arithmetic == "litert":
        factor = divide(double(call.input.scale) * double(call.inputs[1].scale), call.output.scale)
        bits = double(factor).view(np.int64)
        fields.update(in_float64=True, multiplier=bits, shift=bits >> 32)
    return plain_step(call, Kind.CONVOLUTION, (rows, 1, depth), (rows, 1, units), **fields)


def elementwise(operator: Operator, call: Call, whole: int | None = None) -> Step:
    """The step of ADD, SUB or MUL, whose first input is operand `whole`. The other one may repeat."""
    whole = reads(operator, call)[0] if whole is None else whole
    first, second = call.inputs[whole], call.inputs[1 - whole]
    flat = (math.prod(first.shape), 1, 1)
    fields = {"second_size": math.prod(second.shape), "second_zero": second.zero_point}
    kind = KINDS[operator.name]
    if kind is Kind.MULTIPLY:
        multiplier, shift = product_multiplier(call)
    else:
        *addends, (multiplier, shift) = add_multipliers(call, spare_bits=20)
        if subtracts(operator):
            addends[1] = (-addends[1][0], addends[1][1])
        fields["addend_rescaling"] = (*addends[whole], *addends[1 - whole])
    step = plain_step(call, kind, flat, flat, multiplier=multiplier, shift=shift, **fields)
    return dataclasses.replace(step, input_zero=first.zero_point)


def _pool(operator: Operator, call: Call) -> Step:
    return _sliding(call, KINDS[operator.name], call["window"], call.input.shape[3])


def _mean(operator: Operator, call: Call, axes: np.ndarray) -> Step:
    shape = call.input.shape
    over = resolve_axes(axes, len(shape))
    start, end = over[0], over[-1] + 1
    rows, count, channels = map(math.prod, (shape[:start], shape[start:end], shape[end:]))
    kind = KINDS[operator.name]
    step = plain_step(call, kind, (rows, count, channels), (rows, 1, channels), kernel=(1, count))
    return step.rescaled(*mean_multiplier(call, count if kind is Kind.MEAN else 1))


def every_result(operator: Operator, call: Call) -> tuple[np.ndarray, Array]:
    """For a function of one element: each input in the order of its byte, and its result."""
    inputs = np.arange(256, dtype=np.uint8).view(call.input.dtype)
    return inputs, results_at(operator, call, inputs)


def results_at(operator: Operator, call: Call, inputs: np.ndarray) -> Array:
    """The results of a function of one element. They are a NumPy array unless a scale is traced."""
    parts = (part for spec in (call.input, call.output) for part in (spec.scale, spec.zero_point))
    if namespace(*parts) is not np:
        return operator.evaluate(call, inputs)[0]
    eagerly = jax.ensure_compile_time_eval()
    with eagerly, jax.enable_x64(True), standard_promotion(), jax.transfer_guard("allow"):
        return np.asarray(operator.evaluate(call, inputs)[0])


def _table(operator: Operator, call: Call) -> Step:
    flat = (math.prod(call.input.shape), 1, 1)
    return Step(Kind.TABLE, flat, flat, weights=every_result(operator, call)[1])


_DESCRIBE: dict[Kind | None, Callable[..., Step]] = {
    Kind.CONVOLUTION: _convolution,
    Kind.DEPTHWISE: _depthwise,
    Kind.MAX_POOL: _pool,
    Kind.AVERAGE_POOL: _pool,
    Kind.MEAN: _mean,
    Kind.SUM: _mean,
    Kind.ADD: elementwise,
    Kind.MULTIPLY: elementwise,
    Kind.TABLE: _table,
}
"""plans.py and runs.py describe the other kinds."""
