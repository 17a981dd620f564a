"""The roles of a node's operands, and the phrases that rules make from them."""

from collections.abc import Iterable

import numpy as np

from ...core.operator import Family
from ...graph import Node, Tensor
from ...ops.registry import names_in, names_where

CONVOLUTIONS = names_in(Family.CONVOLUTION)
WEIGHTED = CONVOLUTIONS | {"FULLY_CONNECTED"}
POOLS = frozenset({"AVERAGE_POOL_2D", "MAX_POOL_2D"})
RESHAPES = names_in(Family.RESHAPE)
RESIZES = names_in(Family.RESIZE)
PADS = names_in(Family.PAD)
CLAMPS = names_in(Family.CLAMP)
FUNCTIONS = names_where(lambda operator: operator.is_lookup and operator.family is not Family.CONVERSION)
"""The quantized functions of one element."""
BINARY = frozenset({"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"})
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"

# The positions of the feature maps, for operators that have no definition to ask.
_FEATURES = {"CONV_3D": (0,), "ASSIGN_VARIABLE": (1,), "READ_VARIABLE": (), "ethos-u": ()}


def operand(node: Node, position: int) -> Tensor | None:
    return node.inputs[position] if position < len(node.inputs) else None


def feature_inputs(node: Node) -> list[Tensor]:
    """The operands that hold data, as opposed to weights and parameters."""
    positions = _FEATURES.get(node.op, node.operator.feature_operands(len(node.inputs)))
    return [tensor for i in positions if (tensor := operand(node, i))]


def feature_maps(node: Node) -> list[Tensor]:
    return [] if node.op == "ethos-u" else [*feature_inputs(node), *node.outputs]


def with_weights(node: Node) -> list[Tensor]:
    """The feature maps, and the weights if there are some."""
    return feature_maps(node) + (list(node.inputs[1:2]) if node.op in WEIGHTED else [])


def tensors(node: Node) -> list[Tensor]:
    return [tensor for tensor in (*node.inputs, *node.outputs) if tensor]


def main_input(node: Node) -> Tensor:
    return feature_inputs(node)[0]


def weights(node: Node) -> Tensor:
    return node.inputs[1]


def bias(node: Node) -> Tensor | None:
    return operand(node, 3 if node.op == "TRANSPOSE_CONV" else 2)


def integers(tensor: Tensor) -> list[int]:
    """The values of a constant operand, flat."""
    return [int(value) for value in np.asarray(tensor.data).ravel()]


def reduced_axes(node: Node) -> list[int]:
    return sorted({axis % len(node.inputs[0].shape) for axis in integers(node.inputs[1])})


def as_4d(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


def kernel(node: Node) -> tuple[int, ...]:
    """The height and width of a pool's window or a convolution's weights."""
    return tuple(node.attrs["window"]) if node.op in POOLS else as_4d(weights(node).shape)[1:3]


def dilation(node: Node) -> tuple[int, ...]:
    return tuple(node.attrs.get("dilation", (1, 1)))


def padding(node: Node) -> list[tuple[int, int]]:
    """What a pool or a convolution adds before and after its input, along height and width."""
    if node.attrs["padding"] != "SAME":
        return [(0, 0), (0, 0)]
    sides = zip(as_4d(node.inputs[0].shape)[1:3], extent(node), node.attrs["stride"], strict=True)
    totals = [max(covered - (size % stride or stride), 0) for size, covered, stride in sides]
    return [(total // 2, total - total // 2) for total in totals]


def cropping(node: Node) -> list[int]:
    """What a transposed convolution crops at the top and at the left."""
    forward = Node("CONV_2D", (node.output, weights(node)), (), node.attrs)
    return [before for before, _ in padding(forward)]


def extent(node: Node) -> list[int]:
    """The height and width that a kernel covers once it is dilated."""
    return [(size - 1) * step + 1 for size, step in zip(kernel(node), dilation(node), strict=True)]


def is_grouped(node: Node) -> bool:
    return node.op == "CONV_2D" and node.inputs[0].shape[-1] != weights(node).shape[-1]


def axis_of(node: Node) -> int:
    """The axis of a join or a split, as it is given."""
    if "axis" in node.attrs:
        return node.attrs["axis"]
    return integers(node.inputs[0 if node.op == "SPLIT" else 2])[0]


def is_padded(node: Node) -> bool:
    return any(map(any, padding(node)))


def strides_beyond(node: Node, limit: int) -> bool:
    """A window really moves by more than `limit`: along a side where the output has size 1, it does not."""
    sizes = as_4d(node.output.shape)[1:3]
    return any(step > limit and size > 1 for step, size in zip(node.attrs["stride"], sizes, strict=True))


def same_format(a: Tensor, b: Tensor) -> bool:
    return np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point)


def by(sizes: Iterable[object]) -> str:
    """A shape as `1x8x8x3`."""
    return "x".join(str(size) for size in sizes) or "a scalar"


def either(choices: Iterable[object]) -> str:
    *first, last = (str(choice) for choice in choices)
    return f"{', '.join(first)} or {last}" if first else last


def format_of(tensor: Tensor) -> str:
    if tensor.scale is None:
        return "no scale"
    if np.ndim(tensor.scale):
        return f"{np.size(tensor.scale)} scales"
    return f"scale {tensor.scale:.9g} and zero point {tensor.zero_point}"


def at_most(what: str, found: float, limit: float) -> str | None:
    return f"{what} is {found}, and must be at most {limit}" if found > limit else None


def type_among(candidates: Iterable[Tensor], types: str) -> str | None:
    """A complaint about the first tensor whose type is not one of the names in `types`."""
    for tensor in candidates:
        if tensor.dtype.name not in types.split():
            return f"{tensor.name} has type {tensor.dtype}, and must be {either(types.split())}"
    return None


def all_constant(candidates: Iterable[Tensor | None]) -> str | None:
    for tensor in candidates:
        if tensor and tensor.data is None:
            return f"{tensor.name} is computed at run time, and must be a constant"
    return None


def slice_bounds(node: Node) -> list[tuple[int, int, int]]:
    """A STRIDED_SLICE's begin, end and stride on each axis, as compilers read them: without new axes."""
    shape, entries = node.inputs[0].shape, list(zip(*map(integers, node.inputs[1:4]), strict=False))
    masks = ("begin", "end", "ellipsis", "shrink_axis")
    bounds: list[tuple[int, int, int]] = []
    for i, (begin, end, stride) in enumerate(entries):
        masked = {name for name in masks if node.attrs[f"{name}_mask"] >> i & 1}
        if "ellipsis" in masked:
            bounds += [(0, size, 1) for size in shape[len(bounds) : len(shape) - (len(entries) - i - 1)]]
        elif len(bounds) < len(shape):
            size = shape[len(bounds)]
            begin = 0 if "begin" in masked else max(begin + size if begin < 0 else begin, 0)
            end = size if "end" in masked else min(end + size if end < 0 else end, size)
            bounds.append((begin, begin + 1 if "shrink_axis" in masked else end, stride))
    return bounds + [(0, size, 1) for size in shape[len(bounds) :]]
