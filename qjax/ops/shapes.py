"""Operators that read a shape, make an array from one, or change a type."""

import math

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family, Scale
from ..errors import QjaxError
from ..typing import Array
from .axes import broadcast_shape, sizes
from .registry import define


def _broadcast_args(call: Call, a: np.ndarray, b: np.ndarray) -> Array:
    return np.array(broadcast_shape(sizes(a, "first shape"), sizes(b, "second shape")), np.int32)


def _fill(call: Call, shape: np.ndarray, value: Array) -> Array:
    if value.size != 1:
        raise QjaxError(f"the value to fill with has shape {value.shape}, and must be one element")
    return jnp.broadcast_to(jnp.reshape(value, ()), sizes(shape, "shape"))


def _range(call: Call, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Array:
    first, stop, step = (operand.item() for operand in (start, limit, delta))
    if not step or not 0 <= (stop - first) / step < 2**31:
        raise QjaxError(f"steps of {step} do not lead from {first} to {stop}")
    return jnp.arange(math.ceil((stop - first) / step), dtype=start.dtype) * step + first


def _cast_stored(call: Call, x: Array) -> Array:
    """C's conversion of the stored values. Scales take no part, and integers wrap."""
    x, dtype = jnp.asarray(x), call.output.dtype
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        x = x.astype(np.int32)
    return x.astype(jnp.result_type(dtype))


def _cast_real(call: Call, x: Array) -> Array:
    source, result = call.input, call.output
    if source.scale is not None:
        x = x / source.scale + source.zero_point
    return _cast_stored(call, x) if result.scale is None else (x - result.zero_point) * result.scale


define(
    "SHAPE",
    lambda call, x: np.array(x.shape, np.int32),
    scale=Scale.SAME,
    family=Family.SHAPE,
    result_kinds=("i",),
)
define("RANK", lambda call, x: np.int32(x.ndim), scale=Scale.SAME, family=Family.SHAPE, result_kinds=("i",))
define("BROADCAST_ARGS", _broadcast_args, scale=Scale.SAME, static=(0, 1), family=Family.OTHER)
define("FILL", _fill, scale=Scale.SAME, static=(0,), data=1, family=Family.OTHER)
define("RANGE", _range, scale=Scale.SAME, static=(0, 1, 2), family=Family.OTHER)
# It gives the integer 0, whatever the zero point.
define("ZEROS_LIKE", lambda call, x: jnp.zeros_like(x), scale=Scale.SAME)
define("CAST", _cast_real, _cast_stored, Scale.SAME, family=Family.CAST, result_kinds=("biuf",))
