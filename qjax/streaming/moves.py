"""Slices, padding, joins and reshapes along time. They only say where a row is."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from ..core.operator import Family
from ..graph import Node, Tensor
from ..ops.slicing import slice_bounds, strided_slice_index
from ..targets.rules import operands as on
from .rows import Row, RowBuilder, rows_of, with_length
from .stage import Stage, Timeline

Timelines = Mapping[Tensor, Timeline]


class Picked(Stage):
    """Each row is a row of an operand or of a constant."""

    is_worth_keeping = False

    def __init__(self, node: Node, axis: int, sources: Sequence[Row], timelines: Timelines) -> None:
        self.sources = sources
        steady, step = _longest_steady_run(sources, timelines)
        main = sources[steady.start].tensor if steady else next(x for x in node.inputs if x in timelines)
        end = len(sources)
        while end and _is_padding(sources[end - 1], timelines):
            end -= 1
        super().__init__(node, Timeline(axis, timelines[main].rate / step, steady, end))

    def reads(self, rows: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        return ((self.sources[row].tensor, [self.sources[row].position]) for row in rows)

    def emit(self, b: RowBuilder, rows: Sequence[int]) -> list[Row]:
        return [place for x, positions in self.reads(rows) for place in b.places(x, positions)]


def _is_padding(row: Row, timelines: Timelines) -> bool:
    timeline = timelines.get(row.tensor)
    return row.tensor.data is not None if timeline is None else row.position >= timeline.end


def _longest_steady_run(sources: Sequence[Row], timelines: Timelines) -> tuple[range, int]:
    """The most rows that are steady rows of one tensor at even distances, and that distance."""
    steps = {b.position - a.position if a.tensor is b.tensor else 1 for a, b in itertools.pairwise(sources)}
    step = max(steps.pop(), 1) if len(steps) == 1 else 1

    def run_of(row: int) -> tuple[Tensor, int] | None:
        x, position = sources[row]
        return (x, position - row * step) if x in timelines and position in timelines[x].steady else None

    runs = [list(rows) for key, rows in itertools.groupby(range(len(sources)), run_of) if key]
    longest = max(runs, key=len, default=None)
    return (range(0), 1) if longest is None else (range(longest[0], longest[-1] + 1), step)


class Regrouped(Stage):
    """A reshape. It may part each row into several, or make one row of several."""

    is_worth_keeping = False

    def __init__(self, node: Node, axis: int, before: Timeline) -> None:
        self.ratio = ratio = Fraction(node.output.shape[axis], node.inputs[0].shape[before.axis])
        steady = range(math.ceil(before.steady.start * ratio), math.floor(before.steady.stop * ratio))
        super().__init__(node, Timeline(axis, before.rate * ratio, steady, math.ceil(before.end * ratio)))

    def _blocks(self, rows: Sequence[int]) -> dict[int, int]:
        """The blocks that hold `rows`, numbered in order. A block is one row on one side of the reshape."""
        blocks = dict.fromkeys(row // self.ratio.numerator for row in rows)
        return {block: number for number, block in enumerate(blocks)}

    def reads(self, rows: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        merged = self.ratio.denominator
        yield self.node.inputs[0], [block * merged + i for block in self._blocks(rows) for i in range(merged)]

    def emit(self, b: RowBuilder, rows: Sequence[int]) -> list[Row]:
        parts, blocks = self.ratio.numerator, self._blocks(rows)
        shape = with_length(self.node.output, self.timeline.axis, len(blocks) * parts)
        y = b.reshape(b.take(*next(self.reads(rows))), shape)
        return [Row(y, blocks[row // parts] * parts + row % parts) for row in rows]


def moved(node: Node, axis: int, timelines: Timelines) -> Stage | None:
    """The stage of a node that moves rows, if it does. Its operands have their time along `axis`."""
    if not copies(node):
        return None
    if node.operator.family is Family.RESHAPE:
        return _regrouped(node, timelines[node.inputs[0]])
    sources = _sources(node, axis)
    return None if sources is None else Picked(node, axis, sources, timelines)


def copies(node: Node) -> bool:
    """Its operands' integers may stand for its result's. A file may give them other scales."""
    features = on.feature_inputs(node)
    return (
        node.operator.keeps_scale
        and node.attrs.get("activation", "NONE") == "NONE"
        and all(on.same_format(x, y) for x in features for y in node.outputs if x.dtype == y.dtype)
    )


def _regrouped(node: Node, before: Timeline) -> Stage | None:
    x, shape = node.inputs[0], node.output.shape
    length, outer = x.shape[before.axis], math.prod(x.shape[: before.axis])
    for axis, size in enumerate(shape):
        if size > 1 and math.prod(shape[:axis]) == outer and max(size, length) % min(size, length) == 0:
            return Regrouped(node, axis, before)
    return None


def _sources(node: Node, axis: int) -> list[Row] | None:
    """For each row of the result, the row that it copies. None if the node does more than that."""
    x, family = node.inputs[0], node.operator.family
    if family is Family.JOIN:
        return (
            [row for part in node.inputs for row in rows_of(part, axis)] if joins_along(node, axis) else None
        )
    if on.all_constant(node.inputs[1:]) or node.output.shape != with_length(
        x, axis, _size(node.output, axis)
    ):
        return None
    if family is Family.SLICE and (boxes := boxes_of(node)):
        others = (
            part == range(size)
            for i, (part, size) in enumerate(zip(boxes[0], x.shape, strict=True))
            if i != axis
        )
        is_plain = all(others) and len(boxes[0][axis]) == node.output.shape[axis]
        return [Row(x, position) for position in boxes[0][axis]] if is_plain else None
    if node.op == "GATHER" and node.attrs["axis"] % len(x.shape) == axis and not node.attrs["batch_dims"]:
        return [Row(x, position) for position in on.integers(node.inputs[1])]
    if family is Family.PAD and (pads := paddings(node)[axis]).any():
        if node.op == "MIRROR_PAD":
            mode: Literal["reflect", "symmetric"] = (
                "reflect" if node.attrs["mode"] == "REFLECT" else "symmetric"
            )
            return [Row(x, position) for position in np.pad(np.arange(x.shape[axis]), pads, mode).tolist()]
        before, after = (rows_of(_filling(node, axis, count), axis) for count in pads)
        return [*before, *rows_of(x, axis), *after]
    return None


def _size(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if axis < len(tensor.shape) else 0


def joins_along(node: Node, axis: int) -> bool:
    return node.op == "CONCATENATION" and node.attrs["axis"] % len(node.output.shape) == axis


def paddings(node: Node) -> np.ndarray:
    return np.reshape(node.inputs[1].data, (-1, 2))


def _filling(node: Node, axis: int, count: int) -> Tensor:
    y, stated = node.output, on.operand(node, 2)
    value = (y.zero_point or 0) if stated is None else stated.data.item()
    data = np.full(with_length(y, axis, count), value, y.dtype)
    return Tensor.constant(f"{node.name}/padding", data, scale=y.scale, zero_point=y.zero_point)


def boxes_of(node: Node) -> list[list[range]] | None:
    """For each result of a slice or a split, its range on each axis. None if those are computed, or descend."""
    x = on.main_input(node)
    if on.all_constant(t for t in node.inputs if t is not x):
        return None
    whole = [range(size) for size in x.shape]
    if node.operator.family is Family.SPLIT:
        axis = on.axis_of(node) % len(x.shape)
        ends = itertools.accumulate((y.size * x.shape[axis] // x.size for y in node.outputs), initial=0)
        return [[*whole[:axis], range(*part), *whole[axis + 1 :]] for part in itertools.pairwise(ends)]
    bounds = [operand.data for operand in node.inputs[1:]]
    if node.op == "SLICE":
        return [list(map(range, *slice_bounds(x.shape, *bounds)))]
    index = [entry for entry in strided_slice_index(node.call("tflm"), x.shape, *bounds) if entry is not None]
    for axis, entry in enumerate(index):
        whole[axis] = whole[axis][entry if isinstance(entry, slice) else slice(entry, entry + 1)]
    return [whole] if all(part.step > 0 for part in whole) else None
