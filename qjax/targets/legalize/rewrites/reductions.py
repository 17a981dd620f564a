"""Other forms of pools and reductions."""

import math

import numpy as np

from ....graph import Node
from ....graph.builder import around
from ...rules import operands as on
from .builder import Result, Rewriter, smallest_factor, strategy

REDUCTIONS = frozenset({"MEAN", "REDUCE_MAX", "REDUCE_MIN"})
LONGEST_MEAN = 4096


def _coverage(node: Node) -> np.ndarray:
    """The share of each window of a pool that lies on the input."""
    shares = []
    for side in (0, 1):
        window, size = on.kernel(node)[side], node.inputs[0].shape[1 + side]
        before, _ = on.padding(node)[side]
        starts = np.arange(node.output.shape[1 + side]) * node.attrs["stride"][side] - before
        shares.append((np.minimum(starts + window, size) - np.maximum(starts, 0)) / window)
    return np.outer(*shares)[None, :, :, None]


@strategy("AVERAGE_POOL_2D", "explicit padding, a pool without, and a correction at the edges")
def padded_average(b: Rewriter, node: Node) -> Result:
    if not on.is_padded(node):
        return None
    x = b.pad_sides(node.inputs[0], on.padding(node))
    y = b.window(node.op, [x], **{**node.attrs, "padding": "VALID", "activation": "NONE"})
    return b.binary("MUL", y, b.constant(1 / _coverage(node)), activation=node.attrs["activation"])


@strategy("AVERAGE_POOL_2D", "a depthwise convolution with equal weights")
def average_by_convolution(b: Rewriter, node: Node) -> Result:
    window = on.kernel(node)
    if on.is_padded(node) or math.prod(window) > 81:
        return None
    attrs = {name: node.attrs[name] for name in ("stride", "activation")}
    return b.blur(node.inputs[0], np.full(window, 1 / math.prod(window)), **attrs)


@strategy(on.POOLS, "two pools with smaller windows")
def pool_twice(b: Rewriter, node: Node) -> Result:
    window, sizes = on.kernel(node), node.output.shape[1:3]
    # Along a side that it visits once, any stride will do that leaves no room for a second window.
    sides = zip(window, sizes, node.inputs[0].shape[1:3], node.attrs["stride"], strict=True)
    stride = [whole // k * k if size == 1 else step for k, size, whole, step in sides]
    first = tuple(smallest_factor(math.gcd(k, step)) for k, step in zip(window, stride, strict=True))
    if on.is_padded(node) or first in ((1, 1), window):
        return None
    y = b.window(node.op, node.inputs, window=first, stride=first)
    rest, steps = (tuple(np.floor_divide(pair, first).tolist()) for pair in (window, stride))
    return b.window(node.op, [y], window=rest, stride=steps, activation=node.attrs["activation"])


@strategy("MAX_POOL_2D", "two overlapping pools with smaller windows")
def overlapping_maxima(b: Rewriter, node: Node) -> Result:
    window = on.kernel(node)
    if on.is_padded(node) or max(window) < 4:
        return None
    first = tuple(min(side // 2 + 1, 9 if max(window) < 256 else 256) for side in window)
    y = b.window(node.op, node.inputs, window=first)
    rest = tuple(side - taken + 1 for side, taken in zip(window, first, strict=True))
    return b.window(node.op, [y], **{**node.attrs, "window": rest, "padding": "VALID"})


@strategy("AVERAGE_POOL_2D", "depthwise convolutions that halve the map")
def average_by_halving(b: Rewriter, node: Node) -> Result:
    x = y = node.inputs[0]
    if on.kernel(node) != x.shape[1:3] or on.is_padded(node):
        return None
    gain = 1 / math.prod(x.shape[1:3])
    while max(y.shape[1:3]) > 7:
        share = 1 / math.prod(min(side, 2) for side in y.shape[1:3])
        y, gain = b.blur(y, np.full((2, 2), share), stride=(2, 2), padding="SAME"), gain / share
    return None if y is x else b.blur(y, np.full(y.shape[1:3], gain), activation=node.attrs["activation"])


def _last_run(node: Node) -> tuple[int, int]:
    """The first and the last of the final reduced axes that lie together."""
    axes = on.reduced_axes(node)
    first = axes[-1]
    while first - 1 in axes:
        first -= 1
    return first, axes[-1]


@strategy(REDUCTIONS, "the same with its axes kept, then a reshape")
def keep_axes(b: Rewriter, node: Node) -> Result:
    shape = [1 if axis in on.reduced_axes(node) else size for axis, size in enumerate(node.inputs[0].shape)]
    return None if node.attrs["keep_dims"] else b.again(node.inputs, shape, keep_dims=True)


@strategy(REDUCTIONS, "the same between reshapes")
def reshaped_reduction(b: Rewriter, node: Node) -> Result:
    x, axes = node.inputs[0], on.reduced_axes(node)
    first, last = _last_run(node)
    view = around(x.shape, first, last)
    if (view, [2]) == (x.shape, axes):
        return None
    y = b.again((b.reshape(x, view), b.integers([2])), (1, view[1], 1, view[3]), keep_dims=True)
    if earlier := [axis for axis in axes if axis < first]:
        y = b.reshape(y, (*x.shape[:first], view[3]))
        shape = [1 if axis in earlier else size for axis, size in enumerate(y.shape)]
        y = b.again((y, b.integers(earlier)), shape, keep_dims=True)
    return y


@strategy("MEAN", "a mean of means")
def mean_of_means(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    if on.reduced_axes(node) != [2] or len(x.shape) != 4 or x.shape[0] != 1 or x.shape[2] <= LONGEST_MEAN:
        return None
    _, outer, count, inner = x.shape
    fewest = math.ceil(count / LONGEST_MEAN)
    groups = next((n for n in range(fewest, min(count, 4 * fewest + 16)) if count % n == 0), fewest)
    y = b.pad_sides(x, [(0, 0), (0, -count % groups)])
    size, filled = y.shape[2] // groups, y.shape[2]
    for rows, length in ((outer * groups, size), (outer, groups)):
        y = b.reshape(y, (1, rows, length, inner))
        y = b.again((y, b.integers([2])), (1, rows, 1, inner), keep_dims=True)
    return y if filled == count else b.binary("MUL", y, filled / count)


@strategy("MEAN REDUCE_MAX", "a pool")
def reduction_by_pool(b: Rewriter, node: Node) -> Result:
    x, axes = node.inputs[0], on.reduced_axes(node)
    if len(x.shape) == 3 and axes == [1]:
        x, axes = b.reshape(x, (x.shape[0], 1, *x.shape[1:])), [2]
    if len(x.shape) != 4 or not set(axes) <= {1, 2}:
        return None
    window = tuple(x.shape[axis] if axis in axes else 1 for axis in (1, 2))
    return b.window("AVERAGE_POOL_2D" if node.op == "MEAN" else "MAX_POOL_2D", [x], window=window)


@strategy("MEAN", "a dense layer with equal weights")
def mean_by_dense(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    if on.reduced_axes(node) != [len(x.shape) - 1]:
        return None
    return b.dense(x, b.constant(np.full((1, x.shape[-1]), 1 / x.shape[-1])))


@strategy("REDUCE_MIN", "the negated maximum of the negated values")
def minimum_by_maximum(b: Rewriter, node: Node) -> Result:
    x = b.binary("MUL", node.inputs[0], -1)
    return b.binary("MUL", b.op("REDUCE_MAX", (x, node.inputs[1]), node.output.shape, **node.attrs), -1)


@strategy("SUM", "a dense layer with weights of 1")
def sum_by_dense(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    if on.reduced_axes(node) != [len(x.shape) - 1]:
        return None
    return b.dense(x, b.constant(np.ones((1, x.shape[-1]))))


@strategy("SUM", "a mean times the count")
def sum_by_mean(b: Rewriter, node: Node) -> Result:
    mean = b.op("MEAN", node.inputs, node.output.shape, **node.attrs)
    return b.binary("MUL", mean, node.inputs[0].size / mean.size)


@strategy("CUMSUM", "a dense layer with a triangle of ones")
def cumulative_sum(b: Rewriter, node: Node) -> Result:
    x, (axis,) = node.inputs[0], on.reduced_axes(node)
    if x.shape[axis] > 1024:
        return None
    triangle = np.tri(x.shape[axis], k=-int(node.attrs["exclusive"]))
    return b.linear(x, axis, b.constant(triangle.T if node.attrs["reverse"] else triangle))
