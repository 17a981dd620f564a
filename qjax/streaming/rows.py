"""Emits the nodes of one step, and knows where in them each row of the clip's tensors is."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..graph import Node, Tensor
from ..graph.builder import Builder, Operands, Shape, replaced
from ..graph.names import Names
from ..targets.rules.operands import same_format


class Row(NamedTuple):
    """A position along the time of a tensor of the step."""

    tensor: Tensor
    position: int


def box(b: Builder, x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The part of `x` that has an ascending range on each axis."""
    if x.data is not None:
        data = x.data[tuple(slice(part.start, part.stop, part.step) for part in ranges)]
        return dataclasses.replace(x, name=b.name("constant"), shape=data.shape, data=data, origin=None)
    steps = [part.step if len(part) > 1 else 1 for part in ranges]
    if max(steps) == 1:
        return b.slice(x, {axis: (part.start, len(part)) for axis, part in enumerate(ranges)})
    bounds = [part[0] for part in ranges], [part[-1] + 1 for part in ranges], steps
    return b.op("STRIDED_SLICE", (x, *map(b.integers, bounds)), [len(part) for part in ranges])


def along(b: Builder, x: Tensor, axis: int, positions: range) -> Tensor:
    return box(b, x, [positions if i == axis else range(size) for i, size in enumerate(x.shape)])


class RowBuilder(Builder):
    """Slices and joins are emitted only when a layer takes rows, so a row may pass many layers without a copy.

    Args:
        names: Those of the clip's graph.
        axes: The axis of time in each of the clip's tensors that has rows.
        for_vela: The step is for an Ethos-U, and may take forms that a CPU would be slower with.
    """

    def __init__(self, names: Names, axes: Mapping[Tensor, int], for_vela: bool) -> None:
        super().__init__(names=names)
        self.axes, self._for_vela = axes, for_vela
        self._rows: dict[Tensor, dict[int, Row]] = {}
        self._taken: dict[tuple[int, tuple[Row, ...]], Tensor] = {}

    def hold(self, tensor: Tensor, rows: Iterable[int], places: Iterable[Row]) -> None:
        """Note where some rows of the clip's `tensor` are."""
        self._rows.setdefault(tensor, {}).update(zip(rows, places, strict=True))

    def places(self, tensor: Tensor, rows: Iterable[int]) -> list[Row]:
        """A constant, or a tensor that the step computes whole, has its rows in itself."""
        held = self._rows.get(tensor)
        return [Row(tensor, row) if held is None else held[row] for row in rows]

    def take(self, tensor: Tensor, rows: Iterable[int]) -> Tensor:
        """Some rows of the clip's `tensor`, one after another."""
        return self.joined(self.places(tensor, rows), self.axes[tensor])

    def whole(self, tensor: Tensor) -> Tensor:
        return self.take(tensor, range(tensor.shape[self.axes[tensor]]))

    def joined(self, places: Sequence[Row], axis: int) -> Tensor:
        key = axis, tuple(places)
        if key not in self._taken:
            parts = [along(self, x, axis, positions) for x, positions in _runs(places, axis)]
            if len(parts) > 1 and _is_zero(parts[0]):
                # An NPU pads the input of a convolution for nothing.
                count = parts[0].shape[axis]
                pads = [(count * (i == axis), 0) for i in range(len(parts[0].shape))]
                self._taken[key] = self.pad(self._side_by_side(parts[1:], axis), pads)
            else:
                self._taken[key] = self._side_by_side(parts, axis)
        return self._taken[key]

    def _side_by_side(self, parts: list[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.concat([self._quick_copy(x) for x in parts], axis)

    def _quick_copy(self, part: Tensor) -> Tensor:
        """Vela joins with a pool, which takes up to three times the cycles of an elementwise operator.

        One of those that changes nothing reads its slice and writes into the joined tensor, in the pool's place.
        """
        writer = self.writer(part)
        is_copied = part.data is None and (writer is None or writer.op == "SLICE")
        if not (self._for_vela and is_copied and is_narrow(part)):
            return part
        lowest = self.constant([np.iinfo(part.dtype).min], part.dtype, part.scale, part.zero_point)
        return self.binary("MAXIMUM", part, lowest, like=part)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """It takes the place of a reshape before it."""
        earlier = self.writer(x)
        if earlier is not None and earlier.op == "RESHAPE" and same_format(earlier.inputs[0], x):
            x = earlier.inputs[0]
        return super().reshape(x, shape)

    def writer(self, x: Tensor) -> Node | None:
        return next((node for node in reversed(self.nodes) if x in node.outputs), None)

    def again(self, node: Node, inputs: Operands, shape: Shape, **changes: object) -> Tensor:
        """The clip's `node`, with its name and its result's format, on other operands."""
        result = dataclasses.replace(node.output, name=self.name(node.op), shape=tuple(shape))
        attrs = {**node.attrs, **changes}
        self.nodes.append(dataclasses.replace(node, inputs=tuple(inputs), outputs=(result,), attrs=attrs))
        return result


def is_narrow(tensor: Tensor) -> bool:
    """An NPU copies only quantized values of 8 or 16 bits."""
    return tensor.scale is not None and tensor.dtype.itemsize <= 2


def with_length(tensor: Tensor, axis: int, length: int) -> tuple[int, ...]:
    return replaced(tensor.shape, axis, length)


def rows_of(x: Tensor, axis: int) -> list[Row]:
    return [Row(x, position) for position in range(x.shape[axis])]


def _runs(places: Sequence[Row], axis: int) -> Iterator[tuple[Tensor, range]]:
    """The fewest slices, taken from the left."""
    start = 0
    while start < len(places):
        x, first = places[start]
        step = places[start + 1].position - first if start + 1 < len(places) else 1
        stop = start + 1
        while stop < len(places) and places[stop] == (x, first + (stop - start) * step):
            stop += 1
        # An NPU has strides only along the height and the width. Two rows may well be the ends of two runs.
        may_stride = step > 1 and len(x.shape) - axis in (2, 3) and (stop - start > 2 or len(places) == 2)
        if step != 1 and not may_stride:
            step, stop = 1, start + 1
        yield x, range(first, first + (stop - start) * step, step)
        start = stop


def _is_zero(x: Tensor) -> bool:
    return x.data is not None and bool(np.all(x.data == (x.zero_point or 0)))
