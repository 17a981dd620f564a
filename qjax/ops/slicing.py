"""Operators that read or replace a box within an array. Its place may be computed, and its size may not."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family
from ..errors import QjaxError
from ..fixedpoint.scales import namespace
from ..typing import Array
from .axes import integers
from .registry import define_movement


def _stated_shape(call: Call) -> tuple[int, ...]:
    if call.output.shape is None:
        raise QjaxError("the size of the slice depends on computed values, and must be a constant")
    return call.output.shape


def _corner(x: Array, begin: Array) -> list[Array]:
    if begin.size != x.ndim or begin.dtype.kind != "i":
        raise QjaxError(f"the start is {begin.dtype}{list(begin.shape)}, and must be {x.ndim} integer(s)")
    return list(jnp.ravel(begin))


def slice_bounds(shape: Sequence[int], begin: Array, size: Array) -> tuple[Sequence[int], Sequence[int]]:
    """Where a SLICE with a constant start begins and ends on each axis."""
    lengths, starts = integers(size, "size", len(shape)), integers(begin, "begin", len(shape))
    stops = [whole if n == -1 else start + n for start, n, whole in zip(starts, lengths, shape, strict=True)]
    if not all(0 <= a <= b <= whole for a, b, whole in zip(starts, stops, shape, strict=True)):
        raise QjaxError(f"a slice of size {lengths} from {starts} leaves an array of shape {shape}")
    return starts, stops


def _slice(call: Call, x: Array, begin: Array, size: np.ndarray) -> Array:
    if not isinstance(begin, jax.Array):
        return lax.slice(x, *slice_bounds(x.shape, begin, size))
    lengths = integers(size, "size", x.ndim)
    lengths = _stated_shape(call) if -1 in lengths else lengths
    return lax.dynamic_slice(x, _corner(x, begin), lengths, allow_negative_indices=False)


def _has(call: Call, mask: str, position: int) -> bool:
    return bool(call[f"{mask}_mask"] >> position & 1)


def _first_index(call: Call, position: int, begin: Array | int, step: int, size: int) -> Array | int:
    if _has(call, "begin", position):
        return 0 if step > 0 else size - 1
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)
    return namespace(begin).clip(begin + size * (begin < 0), lowest, highest)


def _slice_of_axis(call: Call, position: int, begin: int, end: int, step: int, size: int) -> int | slice:
    start = int(_first_index(call, position, begin, step, size))
    if _has(call, "shrink_axis", position):
        if not 0 <= start < size:
            raise QjaxError(f"index {begin} is outside an axis of size {size}")
        return start
    if start < 0:
        return slice(0, 0)
    return slice(start, None if _has(call, "end", position) else end + start * call["offset"], step)


def _computed_strided_slice(call: Call, x: Array, begin: Array, steps: tuple[int, ...]) -> Array:
    if call["ellipsis_mask"] or call["new_axis_mask"]:
        raise QjaxError("a slice with an ellipsis or a new axis must have constant bounds")
    shape = _stated_shape(call)
    shrunk = [_has(call, "shrink_axis", axis) for axis in range(len(steps))]
    if len(shape) != x.ndim - sum(shrunk):
        raise QjaxError(f"a slice of an array of shape {x.shape} cannot have the shape {shape}")
    lengths = iter(shape)
    for axis, step in enumerate(steps):
        first = _first_index(call, axis, jnp.ravel(begin)[axis], step, x.shape[axis])
        x = jnp.take(x, first + step * np.arange(1 if shrunk[axis] else next(lengths)), axis, mode="clip")
    return jnp.squeeze(x, tuple(np.flatnonzero(shrunk)))


def _steps(begin: Array, end: Array, strides: Array) -> tuple[int, ...]:
    steps = integers(strides, "strides")
    if 0 in steps or not begin.size == end.size == len(steps):
        raise QjaxError(f"the strides are {list(steps)}, and must be one for each bound, and not zero")
    return steps


def _strided_slice(call: Call, x: Array, begin: Array, end: Array, strides: np.ndarray) -> Array:
    if isinstance(begin, jax.Array) or isinstance(end, jax.Array):
        return _computed_strided_slice(call, x, begin, _steps(begin, end, strides))
    return jnp.asarray(x)[strided_slice_index(call, x.shape, begin, end, strides)]


def strided_slice_index(
    call: Call, shape: Sequence[int], begin: Array, end: Array, strides: Array
) -> tuple[int | slice | None, ...]:
    """A STRIDED_SLICE with constant bounds, as an index of NumPy's."""
    steps = _steps(begin, end, strides)
    kinds = [
        "ellipsis" if _has(call, "ellipsis", i) else "new" if _has(call, "new_axis", i) else "axis"
        for i in range(len(steps))
    ]
    skipped = len(shape) - kinds.count("axis")
    if skipped < 0 or kinds.count("ellipsis") > 1:
        raise QjaxError(f"{len(steps)} bounds with these masks do not fit an array of shape {shape}")
    index: list[int | slice | None] = []
    axis = 0
    entries = zip(integers(begin, "begin"), integers(end, "end"), steps, strict=True)
    for position, bounds in enumerate(entries):
        if kinds[position] == "new":
            index.append(None)
        elif kinds[position] == "ellipsis":
            index += [slice(None)] * skipped
            axis += skipped
        else:
            index.append(_slice_of_axis(call, position, *bounds, shape[axis]))
            axis += 1
    return tuple(index)


def _update_slice(call: Call, x: Array, update: Array, begin: Array) -> Array:
    """The start is moved so that the update fits."""
    if update.ndim != x.ndim or np.greater(update.shape, x.shape).any():
        raise QjaxError(f"an update of shape {update.shape} does not fit an array of shape {x.shape}")
    return lax.dynamic_update_slice(x, update, _corner(x, begin), allow_negative_indices=False)


_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_ATTRS = {**dict.fromkeys(_MASKS, 0), "offset": False}

define_movement("SLICE", Family.SLICE, _slice, static=(2,), parameters=(1,))
define_movement("STRIDED_SLICE", Family.SLICE, _strided_slice, attrs=_ATTRS, static=(3,), parameters=(1, 2))
define_movement("DYNAMIC_UPDATE_SLICE", Family.OTHER, _update_slice, same_type=(0, 1))
