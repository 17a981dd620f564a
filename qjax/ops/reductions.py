"""Reductions and running sums over constant axes."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family, Scale
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow, rescale, wide
from ..fixedpoint.scales import divide, namespace, quantize_multiplier
from ..typing import Array
from .binary import NUMBERS, rescale_total
from .conversion import centred
from .signatures import define_for


def resolve_axes(axes: np.ndarray, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    listed = [int(axis) for axis in np.ravel(axes)] if rank else []
    if any(not -rank <= axis < rank for axis in listed):
        raise QjaxError(f"the axes are {listed}, and the input has only {rank}")
    return tuple(sorted({axis % rank for axis in listed}))


def _over_axes(reduce: Callable[..., Array]) -> Callable[[Call, Array, np.ndarray], Array]:
    return lambda call, x, axes: reduce(x, axis=resolve_axes(axes, x.ndim), keepdims=bool(call["keep_dims"]))


def _count(x: Array, axes: np.ndarray) -> int:
    return math.prod(x.shape[axis] for axis in resolve_axes(axes, x.ndim))


def _mean_real(call: Call, x: Array, axes: np.ndarray) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _over_axes(jnp.mean)(call, x, axes)
    total = _over_axes(jnp.sum)(call, x, axes)
    return lax.div(total, np.asarray(_count(x, axes), total.dtype))


def mean_multiplier(call: Call, count: int) -> tuple[Array, Array]:
    """The multiplier and shift from a sum to its mean: the division by the count is folded in."""
    multiplier, shift = quantize_multiplier(divide(call.input.scale, call.output.scale))
    extra = namespace(shift).minimum(min(count.bit_length() - 1, 32), 31 + shift)
    return narrow((wide(multiplier) << wide(extra)) // count), shift - extra


def _rescaled_sum(call: Call, x: Array, axes: np.ndarray, count: int = 1) -> Array:
    over = resolve_axes(axes, x.ndim)
    total = jnp.sum(centred(call, x), axis=over, keepdims=bool(call["keep_dims"]), dtype=np.int32)
    return rescale(total, *mean_multiplier(call, max(count, 1))) + call.output.zero_point


def _mean_integer(call: Call, x: Array, axes: np.ndarray) -> Array:
    return _rescaled_sum(call, x, axes, _count(x, axes))


def _running_sum(call: Call, x: Array, axis: np.ndarray) -> Array:
    if axis.size != 1 or not x.ndim:
        raise QjaxError(f"the axis is {axis.tolist()}, and must be one axis of an input of shape {x.shape}")
    (along,), reverse = resolve_axes(axis, x.ndim), bool(call["reverse"])
    if call["exclusive"]:
        # Moving the terms by one is exact in floats too; taking each from its sum is not.
        moves = [(0, 0, 0)] * x.ndim
        moves[along] = (-1, 1, 0) if reverse else (1, -1, 0)
        x = lax.pad(x, np.zeros((), x.dtype), moves)
    return lax.cumsum(jnp.asarray(x), along, reverse)


def _running_sum_integer(call: Call, x: Array, axis: np.ndarray) -> Array:
    return rescale_total(call, _running_sum(call, centred(call, x), axis))


_define = functools.partial(
    define_for, family=Family.REDUCTION, attrs={"keep_dims": False}, static=(1,), axes=1
)

_define(NUMBERS, "MEAN", _mean_real, _mean_integer, homogeneous=True, max_gain=1024)
_define(NUMBERS, "SUM", _over_axes(jnp.sum), _rescaled_sum, homogeneous=True, max_gain=127)
_define(NUMBERS, "REDUCE_MAX", _over_axes(jnp.max), scale=Scale.SAME, homogeneous=True)
_define(NUMBERS, "REDUCE_MIN", _over_axes(jnp.min), scale=Scale.SAME)
_define("int32 int64 float32", "REDUCE_PROD", _over_axes(jnp.prod))
_define("bool", "REDUCE_ALL", _over_axes(jnp.all))
_define("bool", "REDUCE_ANY", _over_axes(jnp.any))
define_for(
    "int8 int32 int64 float32",
    "CUMSUM",
    _running_sum,
    _running_sum_integer,
    attrs={"exclusive": False, "reverse": False},
    static=(1,),
    family=Family.OTHER,
    axes=1,
    off_by_zero_point=True,
)
