"""The float32 functions of the C library, which the runtimes fill their tables with.

No two C libraries agree on their last bit. qjax's own arithmetic rounds them correctly, which is the same on
every machine; with `arithmetic="litert"` it calls this machine's, as LiteRT does.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call
from ..fixedpoint.scales import double, single
from ..typing import Array


@functools.cache
def _of_this_machine(name: str) -> Callable[[Array], np.ndarray]:
    function = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)[f"{name}f"]
    function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    return np.errstate(all="ignore")(np.vectorize(function, otypes=[np.float32]))


def _erfc(x: Array) -> Array:
    """In float64. JAX 0.12 builds `lax.erfc` only while lowering, when 64-bit types are off, and gets it wrong.

    This is the midpoint rule on erfc's integral over exp(-t**2) / (t**2 + x**2), plus the share of its pole.
    """
    step = 0.5
    squares = ((np.arange(14) + 0.5) * step) ** 2
    size = jnp.minimum(jnp.abs(x), 20)
    integral = step * (np.exp(-squares) / (squares + size[..., None] ** 2)).sum(axis=-1)
    pole = jnp.where(size < np.pi / step, 2 / (1 + jnp.exp(2 * np.pi / step * size)), 0)
    tail = 2 / np.pi * size * jnp.exp(-(size**2)) * integral + pole
    return jnp.where(x < 0, 2 - tail, tail)


def libm(name: str, call: Call, x: Array) -> Array:
    """exp, expm1, log, tanh or erfc of float32 values. They and the result are float64 arrays."""
    traced = isinstance(x, jax.Array)
    if call.arithmetic != "litert":
        if name == "erfc":
            return single(_erfc(x) if traced else np.vectorize(math.erfc)(x))
        return single(getattr(lax if traced else np, name)(x))
    if not traced:
        return double(_of_this_machine(name)(x))
    result = jax.ShapeDtypeStruct(x.shape, np.float32)
    function = _of_this_machine(name)
    return double(jax.pure_callback(function, result, x.astype(np.float32), vmap_method="expand_dims"))
