"""Which uses of which operators have a native backward pass, and the sizes that its kernel needs."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..core.operator import PASSES_CLIPPED, Call, Operator, Scale, Spec
from ..ops.reductions import resolve_axes
from ..ops.windows import Window
from ..typing import Array

Shape = tuple[int, ...]


class Kind(enum.IntEnum):
    """As in kernels/gradient.h."""

    CONVOLUTION = 0
    DEPTHWISE = 1
    DENSE = 2
    MAX_POOL = 3
    AVERAGE_POOL = 4
    MEAN = 5
    SOFTMAX = 6
    TABLE = 7
    SIGMOID = 8
    QUANTIZE = 9
    ADD = 10
    SUBTRACT = 11
    MULTIPLY = 12
    SQUARED_DIFFERENCE = 13
    MAXIMUM = 14
    MINIMUM = 15


TYPES = (np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int16), np.dtype(np.float32))
"""In the order of `Type` in kernels/gradient.h."""

MOST_AXES = 6
"""Of a broadcast, once neighbours that broadcast alike are merged."""

MOST_ELEMENTS = 2**31 - 1
"""Of an array, or of a padded image. Sizes reach the kernels in 32 bits."""

MOST_UNITS = 2**16
"""Of a matrix product, whose scratch memory grows with them."""

FEWEST_PIXELS = 4
"""A convolution takes one sample at a time. For a smaller image, XLA's product over the batch is faster."""


@dataclasses.dataclass(frozen=True)
class Use:
    """An operator on a whole batch, which has an axis for each enclosing `vmap`."""

    operator: Operator
    call: Call
    """With the shapes of one sample."""
    batch: Shape
    operand_batches: Sequence[Shape]
    """`batch`, with 1 where the samples share that operand."""
    values: Sequence[Array | None]

    @property
    def samples(self) -> int:
        return math.prod(self.batch)


@dataclasses.dataclass(frozen=True)
class Backward:
    """One call of a kernel. Its class in kernels/gradient_*.h says what the sizes and the factor are."""

    kind: Kind
    sizes: Sequence[int]
    factor: float = 1.0
    operands: int = 1
    """How many of the operator's it reads."""

    def header(self, operator: Operator, call: Call, per_channel: Sequence[bool]) -> np.ndarray:
        """`Header` in kernels/gradient.h, and then the sizes. `per_channel` is for the second operand."""
        second = call.inputs[self.operands - 1]
        types = [TYPES.index(spec.dtype) for spec in (call.input, second, call.output)]
        clipping = [operator.scale is Scale.OWN, bool(call.attrs.get(PASSES_CLIPPED))]
        floats = np.array([*call.activation, self.factor], np.float32).view(np.int32)
        return np.array([self.kind, *types, *per_channel, *clipping, *floats, *self.sizes], np.int32)


def has_backward(operator: Operator) -> bool:
    """Whether the kernels have a backward pass for some uses of this operator."""
    return operator.name in _DESCRIBE or (operator.is_lookup and operator.kinds_of_result(0) != "f")


def describe(use: Use) -> Backward | None:
    """The backward pass of a use, or None where the kernels have none."""
    operator, call = use.operator, use.call
    specs = [*zip(call.inputs, use.operand_batches, strict=True), (call.output, use.batch)]
    sizes = [math.prod((*batch, *spec.shape)) for spec, batch in specs if spec is not None]
    if not (has_backward(operator) and min(sizes) > 0 and max(sizes) <= MOST_ELEMENTS):
        return None
    takes_floats = operator.rounds_operand and call.input.dtype == np.float32
    if not (_is_activation(call.output) and (_is_activation(call.input) or takes_floats)):
        return None
    describer = _DESCRIBE.get(operator.name, _function)
    batches = use.operand_batches
    if describer is not _binary and batches[0] != use.batch:
        return None
    if operator.weights is not None and any(math.prod(batch) > 1 for batch in batches[1:]):
        return None
    return describer(use)


def _is_quantized(spec: Spec) -> bool:
    return spec.scale is not None and spec.dtype in TYPES[:3]


def _is_activation(spec: Spec) -> bool:
    return _is_quantized(spec) and spec.scale.size == spec.zero_point.size == 1


def _has_plain_weights(use: Use) -> bool:
    """Whether the weights have one scale or one for each output channel, and the bias one value for each."""
    assert use.operator.weights is not None
    (_, weights, *biases), (_, axis) = use.call.inputs, use.operator.weights
    if not (_is_activation(weights) or (_is_quantized(weights) and weights.axis == axis)):
        return False
    return all(bias is None or bias.shape == (weights.shape[axis],) for bias in biases)


def _matrices(
    stacks: int, rows: int, units: int, depth: int, transposed: Sequence[bool] = (False, False)
) -> Backward | None:
    sizes = (stacks, rows, units, depth, *transposed)
    return Backward(Kind.DENSE, sizes, operands=2) if units <= MOST_UNITS else None


def _dense(use: Use) -> Backward | None:
    if not _has_plain_weights(use):
        return None
    x, weights = use.call.inputs[:2]
    units, depth = weights.shape[0], weights.shape[-1]
    return _matrices(1, use.samples * math.prod(x.shape) // depth, units, depth)


def _batch_matmul(use: Use) -> Backward | None:
    call = use.call
    if not _is_activation(call.inputs[1]):
        return None
    *stacks, rows, units = use.batch + tuple(call.output.shape)
    a, b = (math.prod(shape[:-2]) for shape in _aligned(use))
    depth = call.input.shape[-2 if call["adj_x"] else -1]
    transposed = (bool(call["adj_x"]), not call["adj_y"])
    if a == b == math.prod(stacks):
        return _matrices(a, rows, units, depth, transposed)
    return _matrices(1, a * rows, units, depth, transposed) if b == 1 and not call["adj_x"] else None


def _windows(use: Use, window: Window) -> Shape | None:
    count, *image = use.call.input.shape
    steps = zip(image, window.size, window.dilation, window.stride, strict=False)
    padded = math.prod(
        side + int(size) * int(dilation) + int(stride) for side, size, dilation, stride in steps
    )
    if padded * image[2] > MOST_ELEMENTS // 2:
        return None
    before = (before for before, _ in window.padding)
    shapes = (use.samples * count, *image, *use.call.output.shape[1:])
    return (*shapes, *window.size, *window.stride, *window.dilation, *before)


def _convolution(use: Use) -> Backward | None:
    x, weights = use.call.inputs[:2]
    if not _has_plain_weights(use) or weights.shape[3] != x.shape[3]:
        return None
    window = Window.of(use.call, x, weights.shape[1:3])
    is_depthwise = use.operator.is_depthwise
    if not is_depthwise and tuple(window.size) == (1, 1) == tuple(window.stride):
        return _dense(use)
    sizes = _windows(use, window)
    if sizes is None or (not is_depthwise and math.prod(window.output) < FEWEST_PIXELS):
        return None
    return Backward(Kind.DEPTHWISE if is_depthwise else Kind.CONVOLUTION, sizes, operands=2)


def _pool(use: Use) -> Backward | None:
    sizes = _windows(use, Window.of(use.call, use.call.input, tuple(use.call["window"])))
    return None if sizes is None else Backward(_KINDS[use.operator.name], sizes)


def _sum(use: Use) -> Backward | None:
    """Over adjacent axes."""
    shape = use.call.input.shape
    over = resolve_axes(np.asarray(use.values[1]), len(shape))
    if not over or over[-1] - over[0] + 1 != len(over):
        return None
    start, end = over[0], over[-1] + 1
    rows, length, channels = map(math.prod, (shape[:start], shape[start:end], shape[end:]))
    return Backward(Kind.MEAN, (use.samples * rows, length, channels))


def _mean(use: Use) -> Backward | None:
    found = _sum(use)
    return None if found is None else dataclasses.replace(found, factor=1 / found.sizes[1])


def _softmax(use: Use) -> Backward:
    *rows, length = use.call.input.shape
    return Backward(Kind.SOFTMAX, (use.samples * math.prod(rows), length, 1), use.call["beta"])


def _unary(use: Use, kind: Kind, factor: float = 1.0) -> Backward:
    return Backward(kind, (use.samples * math.prod(use.call.input.shape),), factor)


def _function(use: Use) -> Backward:
    """A table of slopes would be too long for int16. There the kernel only clips, as for a sum of one term."""
    if use.call.input.dtype.itemsize == 1:
        return _unary(use, Kind.TABLE)
    shape = (*use.batch, *use.call.input.shape)
    sizes = _broadcast(shape, [shape, shape])
    assert sizes is not None
    return Backward(Kind.ADD, sizes)


def _aligned(use: Use) -> list[Shape]:
    """The shapes of two operands, with as many axes as the result of the whole batch has."""
    rank = len(use.call.output.shape)
    pairs = zip(use.call.inputs, use.operand_batches, strict=True)
    return [(*batch, *(1,) * (rank - len(spec.shape)), *spec.shape) for spec, batch in pairs]


def _binary(use: Use) -> Backward | None:
    sizes = _broadcast((*use.batch, *use.call.output.shape), _aligned(use))
    if sizes is None or not _is_activation(use.call.inputs[1]):
        return None
    return Backward(_KINDS[use.operator.name], sizes, operands=2)


def _broadcast(result: Shape, operands: Sequence[Shape]) -> Shape | None:
    """`Broadcast` in kernels/gradient_elementwise.h."""
    axes = [axis for axis, size in enumerate(result) if size > 1]
    alike = itertools.groupby(axes, lambda axis: [shape[axis] > 1 for shape in operands])
    merged = [(math.prod(result[axis] for axis in group), varies) for varies, group in alike]
    merged = merged or [(1, [True, True])]
    if len(merged) > MOST_AXES:
        return None
    unused = (0,) * (MOST_AXES - len(merged))
    fields = [len(merged), *(size for size, _ in merged), *unused]
    for side in range(2):
        own = [size if varies[side] else 1 for size, varies in merged]
        fields += [
            math.prod(own[axis + 1 :]) if varies[side] else 0 for axis, (_, varies) in enumerate(merged)
        ]
        fields += unused
    return tuple(fields)


_KINDS = {
    "MAX_POOL_2D": Kind.MAX_POOL,
    "AVERAGE_POOL_2D": Kind.AVERAGE_POOL,
    "ADD": Kind.ADD,
    "SUB": Kind.SUBTRACT,
    "MUL": Kind.MULTIPLY,
    "SQUARED_DIFFERENCE": Kind.SQUARED_DIFFERENCE,
    "MAXIMUM": Kind.MAXIMUM,
    "MINIMUM": Kind.MINIMUM,
}

_DESCRIBE: dict[str, Callable[[Use], Backward | None]] = {
    **{name: _binary if kind >= Kind.ADD else _pool for name, kind in _KINDS.items()},
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _batch_matmul,
    "MEAN": _mean,
    "SUM": _sum,
    "SOFTMAX": _softmax,
    "QUANTIZE": lambda use: _unary(use, Kind.QUANTIZE),
    "LOGISTIC": lambda use: _unary(use, Kind.SIGMOID),
    "TANH": lambda use: _unary(use, Kind.SIGMOID, 2.0),
}
"""Any other function of one element needs no row."""
