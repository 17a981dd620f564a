"""Other forms of the operators that only move values."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ....fixedpoint.scales import namespace
from ....graph import Node, Tensor
from ....graph.builder import MOST_JOINED, around, replaced
from ...rules import operands as on
from .builder import Result, Rewriter, strategy

MOST_PIECES = 64


def _gathered(node: Node) -> tuple[Tensor, int, list[int]] | None:
    """The data, the axis and the indices, if those are constants."""
    x, indices = node.inputs
    if indices.data is None or x.data is not None or node.attrs["batch_dims"]:
        return None
    axis = node.attrs["axis"] % len(x.shape)
    return x, axis, [index % x.shape[axis] for index in on.integers(indices)]


@strategy("GATHER", "a strided slice, or copies side by side")
def regular_gather(b: Rewriter, node: Node) -> Result:
    if not (found := _gathered(node)):
        return None
    x, axis, indices = found
    view, steps = around(x.shape, axis), set(np.diff(indices).tolist())
    if len(steps) == 1 and (step := steps.pop()) > 1:
        bounds = (0, 0, indices[0], 0), replaced(view, 2, indices[-1] + 1), (1, 1, step, 1)
        inputs = (b.reshape(x, view), *map(b.integers, bounds))
        return b.op("STRIDED_SLICE", inputs, replaced(view, 2, len(indices)))
    copies = len(indices) // view[2]
    if copies > 1 and indices == np.repeat(np.arange(view[2]), copies).tolist():
        return b.concat([b.reshape(x, (1, view[1] * view[2], 1, view[3]))] * copies, 2)
    return None


def _runs(indices: Sequence[int]) -> list[tuple[int, int]]:
    """The start and the length of each run of consecutive indices."""
    groups = itertools.groupby(enumerate(indices), lambda entry: entry[1] - entry[0])
    return [(run[0][1], len(run)) for run in (list(group) for _, group in groups)]


def picked(b: Rewriter, x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """What a gather gives, as slices side by side, in the shape that `around` gives."""
    x, runs = b.reshape(x, around(x.shape, axis)), _runs(indices)
    pieces = {run: b.slice(x, {2: run}) for run in dict.fromkeys(runs)}
    return b.concat([pieces[run] for run in runs], 2)


@strategy("GATHER", "a concatenation of slices")
def gather_by_slices(b: Rewriter, node: Node) -> Result:
    if not (found := _gathered(node)):
        return None
    x, axis, indices = found
    return picked(b, x, axis, indices) if len(_runs(indices)) <= MOST_PIECES else None


@strategy("GATHER", "a dense layer with weights of 0 and 1")
def gather_by_dense(b: Rewriter, node: Node) -> Result:
    if not (found := _gathered(node)):
        return None
    x, axis, indices = found
    if len(indices) * x.shape[axis] > 2**22:
        return None
    return b.linear(x, axis, b.constant(np.equal.outer(indices, np.arange(x.shape[axis]))))


@strategy("REVERSE_V2", "a gather in reverse order")
def reverse(b: Rewriter, node: Node) -> Result:
    y = node.inputs[0]
    for axis in on.reduced_axes(node):
        y = b.gather(y, axis, reversed(range(y.shape[axis])))
    return y


@strategy("MIRROR_PAD", "a gather along each padded axis")
def mirror(b: Rewriter, node: Node) -> Result:
    y = node.inputs[0]
    repeats_edge = node.attrs["mode"] in ("SYMMETRIC", 1)
    mode: Literal["symmetric", "reflect"] = "symmetric" if repeats_edge else "reflect"
    for axis, pads in enumerate(np.reshape(on.integers(node.inputs[1]), (-1, 2))):
        y = b.gather(y, axis, np.pad(np.arange(y.shape[axis]), pads, mode).tolist())
    return y


@strategy("STRIDED_SLICE", "a slice along one axis at a time")
def slice_by_axis(b: Rewriter, node: Node) -> Result:
    y, attrs = node.inputs[0], node.attrs
    is_plain = not any(attrs[name] for name in ("ellipsis_mask", "new_axis_mask", "offset"))
    if on.all_constant(node.inputs[1:]) or not is_plain:
        return None
    chosen = []
    for axis, (begin, end, step) in enumerate(zip(*map(on.integers, node.inputs[1:]), strict=True)):
        open_begin, open_end, shrinks = (
            attrs[f"{name}_mask"] >> axis & 1 for name in ("begin", "end", "shrink_axis")
        )
        whole = range(y.shape[axis])
        indices = whole[None if open_begin else begin : None if open_end else end : step]
        chosen.append(whole[begin:][:1] if shrinks else indices)
    y = b.slice(y, {axis: (r[0], len(r)) for axis, r in enumerate(chosen) if r.step == 1 or len(r) == 1})
    for axis, indices in enumerate(chosen):
        y = y if indices.step == 1 or len(indices) == 1 else b.gather(y, axis, indices)
    return y


@strategy("STRIDED_SLICE", "a 1x1 pool with that stride")
def slice_by_pool(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    masks = [value for name, value in node.attrs.items() if name not in ("begin_mask", "end_mask")]
    if len(x.shape) != 4 or on.all_constant(node.inputs[1:]) or any(masks):
        return None
    bounds = on.slice_bounds(node)
    steps = [step for *_, step in bounds]
    if min(steps) < 1 or steps[0] * steps[3] != 1 or max(steps) == 1:
        return None
    x = b.slice(x, {axis: (begin, end - begin) for axis, (begin, end, _) in enumerate(bounds)})
    return b.window("MAX_POOL_2D", [x], window=(1, 1), stride=tuple(steps[1:3]))


def _along_each_axis(b: Rewriter, node: Node, split: bool) -> Result:
    y = node.inputs[0]
    if on.all_constant(node.inputs[1:]):
        return None
    for axis, (start, size) in enumerate(zip(on.integers(node.inputs[1]), node.output.shape, strict=True)):
        shape, whole = replaced(y.shape, axis, size), y.shape[axis]
        if size < whole:
            y = b.reshape(y, around(y.shape, axis))
            sizes = [part for part in (start, size, whole - start - size) if part]
            piece = b.split(y, 2, sizes)[1 if start else 0] if split else b.slice(y, {2: (start, size)})
            y = b.reshape(piece, shape)
    return y


@strategy("SLICE", "a slice along one axis at a time")
def slice_of_low_rank(b: Rewriter, node: Node) -> Result:
    return _along_each_axis(b, node, split=False) if len(node.output.shape) > 4 else None


@strategy("SLICE", "a split, of which one piece is kept")
def slice_by_split(b: Rewriter, node: Node) -> Result:
    return _along_each_axis(b, node, split=True)


@strategy("PAD PADV2", "padding in several steps")
def pad_in_steps(b: Rewriter, node: Node) -> Result:
    y, pads = node.inputs[0], np.reshape(on.integers(node.inputs[1]), (-1, 2))
    if pads.max() <= 7:
        return None
    while pads.any():
        step = np.minimum(pads, 7)
        shape = (step.sum(axis=1) + y.shape).tolist()
        y, pads = b.again((y, b.integers(step), *node.inputs[2:]), shape), pads - step
    return y


@strategy("PAD PADV2", "a concatenation with constants")
def pad_by_concatenation(b: Rewriter, node: Node) -> Result:
    y, value = node.inputs[0], on.operand(node, 2) or b.constant(0)
    if value.data is None:
        return None

    def block(shape: tuple[int, ...]) -> Tensor:
        return b.derived(lambda fill: namespace(fill).broadcast_to(fill.reshape(()), shape), value)

    for axis, pads in enumerate(np.reshape(on.integers(node.inputs[1]), (-1, 2)).tolist()):
        if any(pads):
            shape, view = replaced(y.shape, axis, y.shape[axis] + sum(pads)), around(y.shape, axis)
            before, after = ([block(replaced(view, 2, size))] if size else [] for size in pads)
            y = b.reshape(b.concat([*before, b.reshape(y, view), *after], 2), shape)
    return y


def tiled(b: Rewriter, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x`, repeated along each axis until it has `shape`."""
    y = b.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    if y.data is not None:
        repeats = tuple(new // old for new, old in zip(shape, y.shape, strict=True))
        return b.derived(lambda values: namespace(values).tile(values, repeats), y)
    for axis in reversed(range(len(shape))):
        y = b.concat([y] * (shape[axis] // y.shape[axis]), axis)
    return y


@strategy("TILE BROADCAST_TO", "a concatenation of copies")
def tile(b: Rewriter, node: Node) -> Result:
    return tiled(b, node.inputs[0], node.output.shape)


@strategy("CONCATENATION", "concatenations of fewer inputs")
def join_in_steps(b: Rewriter, node: Node) -> Result:
    many = len(node.inputs) > MOST_JOINED and node.attrs["activation"] == "NONE"
    return b.concat(node.inputs, node.attrs["axis"] % len(node.output.shape)) if many else None


@strategy("CONCATENATION PACK", "a concatenation between reshapes")
def reshaped_join(b: Rewriter, node: Node) -> Result:
    shape = node.output.shape
    view = around(shape, node.attrs["axis"] % len(shape))
    if node.op == "CONCATENATION" and (
        (view, 2) == (shape, node.attrs["axis"]) or node.attrs["activation"] != "NONE"
    ):
        return None
    return b.concat([b.reshape(x, replaced(view, 2, x.size // (view[1] * view[3]))) for x in node.inputs], 2)


@strategy("SPLIT SPLIT_V UNPACK", "a split between reshapes")
def reshaped_split(b: Rewriter, node: Node) -> Result:
    x, axis = on.main_input(node), on.axis_of(node)
    view = around(x.shape, axis % len(x.shape))
    if node.op == "SPLIT_V" and (view, 2) == (x.shape, axis):
        return None
    return b.split(b.reshape(x, view), 2, [y.size // (view[1] * view[3]) for y in node.outputs])


def _merged(node: Node) -> tuple[list[int], list[int]]:
    """A transposition's input shape and order, without axes of size 1 and with neighbours merged."""
    shape = node.inputs[0].shape
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    given = [axis % len(shape) for axis in on.integers(node.inputs[1])]
    order = [kept.index(axis) for axis in given if axis in kept]
    runs = [range(start, start + length) for start, length in _runs(order)]
    in_order = sorted(runs, key=min)
    sizes = [math.prod(shape[kept[axis]] for axis in run) for run in in_order]
    return sizes, [in_order.index(run) for run in runs]


@strategy("TRANSPOSE", "a transposition of fewer axes")
def merge_axes(b: Rewriter, node: Node) -> Result:
    sizes, order = _merged(node)
    extra = max(4 - len(sizes), 0)
    shape, order = (*[1] * extra, *sizes), [*range(extra), *(axis + extra for axis in order)]
    if (shape, order) == (node.inputs[0].shape, on.integers(node.inputs[1])):
        return None
    return b.transpose(b.reshape(node.inputs[0], shape), order)


@strategy("TRANSPOSE", "transpositions that each move one axis")
def move_axes(b: Rewriter, node: Node) -> Result:
    (sizes, order), y = _merged(node), node.inputs[0]
    if len(order) < 3 or order in ([0, 2, 1], [1, 0, 2], [0, 2, 1, 3]):
        return None
    current = list(range(len(order)))
    for place, axis in enumerate(order):
        position, shape = current.index(axis), [sizes[a] for a in current]
        before, passed, after = map(math.prod, (shape[:place], shape[place:position], shape[position + 1 :]))
        view = (before, passed, sizes[axis], after)
        y = b.transpose(b.reshape(y, view), (0, 2, 1, 3))
        current.insert(place, current.pop(position))
    return y


@strategy("TRANSPOSE", "a split and a concatenation")
def transpose_by_pieces(b: Rewriter, node: Node) -> Result:
    sizes, order = _merged(node)
    if order not in ([1, 0], [0, 2, 1], [1, 0, 2], [0, 2, 1, 3]):
        return None
    if order[0] != 0:
        sizes = [1, *sizes]
    outer, first, second, inner = [*sizes, 1][:4]
    if min(first, second) > MOST_PIECES:
        return None
    if second <= first:
        pieces = b.split(b.reshape(node.inputs[0], (1, outer * first, second, inner)), 2, [1] * second)
        return b.concat([b.reshape(piece, (1, outer, first, inner)) for piece in pieces], 2)
    pieces = b.split(b.reshape(node.inputs[0], (1, outer, first * second, inner)), 2, [second] * first)
    return b.concat([b.reshape(piece, (1, outer * second, 1, inner)) for piece in pieces], 2)


@strategy("DEPTH_TO_SPACE SPACE_TO_DEPTH", "a transposition between reshapes")
def blocks(b: Rewriter, node: Node) -> Result:
    x, size = node.inputs[0], node.attrs["block_size"]
    batch, height, width, depth = (x if node.op == "DEPTH_TO_SPACE" else node.output).shape
    middle = (width, size) if node.op == "DEPTH_TO_SPACE" else (size, width)
    return b.transpose(b.reshape(x, (batch * height, *middle, depth // size)), (0, 2, 1, 3))
