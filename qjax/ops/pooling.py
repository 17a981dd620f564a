"""Pooling over height and width. Padding takes no part in a maximum, and is not counted in an average."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family, Scale
from ..fixedpoint.rounding import divide_half_away, narrow
from ..typing import Array
from .signatures import ALL_TYPES, define_for
from .windows import Window

POOL_ATTRS = {"window": (2, 2), "stride": (2, 2), "padding": "VALID", "activation": "NONE"}


def _reduce(window: Window, x: Array, start: float, combine: Callable[[Array, Array], Array]) -> Array:
    padding = [(0, 0), *window.padding, (0, 0)]
    size, stride = (1, *window.size, 1), (1, *window.stride, 1)
    return lax.reduce_window(x, x.dtype.type(start), combine, size, stride, padding)


def _counts(window: Window) -> np.ndarray:
    """How many elements of the image each window holds."""
    sides = []
    geometry = zip(window.image, window.size, window.stride, window.output, window.padding, strict=True)
    for image, size, stride, output, (before, _) in geometry:
        starts = np.arange(output) * stride - before
        sides.append(np.minimum(starts + size, image) - np.maximum(starts, 0))
    counts = np.outer(*sides).astype(np.int32)[:, :, None]
    return counts[0, 0] if np.all(counts == counts[0, 0]) else counts


def _sums_and_counts(call: Call, x: Array) -> tuple[Array, np.ndarray]:
    window = Window.of(call, x, call["window"])
    if window.size == window.image and not window.same:
        return x.sum(axis=(1, 2), keepdims=True, dtype=x.dtype), _counts(window)
    return _reduce(window, x, 0, lax.add), _counts(window)


def _max_pool(call: Call, x: Array) -> Array:
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min
    return _reduce(Window.of(call, x, call["window"]), jnp.asarray(x), lowest, lax.max)


def _average_real(call: Call, x: Array) -> Array:
    sums, counts = _sums_and_counts(call, x)
    return sums / counts.astype(x.dtype)


def _average_integer(call: Call, x: Array) -> Array:
    return divide_half_away(*_sums_and_counts(call, narrow(x)))


def _l2_pool(call: Call, x: Array) -> Array:
    return jnp.sqrt(_average_real(call, jnp.square(x)))


_define = functools.partial(define_for, family=Family.POOL, attrs=POOL_ATTRS)

_define("float32", "L2_POOL_2D", _l2_pool)
_define(ALL_TYPES, "MAX_POOL_2D", _max_pool, scale=Scale.SAME, homogeneous=True)
_define(ALL_TYPES, "AVERAGE_POOL_2D", _average_real, _average_integer, Scale.SAME, homogeneous=True)
