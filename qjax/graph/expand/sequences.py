"""Keeps a joined tensor as the list of its parts until something reads it whole.

A Keras loop collects its results by cutting the whole array apart and joining it again at every step. Written
out as it is, that would copy the array once for each step, and keep all of it to read the last step alone.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from ...errors import QjaxError
from ...ops.axes import integers, one_axis
from ...ops.slicing import slice_bounds, strided_slice_index
from .. import limits
from ..builder import Builder, replaced, swapped
from ..ir import Node, Tensor

_Box = tuple[list[range], tuple[int, ...]]
"""The positions that are read along each axis, and the shape that they are given."""


class Sequences:
    """Adds nodes to `builder` only for the joined tensors that `build` is asked for."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._joined: dict[Tensor, tuple[int, list[Tensor]]] = {}
        """The axis and the parts."""
        self._unbuilt: set[Tensor] = set()

    def follow(self, node: Node) -> Tensor | None:
        """The result of a node that joins, cuts, updates or reverses tensors. None for any other."""
        if len(node.outputs) != 1 or not node.inputs or None in node.inputs:
            return None
        x, *others = node.inputs
        result, self._builder.layer = node.output, node.name
        if not _alike(x, result):
            return None
        if node.op == "CONCATENATION":
            plain = node.attrs["activation"] == "NONE" and all(_alike(part, result) for part in others)
            return (
                self._join(node.inputs, one_axis(node.attrs["axis"], len(x.shape)), result) if plain else None
            )
        if node.op == "DYNAMIC_UPDATE_SLICE":
            return self._update(result, *node.inputs)
        if any(operand.data is None for operand in others):
            return None
        if node.op == "REVERSE_V2":
            return self._reverse(result, *node.inputs)
        box = _box(node)
        return None if box is None else self._read(x, box, result)

    def build(self, tensor: Tensor) -> Tensor:
        """`tensor`, after adding the nodes that compute it if it is still a list of parts."""
        if tensor in self._unbuilt:
            self._unbuilt.remove(tensor)
            (axis, parts), b = self._joined[tensor], self._builder
            parts = [self.build(part) for part in parts]
            b.layer = tensor.name
            whole = b.concat(parts, axis)
            b.nodes[-1] = dataclasses.replace(swapped(b.nodes[-1], {whole: tensor}), name=tensor.name)
        return tensor

    def _parts(self, x: Tensor, axis: int) -> list[Tensor]:
        joined_along, parts = self._joined.get(x, (axis, [x]))
        return parts if joined_along == axis else [x]

    def _join(self, parts: Sequence[Tensor], axis: int, like: Tensor) -> Tensor:
        if len({replaced(part.shape, axis, 0) for part in parts}) > 1:
            raise QjaxError(f"the shapes {[part.shape for part in parts]} may differ only along axis {axis}")
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        limits.require_shape(shape, like.name)
        nested = (self._parts(part, axis) if part in self._unbuilt else [part] for part in parts)
        flat = [part for part in itertools.chain(*nested) if part.shape[axis]] or [parts[0]]
        limits.require(len(flat), limits.OPERATORS, f"the parts of {like.name}")
        if len(flat) == 1:
            return flat[0]
        if all(part.data is not None for part in flat):
            return _constant(like, np.concatenate([part.data for part in flat], axis))
        whole = dataclasses.replace(like, shape=shape)
        self._joined[whole] = axis, flat
        self._unbuilt.add(whole)
        return whole

    def _between(self, x: Tensor, axis: int, start: int, stop: int) -> list[Tensor]:
        """Tensors that join to one stretch of `x`."""
        found, end = [], 0
        for part in self._parts(x, axis):
            begin, end = end, end + part.shape[axis]
            if start <= begin and end <= stop:
                found.append(part)
            elif max(start, begin) < min(stop, end):
                found.append(self._slice(part, axis, max(start, begin) - begin, min(stop, end) - begin))
        return found

    def _slice(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        if x.data is not None:
            return _constant(x, x.data[(*[slice(None)] * axis, slice(start, stop))])
        return self._builder.slice(self.build(x), {axis: (start, stop - start)})

    def _read(self, x: Tensor, box: _Box, like: Tensor) -> Tensor | None:
        ranges, shape = box
        if 0 in shape:
            return _constant(like, np.zeros(shape, like.dtype))
        cut = [axis for axis, size in enumerate(x.shape) if ranges[axis] != range(size)]
        if len(cut) > 1 or any(ranges[axis].step != 1 for axis in cut):
            return None
        for axis in cut:
            x = self._join(self._between(x, axis, ranges[axis].start, ranges[axis].stop), axis, like)
        if x.shape == shape:
            return x
        if x.data is not None:
            return _constant(like, x.data.reshape(shape))
        return self._builder.reshape(self.build(x), shape)

    def _update(self, like: Tensor, x: Tensor, update: Tensor, begin: Tensor) -> Tensor | None:
        if begin.data is None or not _alike(update, like) or len(update.shape) != len(x.shape):
            return None
        cut = [axis for axis, size in enumerate(x.shape) if update.shape[axis] != size]
        if not cut:
            return update
        axis = cut[0]
        size, length = x.shape[axis], update.shape[axis]
        if len(cut) > 1 or length > size:
            return None
        start = min(max(integers(begin.data, "start", len(x.shape))[axis], 0), size - length)
        before, after = self._between(x, axis, 0, start), self._between(x, axis, start + length, size)
        return self._join([*before, update, *after], axis, like)

    def _reverse(self, like: Tensor, x: Tensor, axes: Tensor) -> Tensor | None:
        if x not in self._joined or axes.size != 1:
            return None
        axis, parts = self._joined[x]
        if one_axis(axes.data, len(x.shape)) != axis or any(part.shape[axis] != 1 for part in parts):
            return None
        return self._join(parts[::-1], axis, like)


def _alike(a: Tensor, b: Tensor) -> bool:
    one_scale = np.ndim(a.scale) == np.ndim(b.scale) == 0
    stored_plainly = a.encoding is None and not a.variable
    return (
        one_scale and stored_plainly and (a.dtype, a.scale, a.zero_point) == (b.dtype, b.scale, b.zero_point)
    )


def _constant(like: Tensor, data: np.ndarray) -> Tensor:
    return Tensor.constant(like.name, data, scale=like.scale, zero_point=like.zero_point)


def _box(node: Node) -> _Box | None:
    """What a node reads, if it takes one box out of its first operand and the others are constants."""
    x, *others = node.inputs
    values = [operand.data for operand in others]
    if node.op == "SLICE":
        ranges = list(map(range, *slice_bounds(x.shape, *values)))
        return ranges, tuple(map(len, ranges))
    if node.op == "STRIDED_SLICE":
        index = strided_slice_index(node.call("tflm"), x.shape, *values)
        entries = [*(entry for entry in index if entry is not None), *[slice(None)] * len(x.shape)]
        ranges = [
            range(size)[entry] if isinstance(entry, slice) else range(entry, entry + 1)
            for entry, size in zip(entries, x.shape, strict=False)
        ]
        return ranges, np.broadcast_to(False, x.shape)[index].shape
    if node.op == "GATHER" and others[0].size == 1 and not node.attrs["batch_dims"]:
        axis, (position,) = one_axis(node.attrs["axis"], len(x.shape)), integers(values[0], "indices")
        if position not in range(x.shape[axis]):
            raise QjaxError(f"it reads position {position} of an axis of size {x.shape[axis]}")
        ranges = [range(position, position + 1) if i == axis else range(n) for i, n in enumerate(x.shape)]
        return ranges, replaced(x.shape, axis, *others[0].shape)
    return None
