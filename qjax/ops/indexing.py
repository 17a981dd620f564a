"""Operators that pick elements by index or by condition, and those that find indices.

The runtimes stop at an index that is out of range. A compiled program cannot, so a computed index is
clamped to its axis. A constant one is an error.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family
from ..core.qarray import QArray
from ..errors import QjaxError
from ..fixedpoint.scales import namespace
from ..typing import Array
from .axes import broadcast_shape, one_axis, sizes
from .registry import define_movement


def _within(indices: Array, limits: int | Sequence[int]) -> Array:
    if indices.dtype.kind not in "iu":
        raise QjaxError(f"the indices have type {indices.dtype}, and must be integers")
    if not isinstance(indices, jax.Array) and ((indices < 0) | (indices >= np.asarray(limits))).any():
        raise QjaxError(f"the indices run from {indices.min()} to {indices.max()}, for a size of {limits}")
    return namespace(indices).clip(indices.astype(np.int32), 0, np.asarray(limits, np.int32) - 1)


def _take(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take(x, _within(indices, x.shape[axis]), axis, mode="clip")


def _gather(call: Call, x: Array, indices: Array) -> Array:
    axis = one_axis(call["axis"], x.ndim)
    shared = call["batch_dims"] if call["batch_dims"] >= 0 else call["batch_dims"] + indices.ndim
    if not 0 <= shared <= min(axis, indices.ndim) or x.shape[:shared] != indices.shape[:shared]:
        raise QjaxError(f"shapes {x.shape} and {indices.shape} do not share {shared} axes before axis {axis}")
    take: Callable[..., Array] = functools.partial(jnp.take, axis=axis - shared, mode="clip")
    for _ in range(shared):
        take = jax.vmap(take)
    return take(x, _within(indices, x.shape[axis]))


def _coordinates(indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    if indices.ndim < 1 or not 0 < indices.shape[-1] <= len(shape):
        raise QjaxError(f"indices of shape {indices.shape} do not address an array of shape {shape}")
    return tuple(jnp.moveaxis(_within(indices, shape[: indices.shape[-1]]), -1, 0))


def _gather_nd(call: Call, x: Array, indices: Array) -> Array:
    return jnp.asarray(x).at[_coordinates(indices, x.shape)].get(mode="promise_in_bounds")


def _scatter_nd(call: Call, indices: Array, updates: Array, shape: np.ndarray) -> Array:
    """Updates add up, as stored values. Elements without one are the integer 0, whatever the zero point."""
    wanted = sizes(shape, "shape")
    places = _coordinates(indices, wanted)
    if updates.shape != indices.shape[:-1] + wanted[len(places) :]:
        raise QjaxError(f"updates of shape {updates.shape} do not fit indices of shape {indices.shape}")
    entries = jnp.zeros(wanted, updates.dtype).at[places]
    return entries.max(updates) if updates.dtype == bool else entries.add(updates)


def _look_up(call: Call, ids: Array, table: Array) -> Array:
    return _take(table, ids, one_axis(0, table.ndim))


def _look_up_integer(call: Call, ids: Array, table: Array) -> Array:
    """A quantized table may give float rows."""
    rows, spec = _look_up(call, ids, table), call.inputs[1]
    if call.output.dtype.kind != "f":
        return rows
    if spec.scale.ndim and spec.axis == 0:
        return QArray(rows, _take(spec.scale, ids, 0), _take(spec.zero_point, ids, 0)).to_float()
    return QArray(rows, spec.scale, spec.zero_point, axis=spec.axis).to_float()


def _select_v2(call: Call, condition: Array, chosen: Array, other: Array) -> Array:
    if condition.dtype != bool:
        raise QjaxError(f"the condition has type {condition.dtype}, and must be bool")
    broadcast_shape(condition.shape, chosen.shape, other.shape)
    return jnp.where(condition, chosen, other)


def _select(call: Call, condition: Array, chosen: Array, other: Array) -> Array:
    """Unlike in SELECT_V2, a condition with one axis picks along the first."""
    if condition.ndim == 1 and chosen.ndim > 1:
        condition = condition.reshape(-1, *[1] * (chosen.ndim - 1))
    return _select_v2(call, condition, chosen, other)


def _arg_extreme(largest: bool, call: Call, x: Array, axis_operand: np.ndarray) -> Array:
    """The first of equal elements wins. NaN loses, except in the first place in TFLM."""
    axis = one_axis(axis_operand, x.ndim)
    if x.shape[axis] == 0:
        raise QjaxError(f"axis {axis} of shape {x.shape} is empty")
    if x.dtype.kind in "iu":
        return lax.argmax(x, axis, np.int32) if largest else lax.argmin(x, axis, np.int32)
    return first_extreme(x, axis, largest, leading_nan_wins=x.dtype.kind == "f" and call.arithmetic == "tflm")


def first_extreme(x: Array, axis: int, largest: bool, leading_nan_wins: bool = False) -> Array:
    """The index of the first largest or smallest element that is not NaN, from two plain reductions."""
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    extreme = jnp.nanmax if largest else jnp.nanmin
    wins = x == extreme(x, axis, keepdims=True)
    if leading_nan_wins:
        wins |= jnp.isnan(x) & (places == 0)
    return jnp.where(wins, places, x.shape[axis]).min(axis) % x.shape[axis]


def _top_k(call: Call, x: Array, k: np.ndarray) -> Sequence[Array]:
    (count,) = sizes(k, "k", 1)
    if x.ndim == 0 or count > x.shape[-1]:
        raise QjaxError(f"an array of shape {x.shape} has no {count} largest elements along its last axis")
    return lax.top_k(x, count)


def _one_hot(call: Call, indices: Array, depth: np.ndarray, on: Array, off: Array) -> Array:
    (classes,), axis = sizes(depth, "depth", 1), one_axis(call["axis"], indices.ndim + 1)
    hot = jax.nn.one_hot(indices, classes, dtype=bool, axis=axis)
    return jnp.where(hot, jnp.reshape(on, ()), jnp.reshape(off, ()))


define_movement("GATHER", Family.GATHER, _gather, attrs={"axis": 0, "batch_dims": 0})
define_movement("GATHER_ND", Family.GATHER, _gather_nd)
define_movement("SCATTER_ND", Family.OTHER, _scatter_nd, static=(2,), data=1)
define_movement(
    "EMBEDDING_LOOKUP",
    Family.GATHER,
    _look_up,
    _look_up_integer,
    data=1,
    parameters=(0,),
    result_kinds=("biuf",),
    channel_scales=True,
)
define_movement("SELECT", Family.OTHER, _select, data=1, same_type=(1, 2))
define_movement("SELECT_V2", Family.ELEMENTWISE, _select_v2, data=1, same_type=(1, 2))
for _name, _largest in (("ARG_MAX", True), ("ARG_MIN", False)):
    _search = functools.partial(_arg_extreme, _largest)
    define_movement(_name, Family.SEARCH, _search, static=(1,), axes=1, result_kinds=("i",))
define_movement("TOPK_V2", Family.SEARCH, _top_k, static=(1,), result_kinds=(None, "biuf"))
define_movement("ONE_HOT", Family.OTHER, _one_hot, attrs={"axis": -1}, static=(1,), data=2)
