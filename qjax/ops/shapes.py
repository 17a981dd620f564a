"""Operators that read a shape, make an array from one, or change a type."""

import math

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..errors import QjaxError
from ..typing import Array
from .axes import broadcast_shape, sizes
from .registry import define_movement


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


define_movement("SHAPE", Family.SHAPE, lambda call, x: np.array(x.shape, np.int32), result_kinds=("i",))
define_movement("RANK", Family.SHAPE, lambda call, x: np.array(x.ndim, np.int32), result_kinds=("i",))
define_movement("BROADCAST_ARGS", Family.OTHER, _broadcast_args, static=(0, 1))
define_movement("FILL", Family.OTHER, _fill, static=(0,), data=1)
define_movement("RANGE", Family.OTHER, _range, static=(0, 1, 2))
# It gives the integer 0, whatever the zero point.
define_movement("ZEROS_LIKE", Family.ELEMENTWISE, lambda call, x: jnp.zeros_like(x))
define_movement("CAST", Family.CAST, _cast_real, _cast_stored, result_kinds=("biuf",))
