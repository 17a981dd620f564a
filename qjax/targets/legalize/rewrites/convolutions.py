"""Other forms of convolutions and dense layers, and of what they share with pools."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ....fixedpoint.scales import namespace
from ....graph import Node, Tensor
from ....graph.builder import Pads
from ...rules import operands as on
from .builder import Result, Rewriter, smallest_factor, strategy

CONVOLUTIONS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D"})
WINDOWS = CONVOLUTIONS | on.POOLS
MOST_WEIGHTS = 2**24
"""A rewrite that needs more weights than this is no help on a small device."""


def is_plain(node: Node) -> bool:
    """It is a pool, or its weights and bias are constants."""
    return node.op in on.POOLS or not on.all_constant([on.weights(node), on.bias(node)])


def _grown(b: Rewriter, weights: Tensor, pads: Pads) -> Tensor:
    return b.derived(lambda w: namespace(w).pad(w, ((0, 0), *map(tuple, pads), (0, 0))), weights)


def _again(b: Rewriter, node: Node, x: Tensor, weights: Tensor | None = None, **changes: object) -> Tensor:
    others = () if node.op in on.POOLS else (weights or on.weights(node), on.bias(node))
    return b.window(node.op, (x, *others), **{**node.attrs, **changes})


@strategy(WINDOWS, "the same with another stride along a side that it visits once")
def unused_stride(b: Rewriter, node: Node) -> Result:
    stride, sizes = node.attrs["stride"], node.output.shape[1:3]
    for side in (0, 1):
        candidate = (stride[1 - side],) * 2 if sizes[1 - side] > 1 else (1, 1)
        probe = Node(node.op, node.inputs, (), {**node.attrs, "stride": candidate})
        if sizes[side] == 1 and candidate != stride and on.padding(probe) == on.padding(node):
            y = _again(b, node, node.inputs[0], stride=candidate)
            return y if y.shape == node.output.shape else None
    return None


@strategy("CONV_2D", "a stride-1 convolution over blocks of the input")
def blocks_as_channels(b: Rewriter, node: Node) -> Result:
    """It keeps the number of products. Along one side the blocks cost only a reshape."""
    x, weights = node.inputs[:2]
    sides, (batch, *sizes, channels) = on.kernel(node), x.shape
    steps = zip(node.attrs["stride"], sizes, strict=True)
    down, across = stride = [step if size > 1 else 1 for step, size in steps]
    worthwhile = max(stride) > (1 if 1 in sizes else 3) and weights.shape[3] == channels
    if not worthwhile or on.dilation(node) != (1, 1) or not is_plain(node):
        return None
    high, wide = math.ceil(sides[0] / down), math.ceil(sides[1] / across)
    rows, columns = node.output.shape[1] + high - 1, node.output.shape[2] + wide - 1
    lengths = rows * down, columns * across
    spans = zip(on.padding(node), lengths, sizes, strict=True)
    x = b.pad_sides(x, [(before, max(length - before - size, 0)) for (before, _), length, size in spans])
    x = b.slice(x, {1: (0, lengths[0]), 2: (0, lengths[1])})
    x = b.transpose(b.reshape(x, (batch * rows, down, columns, across * channels)), (0, 2, 1, 3))
    x = b.reshape(x, (batch, rows, columns, down * across * channels))

    def folded(w: np.ndarray) -> np.ndarray:
        w = w.reshape(-1, high, down, wide, across * channels).transpose(0, 1, 3, 2, 4)
        return w.reshape(-1, high, wide, x.shape[3])

    weights = b.derived(folded, _grown(b, weights, [(0, -sides[0] % down), (0, -sides[1] % across)]))
    return _again(b, node, x, weights, stride=(1, 1), padding="VALID")


@strategy(CONVOLUTIONS | {"MAX_POOL_2D"}, "explicit padding, then the same without")
def explicit_padding(b: Rewriter, node: Node) -> Result:
    if not on.is_padded(node):
        return None
    x = b.pad_sides(node.inputs[0], on.padding(node), -np.inf if node.op == "MAX_POOL_2D" else 0)
    return _again(b, node, x, padding="VALID")


@strategy(CONVOLUTIONS, "a larger kernel with zeros between its taps")
def spread_kernel(b: Rewriter, node: Node) -> Result:
    if on.dilation(node) == (1, 1) or not is_plain(node):
        return None
    rows, columns = map(np.arange, on.extent(node))
    down, across = on.dilation(node)
    kept = np.outer(rows % down == 0, columns % across == 0)[:, :, None]
    weights = b.derived(lambda w: w[:, rows // down][:, :, columns // across] * kept, on.weights(node))
    return _again(b, node, node.inputs[0], weights, dilation=(1, 1))


def _odd(side: int) -> int:
    """The next odd size, except that 2 stays."""
    return side + 1 if side > 2 and side % 2 == 0 else side


def _with_kernel(b: Rewriter, node: Node, sides: Sequence[int]) -> Result:
    """The same convolution, with its kernel filled up with zeros."""
    growth = [new - old for new, old in zip(sides, on.kernel(node), strict=True)]
    if not any(growth) or max(sides) > 16 or on.dilation(node) != (1, 1) or not is_plain(node):
        return None
    x, old = node.inputs[0], on.padding(node)
    window = {"window": sides, "stride": node.attrs["stride"], "padding": "SAME"}
    centred = Node("MAX_POOL_2D", (x,), (), window)
    shifts = [new[0] - pads[0] for new, pads in zip(on.padding(centred), old, strict=True)]
    if node.attrs["padding"] == "SAME" and all(0 <= s <= g for s, g in zip(shifts, growth, strict=True)):
        pads = [(shift, more - shift) for shift, more in zip(shifts, growth, strict=True)]
        return _again(b, node, x, _grown(b, on.weights(node), pads))
    x = b.pad_sides(x, [(before, after + more) for (before, after), more in zip(old, growth, strict=True)])
    return _again(b, node, x, _grown(b, on.weights(node), [(0, more) for more in growth]), padding="VALID")


@strategy(CONVOLUTIONS, "a kernel with odd sides, filled up with zeros")
def odd_kernel(b: Rewriter, node: Node) -> Result:
    return _with_kernel(b, node, [_odd(side) for side in on.kernel(node)])


@strategy("DEPTHWISE_CONV_2D", "a square kernel, filled up with zeros")
def square_kernel(b: Rewriter, node: Node) -> Result:
    side = _odd(max(*on.kernel(node), 2))
    return _with_kernel(b, node, [side, side])


def _subsampled(b: Rewriter, node: Node, to_one: bool) -> Result:
    stride = node.attrs["stride"]
    steps = tuple(step if to_one else smallest_factor(step) for step in stride)
    first = tuple(step // later for step, later in zip(stride, steps, strict=True))
    probe = Node(node.op, node.inputs, (), {**node.attrs, "stride": first})
    if first == stride or (node.op in on.POOLS and on.kernel(node) == (1, 1) and first == (1, 1)):
        return None
    if any(new[0] != old[0] for new, old in zip(on.padding(probe), on.padding(node), strict=True)):
        return None
    y = _again(b, node, node.inputs[0], stride=first)
    return b.window("MAX_POOL_2D", [y], window=(1, 1), stride=steps)


strategy(WINDOWS, "a smaller stride, then subsampling")(functools.partial(_subsampled, to_one=False))
strategy(WINDOWS, "stride 1, then subsampling")(functools.partial(_subsampled, to_one=True))


def _part(b: Rewriter, constant: Tensor, axis: int, start: int, end: int) -> Tensor:
    index = (slice(None),) * axis + (slice(start, end),)
    return b.derived(lambda values: values[index], constant)


@strategy("CONV_2D", "one convolution for each group, concatenated")
def separate_groups(b: Rewriter, node: Node) -> Result:
    x, weights = node.inputs[:2]
    groups = x.shape[3] // weights.shape[3]
    if not 1 < groups <= 32 or not is_plain(node):
        return None
    count, bias, results = weights.shape[0] // groups, on.bias(node), []
    for group, part in enumerate(b.split(x, 3, [weights.shape[3]] * groups)):
        filters = group * count, (group + 1) * count
        inputs = part, _part(b, weights, 0, *filters), None if bias is None else _part(b, bias, 0, *filters)
        results.append(b.window("CONV_2D", inputs, **node.attrs))
    return b.concat(results, 3)


@strategy(CONVOLUTIONS, "an ordinary convolution with zeros between its groups")
def one_group(b: Rewriter, node: Node) -> Result:
    x, weights = node.inputs[:2]
    depthwise, channels, filters = node.op != "CONV_2D", x.shape[3], node.output.shape[3]
    groups = channels if depthwise else channels // weights.shape[3]
    grouped = filters > channels if depthwise else groups > 1
    if not grouped or weights.size * groups > MOST_WEIGHTS or not is_plain(node):
        return None
    own = np.arange(filters)[:, None] // (filters // groups) == np.arange(channels) // (channels // groups)

    def spread(w: np.ndarray) -> np.ndarray:
        return namespace(w).tile(w.transpose(3, 1, 2, 0) if depthwise else w, groups) * own[:, None, None, :]

    attrs = {name: node.attrs[name] for name in ("stride", "dilation", "padding", "activation")}
    return b.window("CONV_2D", (x, b.derived(spread, weights), on.bias(node)), **attrs)


@strategy(CONVOLUTIONS, "the sum of two convolutions, each with half of the kernel")
def halve_kernel(b: Rewriter, node: Node) -> Result:
    sides, stride, dilation = on.kernel(node), node.attrs["stride"], on.dilation(node)
    side = int(np.argmax(on.extent(node)))
    if on.extent(node)[side] < 8 or on.is_padded(node) or not is_plain(node):
        return None
    middle, parts = (sides[side] + 1) // 2, []
    for start, end in ((0, middle), (middle, sides[side])):
        size = (node.output.shape[1 + side] - 1) * stride[side] + (end - start - 1) * dilation[side] + 1
        x = b.slice(node.inputs[0], {1 + side: (start * dilation[side], size)})
        weights = _part(b, on.weights(node), 1 + side, start, end)
        spacing = tuple(d if k > 1 else 1 for d, k in zip(dilation, weights.shape[1:3], strict=True))
        attrs = {**node.attrs, "activation": "NONE", "padding": "VALID", "dilation": spacing}
        parts.append(b.window(node.op, (x, weights, None if start else on.bias(node)), **attrs))
    return b.binary("ADD", parts[0], parts[1], activation=node.attrs["activation"])


@strategy("TRANSPOSE_CONV", "a convolution with channels for each phase of the stride, then a shuffle")
def sub_pixel(b: Rewriter, node: Node) -> Result:
    x, (down, across), sides = on.main_input(node), node.attrs["stride"], on.kernel(node)
    if not is_plain(node):
        return None
    filters, out_sizes = node.output.shape[3], node.output.shape[1:3]
    high, wide = math.ceil(sides[0] / down), math.ceil(sides[1] / across)

    def phases(w: np.ndarray) -> np.ndarray:
        w = w.reshape(filters, high, down, wide, across, -1)[:, ::-1, :, ::-1]
        return w.transpose(2, 4, 0, 1, 3, 5).reshape(down * across * filters, high, wide, -1)

    weights = b.derived(phases, _grown(b, on.weights(node), [(0, -sides[0] % down), (0, -sides[1] % across)]))
    bias = on.bias(node)
    if bias is not None:
        bias = b.derived(lambda values: namespace(values).tile(values, down * across), bias)
    top, left = on.cropping(node)
    rows, columns = math.ceil((top + out_sizes[0]) / down), math.ceil((left + out_sizes[1]) / across)
    pads = [(high - 1, max(rows - x.shape[1], 0)), (wide - 1, max(columns - x.shape[2], 0))]
    y = b.window("CONV_2D", (b.pad_sides(x, pads), weights, bias), activation=node.attrs["activation"])
    batch, height, width, _ = y.shape
    y = b.transpose(b.reshape(y, (batch * height, width, down, across * filters)), (0, 2, 1, 3))
    y = b.reshape(y, (batch, height * down, width * across, filters))
    return b.slice(y, {1: (top, out_sizes[0]), 2: (left, out_sizes[1])})


@strategy("FULLY_CONNECTED", "the same on a flat input")
def flat_input(b: Rewriter, node: Node) -> Result:
    x, weights = node.inputs[:2]
    if x.size != weights.shape[1] or x.shape == (1, x.size):
        return None
    return b.dense(b.reshape(x, (1, x.size)), weights, on.bias(node), activation=node.attrs["activation"])


@strategy("FULLY_CONNECTED", "a 1x1 convolution")
def pointwise(b: Rewriter, node: Node) -> Result:
    x, weights = node.inputs[:2]
    if not is_plain(node):
        return None
    filters, depth = weights.shape
    x, weights = b.reshape(x, (1, x.size // depth, 1, depth)), b.reshape(weights, (filters, 1, 1, depth))
    return b.window("CONV_2D", (x, weights, on.bias(node)), activation=node.attrs["activation"])


@strategy("FULLY_CONNECTED", "the sum of dense layers, each on a part of the inputs")
def split_inputs(b: Rewriter, node: Node) -> Result:
    x, weights = node.inputs[:2]
    depth = weights.shape[1]
    if depth < 2**16 or not is_plain(node):
        return None
    count = depth // 2**16 + 1
    x, size, total = b.reshape(x, (x.size // depth, depth)), math.ceil(depth / count), None
    for start in range(0, depth, size):
        part = _part(b, weights, 1, start, start + size)
        y = b.dense(b.slice(x, {1: (start, part.shape[1])}), part, None if start else on.bias(node))
        activation = node.attrs["activation"] if start + size >= depth else "NONE"
        total = b.binary("ADD", total, y, activation=activation) if total else y
    return total


@strategy("BATCH_MATMUL", "a dense layer, since one side is constant")
def constant_side(b: Rewriter, node: Node) -> Result:
    left, right = node.inputs
    on_right = right.data is not None
    x, matrix = (left, right) if on_right else (right, left)
    if matrix.data is None or math.prod(matrix.shape[:-2]) != 1:
        return None
    flipped = not node.attrs["adj_y"] if on_right else node.attrs["adj_x"]
    weights = b.derived(lambda w: w.reshape(w.shape[-2:]).transpose((1, 0) if flipped else (0, 1)), matrix)
    swap = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
    sums_over_rows = node.attrs["adj_x"] if on_right else not node.attrs["adj_y"]
    if sums_over_rows:
        x = b.transpose(x, swap)
    return b.dense(x, weights) if on_right else b.transpose(b.dense(x, weights), swap)


@strategy("BATCH_MATMUL", "the same with one batch axis")
def one_batch_axis(b: Rewriter, node: Node) -> Result:
    outer = node.output.shape[:-2]
    if len(outer) < 3 or any(math.prod(x.shape[:-2]) not in (1, math.prod(outer)) for x in node.inputs):
        return None
    *views, view = ((1, math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (*node.inputs, node.output))
    return b.again([b.reshape(x, own) for x, own in zip(node.inputs, views, strict=True)], view)
