"""Which uses of which operators the kernels can compute, and as what step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..core.operator import Call, Operator, Spec
from ..fixedpoint.scales import divide, double, namespace
from ..ops.accumulate import output_multiplier
from ..ops.binary import add_multipliers, product_multiplier
from ..ops.reductions import mean_multiplier, resolve_axes
from ..ops.windows import Window
from ..typing import Array
from .steps import Kind, Step

TABLES = frozenset(
    "ABS ELU EXP GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 "  # noqa: SIM905
    "RSQRT SQRT TANH".split()
)
"""Functions of one element. They are looked up in a table that the operator itself fills."""

ELEMENTWISE = {"ADD": Kind.ADD, "SUB": Kind.ADD, "MUL": Kind.MULTIPLY}

MOST_GROUPS = 16
"""A grouped convolution runs as a full one with zeros, which pays only while the groups are few."""

LARGEST_TENSOR = 2**28
"""Bytes of one sample. The kernels count within a sample in 32 bits."""


def data_operands(operator: Operator) -> int:
    """How many operands, from the first, change with each sample."""
    return 2 if operator.name in ELEMENTWISE else 1


def reads(operator: Operator, call: Call) -> tuple[int, ...]:
    """Those operands, in the order in which the step takes them: one that repeats comes second."""
    if operator.name not in ELEMENTWISE:
        return (0,)
    return (0, 1) if repeats_in(call.inputs[1], call.inputs[0]) else (1, 0)


def repeats_in(row: Spec | None, whole: Spec | None) -> bool:
    """Whether `row` has the shape of `whole`, or broadcasts to it along the leading axes only."""
    if row is None or whole is None or not (is_bytes(row) and row.scale.size == 1):
        return False
    ends = (tuple(whole.shape[start:]) for start in range(len(whole.shape) + 1))
    return row.dtype == whole.dtype and any(
        tuple(row.shape) == (1,) * (len(row.shape) - len(end)) + end for end in ends
    )


def has_kernel(operator: Operator) -> bool:
    """Whether a call to the kernels can pay for this operator alone."""
    return operator.name in _DESCRIBE


def supports(operator: Operator, call: Call, *constants: Array) -> bool:
    """Whether the kernels compute this call, if it is valid. `constants` are the operands after its data."""
    name, data = operator.name, call.inputs[: data_operands(operator)]
    if name not in _DESCRIBE or not all(
        is_bytes(spec) and spec.scale.size == 1 for spec in (*data, call.output)
    ):
        return False
    if name in TABLES:
        return True
    if any(spec.dtype != call.output.dtype for spec in data):
        return False
    if name in ELEMENTWISE:
        return len(data) == 2 and (repeats_in(*data) or repeats_in(*data[::-1]))
    if operator.weights is not None and not (
        len(call.inputs) > 1 and _supports_weights(name, *call.inputs[:2])
    ):
        return False
    if name.endswith("_2D"):
        return _padded_size(call) <= LARGEST_TENSOR
    if name == "MEAN":
        over = sorted({int(axis) % max(len(call.input.shape), 1) for axis in np.ravel(constants[:1])})
        return bool(over) and over[-1] - over[0] + 1 == len(over)
    return True


def _padded_size(call: Call) -> int:
    """At least the elements of the image, with all that a window may reach beyond it."""
    size = call["window"] if "window" in call.attrs else call.inputs[1].shape[1:3]
    steps = zip(call.input.shape[1:3], size, call.attrs.get("dilation", (1, 1)), call["stride"], strict=False)
    sides = (side + int(taps) * int(dilation) + int(stride) for side, taps, dilation, stride in steps)
    return math.prod((*sides, *call.input.shape[3:]))


def _supports_weights(name: str, x: Spec, weights: Spec) -> bool:
    if not is_bytes(weights) or weights.dtype != x.dtype:
        return False
    if name != "FULLY_CONNECTED":
        if len(x.shape) != 4 or len(weights.shape) != 4:
            return False
        depth = x.shape[3] if weights.shape[3] == x.shape[3] else weights.shape[3] if name == "CONV_2D" else 1
        if x.shape[3] > MOST_GROUPS * depth:
            return False
    if weights.dtype == np.uint8:
        return weights.zero_point.size == 1
    return isinstance(weights.zero_point, jax.Array) or not weights.zero_point.any()


def is_bytes(spec: Spec | None) -> bool:
    """Whether this is a quantized 8-bit tensor of a size that the kernels take."""
    if spec is None or spec.scale is None or spec.dtype not in (np.int8, np.uint8):
        return False
    return spec.shape is None or 0 < math.prod(spec.shape) <= LARGEST_TENSOR


def describe(operator: Operator, call: Call, *constants: Array) -> Step:
    """The step for a supported call, from the operands after its data."""
    return _DESCRIBE[operator.name](operator, call, *constants)


def geometry(operator: Operator, call: Call) -> Step | None:
    """The step of a backward pass, without its weights, or None where the kernels have none."""
    if operator.name in TABLES or operator.name in ELEMENTWISE:
        sizes = [math.prod(call.inputs[index].shape) for index in reads(operator, call)]
        kind = ELEMENTWISE.get(operator.name, Kind.TABLE)
        if kind is Kind.ADD and sizes[0] != sizes[1]:
            return None
        return plain_step(call, kind, (sizes[0], 1, 1), (sizes[0], 1, 1), second_size=sizes[-1])
    if operator.weights is None:
        return _pool(operator, call)
    weights = call.inputs[1].shape
    if weights[3] != call.input.shape[3]:
        return None
    kind = Kind.CONVOLUTION if operator.name == "CONV_2D" else Kind.DEPTHWISE
    step = _sliding(call, kind, weights[1:3], weights[operator.weights[1]])
    if kind is Kind.CONVOLUTION and step.kernel == (1, 1) == step.stride:  # One long row is copied fastest.
        (pixels, _, depth), filters = step.input, step.output[2]
        return dataclasses.replace(step, input=(1, pixels, depth), output=(1, pixels, filters))
    return step


def plain_step(call: Call, kind: Kind, image: Any, output: Any, **fields: Any) -> Step:
    """A step with the types, zero points and bounds of a call."""
    return Step(
        kind,
        image,
        output,
        unsigned_input=call.input.dtype == np.uint8,
        unsigned_output=call.output.dtype == np.uint8,
        input_zero=call.input.zero_point,
        output_zero=call.output.zero_point,
        bounds=call.bounds(),
        **fields,
    )


def _sliding(call: Call, kind: Kind, size: Any, channels: int, **fields: Any) -> Step:
    window = Window.of(call, call.input, tuple(size))
    if kind is Kind.CONVOLUTION and window.size == (1, 1) == tuple(window.stride):
        pixels = math.prod(window.image)
        return plain_step(call, kind, (pixels, 1, call.input.shape[3]), (pixels, 1, channels), **fields)
    geometry = {"kernel": window.size, "stride": window.stride, "dilation": window.dilation}
    before = tuple(before for before, _ in window.padding)
    return plain_step(
        call, kind, call.input.shape[1:], (*window.output, channels), before=before, **geometry, **fields
    )


def _weighted(call: Call, weights: Array, bias: Array | None) -> dict[str, Any]:
    multiplier, shift = output_multiplier(call, *call.inputs[:2])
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
    filters, height, width, depth = weights.shape
    groups = call.input.shape[3] // depth
    if groups > 1:
        xp = namespace(weights, call.inputs[1].zero_point)
        own = (np.arange(filters) // (filters // groups))[:, None, None, None] == np.arange(
            groups * depth
        ) // depth
        zero = call.inputs[1].zero_point.ravel()[0].astype(weights.dtype)
        weights = xp.where(own, xp.tile(weights, (1, 1, 1, groups)), zero)
    return _sliding(call, Kind.CONVOLUTION, (height, width), filters, **_weighted(call, weights, bias))


def _depthwise(operator: Operator, call: Call, weights: Array, bias: Array | None = None) -> Step:
    channels = weights.shape[3]
    if channels != call.input.shape[3]:
        return _convolution(operator, call, weights.transpose(3, 1, 2, 0), bias)
    return _sliding(call, Kind.DEPTHWISE, weights.shape[1:3], channels, **_weighted(call, weights, bias))


def _dense(operator: Operator, call: Call, weights: Array, bias: Array | None = None) -> Step:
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
    if operator.name == "MUL":
        multiplier, shift = product_multiplier(call)
    else:
        *addends, (multiplier, shift) = add_multipliers(call, spare_bits=20)
        if operator.name == "SUB":
            addends[1] = (-addends[1][0], addends[1][1])
        fields["addend_rescaling"] = (*addends[whole], *addends[1 - whole])
    step = plain_step(
        call, ELEMENTWISE[operator.name], flat, flat, multiplier=multiplier, shift=shift, **fields
    )
    return dataclasses.replace(step, input_zero=first.zero_point)


def _pool(operator: Operator, call: Call) -> Step:
    kind = Kind.MAX_POOL if operator.name == "MAX_POOL_2D" else Kind.AVERAGE_POOL
    return _sliding(call, kind, call["window"], call.input.shape[3])


def _mean(operator: Operator, call: Call, axes: np.ndarray) -> Step:
    shape = call.input.shape
    over = resolve_axes(axes, len(shape))
    rows, count, channels = map(
        math.prod, (shape[: over[0]], shape[over[0] : over[-1] + 1], shape[over[-1] + 1 :])
    )
    multiplier, shift = mean_multiplier(call, count)
    signed_zero = call.input.zero_point - (128 if call.input.dtype == np.uint8 else 0)
    fields = {"kernel": (1, count), "bias": -count * signed_zero, "multiplier": multiplier, "shift": shift}
    return plain_step(call, Kind.MEAN, (rows, count, channels), (rows, 1, channels), **fields)


def every_result(operator: Operator, call: Call) -> tuple[np.ndarray, Array]:
    """For a function of one element: each input in the order of its byte, and its result."""
    inputs = np.arange(256, dtype=np.uint8).view(call.input.dtype)
    parts = (part for spec in (call.input, call.output) for part in (spec.scale, spec.zero_point))
    if namespace(*parts) is not np:
        return inputs, operator.evaluate(call, inputs)[0]
    with (
        jax.ensure_compile_time_eval(),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
    ):
        return inputs, np.asarray(operator.evaluate(call, inputs)[0])


def _table(operator: Operator, call: Call) -> Step:
    flat = (math.prod(call.input.shape), 1, 1)
    return Step(Kind.TABLE, flat, flat, weights=every_result(operator, call)[1])


_DESCRIBE: dict[str, Callable[..., Step]] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _dense,
    "MAX_POOL_2D": _pool,
    "AVERAGE_POOL_2D": _pool,
    "MEAN": _mean,
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(TABLES, _table),
}
