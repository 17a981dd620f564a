"""Convolutions and pools that slide along time."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ..core.operator import Family
from ..errors import QjaxError
from ..graph import Node, Tensor
from ..graph.builder import replaced
from ..targets.rules import operands as on
from .rows import Row, RowBuilder, rows_of, with_length
from .stage import Stage, Timeline, overlap


def slides(node: Node, axis: int) -> bool:
    is_window = node.operator.family in (Family.CONVOLUTION, Family.POOL) and not node.operator.is_transposed
    return is_window and axis in (1, 2) and not on.all_constant(node.inputs[1:])


class Sliding(Stage):
    """All rows of a step come from one node, so that its weights are fetched once."""

    def __init__(self, node: Node, before: Timeline) -> None:
        self.before, self.side = before, before.axis - 1
        is_pool = node.operator.family is Family.POOL
        self.size = (node.attrs["window"] if is_pool else on.kernel(node))[self.side]
        self.stride, self.dilation = node.attrs["stride"][self.side], on.dilation(node)[self.side]
        self.span = (self.size - 1) * self.dilation + 1
        self.available, length = node.inputs[0].shape[before.axis], node.output.shape[before.axis]
        self.padding = max((length - 1) * self.stride + self.span - self.available, 0) // 2
        """The rows that SAME puts before the first."""
        self.reach = self.span if is_pool else _last_tap(node, before.axis) * self.dilation + 1
        first = -(-(before.steady.start + self.padding) // self.stride)
        last = (before.steady.stop + self.padding - self.reach) // self.stride
        steady = overlap(range(first, last + 1), range(length))
        super().__init__(node, Timeline(before.axis, before.rate / self.stride, steady, length))

    def reads(self, rows: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        yield self.node.inputs[0], self._taps(rows) or self._spans(rows)[0]

    def emit(self, b: RowBuilder, rows: Sequence[int]) -> list[Row]:
        node, axis = self.node, self.timeline.axis
        if taps := self._taps(rows):
            return rows_of(self._on_taps(b, b.take(node.inputs[0], taps), len(rows)), axis)
        read, positions = self._spans(rows)
        is_same = node.attrs["padding"] == "SAME"
        count = (len(read) - (1 if is_same else self.span)) // self.stride + 1
        inputs = b.take(node.inputs[0], read), *node.inputs[1:]
        y = b.again(node, inputs, with_length(node.output, axis, count))
        return [Row(y, position) for position in positions]

    def _spans(self, rows: Sequence[int]) -> tuple[list[int], list[int]]:
        """Stretches of the input to put side by side, and where the layer then gives each of `rows`.

        The stretches begin at multiples of the stride, and with SAME the last ends as the input does. So the layer
        keeps its options, and pads as it does on the clip.
        """
        read: list[int] = []
        positions = []
        for row in rows:
            start = max(row * self.stride - self.padding, 0) // self.stride * self.stride
            if read:
                read += range(read[-1] + 1, min(start, read[-1] + 1 + -len(read) % self.stride))
                start = max(start, read[-1] + 1)
            positions.append(row + (len(read) - start) // self.stride)
            read += range(start, min(row * self.stride - self.padding + self.span, self.available))
        if self.node.attrs["padding"] == "SAME":
            read += range(read[-1] + 1, read[-1] + 1 + (self.available - len(read)) % self.stride)
        return read, positions

    def _taps(self, rows: Sequence[int]) -> list[int] | None:
        """What lies under the first tap for each of `rows`, then under the second: if that is less than the spans."""
        if (
            self.dilation == 1
            or on.is_padded(self.node)
            or self.size * len(rows) >= len(self._spans(rows)[0])
        ):
            return None
        return [row * self.stride + tap * self.dilation for tap in range(self.size) for row in rows]

    def _on_taps(self, b: RowBuilder, x: Tensor, count: int) -> Tensor:
        node, side = self.node, self.side
        shape, (_, weights, *bias) = with_length(node.output, self.timeline.axis, count), node.inputs
        if count > 1 and x.shape[0] == x.shape[2 - side] == 1:
            # A sequence has a side to spare, so it needs no dilation, which costs an NPU more weights.
            x = b.reshape(x, (1, self.size, count, x.shape[3]))
            upright = (weights.shape[0], self.size, 1, weights.shape[3])
            weights = dataclasses.replace(b.reshape(weights, upright), origin=None)
            options = {"stride": (1, 1), "dilation": (1, 1), "padding": "VALID"}
            return b.reshape(b.again(node, (x, weights, *bias), (1, 1, count, shape[3]), **options), shape)
        stride, dilation = replaced(node.attrs["stride"], side, 1), replaced(on.dilation(node), side, count)
        return b.again(node, (x, weights, *bias), shape, stride=stride, dilation=dilation, padding="VALID")

    def require_causal(self, row: int) -> None:
        """Refuse to compute a row that reads padding in the place of frames to come."""
        ahead = row * self.stride - self.padding + self.reach - self.before.end
        if ahead > 0 and self.length > 1:
            is_same = self.node.attrs["padding"] == "SAME"
            cause = (
                "its padding is SAME in time"
                if is_same
                else "it is padded after the clip, as with SAME padding"
            )
            raise QjaxError(
                f"{self.node.place}: {cause}, so its newest results read {ahead} step(s) that have not arrived, "
                "and change when they do\n"
                f"  fix: along time, use VALID padding, or causal padding of {self.span - 1} before and 0 after, "
                "and train again"
            )


def _last_tap(node: Node, axis: int) -> int:
    """A kernel that was filled up with zeros to suit a target reads nothing there."""
    weights = on.weights(node)
    if np.any(weights.zero_point):
        return weights.shape[axis] - 1
    return int(np.nonzero(weights.data)[axis].max(initial=0))
