"""Layers that treat each row on its own."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from ..core.operator import Family
from ..graph import Node, Tensor
from ..targets.rules import operands as on
from .moves import Timelines, boxes_of, paddings
from .rows import Row, RowBuilder, box, rows_of, with_length
from .stage import Stage, Timeline, overlap


class Framewise(Stage):
    """`axes` has the axis of time for each operand that has one, by the operand's position."""

    def __init__(self, node: Node, timeline: Timeline, axes: dict[int, int]) -> None:
        super().__init__(node, timeline)
        self.axes = axes

    def reads(self, rows: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        return ((self.node.inputs[position], rows) for position in self.axes)

    def emit(self, b: RowBuilder, rows: Sequence[int]) -> list[Row]:
        inputs, axis = list(self.node.inputs), self.timeline.axis
        for position, own in self.axes.items():
            inputs[position] = b.joined(b.places(inputs[position], rows), own)
        return rows_of(self.computed(b, inputs, with_length(self.node.output, axis, len(rows))), axis)

    def computed(self, b: RowBuilder, inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        return b.again(self.node, inputs, shape)


class _Sliced(Framewise):
    """Its bounds name the number of rows."""

    def computed(self, b: RowBuilder, inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        boxes, axis = boxes_of(self.node), self.timeline.axis
        assert boxes is not None
        (ranges,) = boxes
        return box(b, inputs[0], [*ranges[:axis], range(shape[axis]), *ranges[axis + 1 :]])


class _Padded(Framewise):
    """An NPU makes one padding part of the convolution that follows it."""

    is_worth_keeping = False

    def computed(self, b: RowBuilder, inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        earlier = b.writer(inputs[0])
        if earlier is not None and earlier.op == self.node.op == "PAD":
            inputs = [earlier.inputs[0], b.integers(paddings(earlier) + paddings(self.node))]
        return b.again(self.node, inputs, shape)


def framewise(node: Node, timelines: Timelines, fixed: Container[Tensor]) -> Stage | None:
    """The stage of a node whose every row comes from that row of its operands. `fixed` depend on no input."""
    timed = {position: timelines[x] for position, x in enumerate(node.inputs) if x in timelines}
    axes = {position: timeline.axis for position, timeline in timed.items()}
    results = {_axis_in_result(node, position, axis) for position, axis in axes.items()}
    rates = {timeline.rate for timeline in timed.values()}
    if len(results) > 1 or len(rates) > 1 or (result := results.pop()) is None:
        return None
    for position, x in enumerate(node.inputs):
        if x is None or position in timed:
            continue
        if x not in fixed:
            return None
        for axis, size in enumerate(x.shape):
            if size > 1 and _axis_in_result(node, position, axis) == result:
                # A constant for each position, such as an embedding, would not move with the frames.
                if x.data is None or np.ndim(x.scale) or np.any(x.data != x.data.take([0], axis)):
                    return None
                axes[position] = axis
    steady, end = overlap(*(line.steady for line in timed.values())), min(line.end for line in timed.values())
    kind = {Family.SLICE: _Sliced, Family.PAD: _Padded}.get(node.operator.family, Framewise)
    return kind(node, Timeline(result, rates.pop(), steady, end), axes)


def _axis_in_result(node: Node, position: int, axis: int) -> int | None:
    """Which axis of the result an operand's axis becomes, if the node takes it position by position."""
    operator, family = node.operator, node.operator.family
    x, y = node.inputs[position], node.output
    from_the_end, is_last = axis + len(y.shape) - len(x.shape), axis == len(x.shape) - 1
    if operator.is_elementwise:
        return from_the_end
    if family is Family.MATMUL and operator.weights is None:
        sums_last = node.attrs["adj_y"] if position else not node.attrs["adj_x"]
        if axis < len(x.shape) - 2:
            return from_the_end
        return None if is_last == bool(sums_last) else len(y.shape) - 2 + position
    if node.op == "CONCATENATION":
        return None if axis == node.attrs["axis"] % len(x.shape) else axis
    if node.op == "GATHER" and not node.attrs["batch_dims"]:
        gathered = node.attrs["axis"] % len(node.inputs[0].shape)
        if position == 1:
            return gathered + axis
        return None if axis == gathered else axis if axis < gathered else from_the_end
    if position != operator.data or on.all_constant(t for t in node.inputs if t is not x):
        return None
    if node.op == "TRANSPOSE":
        return [each % len(x.shape) for each in on.integers(node.inputs[1])].index(axis)
    if operator.axes is not None and family not in (Family.RESHAPE, Family.SPLIT):
        acted_on = on.reduced_axes(node)
        dropped = sum(each < axis for each in acted_on) if len(y.shape) < len(x.shape) else 0
        return None if axis in acted_on else axis - dropped
    return axis if y.shape[axis : axis + 1] == (x.shape[axis],) and _leaves_alone(node, axis) else None


def _leaves_alone(node: Node, axis: int) -> bool:
    """For a node whose result has the size of its main input along `axis`."""
    x, y, family = on.main_input(node), node.output, node.operator.family
    if family is Family.MATMUL:
        return x.shape[:-1] == y.shape[:-1] and axis < len(x.shape) - 1
    if family is Family.NORMALIZATION:
        return axis < len(x.shape) - 1
    if family is Family.CONVOLUTION:
        return axis == 0 and not node.operator.is_transposed
    if family in (Family.POOL, Family.RESIZE):
        return axis in (0, 3)
    if family is Family.SLICE and (boxes := boxes_of(node)):
        is_whole = boxes[0][axis] == range(x.shape[axis]) and tuple(map(len, boxes[0])) == y.shape
        return is_whole and on.same_format(x, y)
    return family is Family.PAD or node.op == "TILE"
