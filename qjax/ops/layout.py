"""Operators that rearrange or repeat the elements of one array."""

import math

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..errors import QjaxError
from ..fixedpoint.scales import round_half_away
from ..typing import Array
from .axes import broadcast_shape, integers, one_axis, require_nhwc, sizes
from .registry import define_movement


def _reshape(call: Call, x: Array, shape: np.ndarray | None = None) -> Array:
    # Like TFLM, trust the shape that the graph states for the result.
    wanted = call.output.shape
    if wanted is None:
        wanted = integers(call["new_shape"] if shape is None else shape, "shape")
    known = math.prod(size for size in wanted if size != -1)
    fits = x.size == known
    if -1 in wanted:
        fits = wanted.count(-1) == 1 and known != 0 and x.size % known == 0
    if not fits or min(wanted, default=0) < -1:
        raise QjaxError(f"an array of shape {x.shape} cannot take the shape {wanted}")
    return x.reshape(wanted)


def _squeeze(call: Call, x: Array) -> Array:
    axes = {one_axis(axis, x.ndim) for axis in call["squeeze_dims"] or ()}
    if any(x.shape[axis] != 1 for axis in axes):
        raise QjaxError(f"axes {sorted(axes)} of shape {x.shape} must have size 1 to be squeezed")
    return jnp.squeeze(x, tuple(axes) or None)


def _expand_dims(call: Call, x: Array, axis: np.ndarray) -> Array:
    return jnp.expand_dims(x, one_axis(axis, x.ndim + 1))


def _transpose(call: Call, x: Array, permutation: np.ndarray) -> Array:
    order = [one_axis(axis, x.ndim) for axis in integers(permutation, "permutation", x.ndim)]
    if len(set(order)) != x.ndim:
        raise QjaxError(f"the permutation is {order}, and must name each axis once")
    return jnp.transpose(x, order)


def _reverse(call: Call, x: Array, axes: np.ndarray) -> Array:
    return jnp.flip(x, sorted({one_axis(axis, x.ndim) for axis in integers(axes, "axes")}))


def _broadcast_to(call: Call, x: Array, shape: np.ndarray) -> Array:
    wanted = sizes(shape, "shape")
    if broadcast_shape(x.shape, wanted) != wanted:
        raise QjaxError(f"an array of shape {x.shape} does not broadcast to {wanted}")
    return jnp.broadcast_to(x, wanted)


def _tile(call: Call, x: Array, multiples: np.ndarray) -> Array:
    return jnp.tile(x, sizes(multiples, "multiples", x.ndim))


def nearest_sources(size: int, new_size: int, align_corners: bool, half_pixel_centers: bool) -> np.ndarray:
    """The row or column that each new one copies. The kernels work these out in float32."""
    corners = int(align_corners and new_size > 1)
    step = np.float32(size - corners) / np.float32(new_size - corners)
    places = (np.arange(new_size, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * step
    nearest = round_half_away(places) if align_corners else np.floor(places)
    return np.minimum(nearest, size - 1).astype(np.int32)


def _resize_nearest(call: Call, x: Array, size: np.ndarray) -> Array:
    require_nhwc(x)
    new_sizes = sizes(size, "size", 2)
    if 0 in (*new_sizes, *x.shape[1:3]):
        raise QjaxError(f"an image of {x.shape[1:3]} cannot be resized to {new_sizes}")
    for axis, new_size in enumerate(new_sizes, start=1):
        sources = nearest_sources(x.shape[axis], new_size, call["align_corners"], call["half_pixel_centers"])
        factor = new_size // x.shape[axis]
        if np.array_equal(sources, np.arange(x.shape[axis]).repeat(factor)):
            # A broadcast, whose gradient is a sum and not a scatter.
            x = jnp.repeat(x, factor, axis)
        else:
            x = jnp.take(x, sources, axis, mode="clip")
    return x


_NEW_SHAPE = {"new_shape": None}
_ALIGNMENT = {"align_corners": False, "half_pixel_centers": False}

define_movement(
    "RESHAPE", Family.RESHAPE, _reshape, attrs=_NEW_SHAPE, static=(1,), result_shape=1, homogeneous=True
)
define_movement("SQUEEZE", Family.RESHAPE, _squeeze, attrs={"squeeze_dims": None})
define_movement("EXPAND_DIMS", Family.RESHAPE, _expand_dims, static=(1,), axes=1)
define_movement("TRANSPOSE", Family.REARRANGE, _transpose, static=(1,))
define_movement("REVERSE_V2", Family.REARRANGE, _reverse, static=(1,), axes=1)
define_movement("BROADCAST_TO", Family.REARRANGE, _broadcast_to, static=(1,))
define_movement("TILE", Family.REARRANGE, _tile, static=(1,))
define_movement("RESIZE_NEAREST_NEIGHBOR", Family.RESIZE, _resize_nearest, attrs=_ALIGNMENT, static=(1,))
