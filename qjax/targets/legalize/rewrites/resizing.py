"""Other forms of resizing."""

import numpy as np

from ....graph import Node
from ....ops.layout import nearest_sources
from ...rules import operands as on
from .builder import Result, Rewriter, strategy

NEAREST = "RESIZE_NEAREST_NEIGHBOR"


def _factors(node: Node) -> list[int] | None:
    """By how much each side grows, if by whole numbers."""
    sides = list(zip(node.inputs[0].shape[1:3], node.output.shape[1:3], strict=True))
    whole = not node.attrs["align_corners"] and all(new % old == 0 for old, new in sides)
    return [new // old for old, new in sides] if whole else None


def _ratio(node: Node, axis: int) -> np.float32:
    old, new = node.inputs[0].shape[axis], node.output.shape[axis]
    ends = node.attrs["align_corners"] and new > 1
    return np.float32(old - ends) / np.float32(new - ends)


@strategy(NEAREST, "several resizes by 2")
def by_doubling(b: Rewriter, node: Node) -> Result:
    factors, y = _factors(node), node.inputs[0]
    if not factors or factors[0] != factors[1] or factors[0] < 4 or factors[0].bit_count() != 1:
        return None
    while y.shape != node.output.shape:
        sides = (2 * y.shape[1], 2 * y.shape[2])
        y = b.again((y, b.integers(sides)), (y.shape[0], *sides, y.shape[3]))
    return y


@strategy(NEAREST, "a gather along each side")
def by_gathering(b: Rewriter, node: Node) -> Result:
    y, alignment = node.inputs[0], (node.attrs["align_corners"], node.attrs["half_pixel_centers"])
    for axis in (2, 1):
        y = b.gather(y, axis, nearest_sources(y.shape[axis], node.output.shape[axis], *alignment).tolist())
    return y


@strategy("RESIZE_BILINEAR", "a nearest resize, then a depthwise convolution that blends")
def by_blending(b: Rewriter, node: Node) -> Result:
    factors, shape = _factors(node), node.output.shape
    if not factors or max(factors) > 32:
        return None
    y = b.op(NEAREST, (node.inputs[0], b.integers(shape[1:3])), shape)
    kernels = []
    for axis, factor in zip((1, 2), factors, strict=True):
        centred = node.attrs["half_pixel_centers"]
        box = np.full(factor, 1 / factor)
        kernels.append(np.convolve(box, [0.5, 0.5]) if centred and factor % 2 == 0 else box)
        before, after = (factor // 2, factor // 2) if centred else (0, factor - 1)
        # The outermost `factor` rows are equal, so any of them can stand for those beyond the edge.
        y = b.gather(y, axis, [*range(before), *range(shape[axis]), *range(shape[axis] - after, shape[axis])])
    return b.blur(y, np.outer(*kernels))


@strategy("RESIZE_BILINEAR", "a dense layer along each side")
def by_matrices(b: Rewriter, node: Node) -> Result:
    y = node.inputs[0]
    for axis in (2, 1):
        old, new, offset = y.shape[axis], node.output.shape[axis], node.attrs["half_pixel_centers"] / 2
        places = np.clip((np.arange(new) + offset) * _ratio(node, axis) - offset, 0, old - 1)
        if old != new:
            y = b.linear(y, axis, b.constant(np.maximum(1 - np.abs(places[:, None] - np.arange(old)), 0)))
    return y


@strategy(on.RESIZES, "the same with the batch among the channels")
def batch_as_channels(b: Rewriter, node: Node) -> Result:
    batch, height, width, depth = node.inputs[0].shape
    if batch == 1:
        return None
    x = b.reshape(b.transpose(node.inputs[0], (1, 2, 0, 3)), (1, height, width, batch * depth))
    y = b.again((x, node.inputs[1]), (1, *node.output.shape[1:3], batch * depth))
    return b.transpose(b.reshape(y, (*y.shape[1:3], batch, depth)), (2, 0, 1, 3))
