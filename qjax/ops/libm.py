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
import numpy as np
from jax import lax

from ..definition import Call
from ..fixedpoint.scales import Array, double, single


@functools.cache
def _of_this_machine(name: str) -> Callable[[np.ndarray], np.ndarray]:
    function = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)[f"{name}f"]
    function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    return np.errstate(all="ignore")(np.vectorize(function, otypes=[np.float32]))


def libm(name: str, call: Call, x: Array) -> Array:
    """exp, expm1, log, tanh or erfc of float32 values. They and the result are float64 arrays."""
    traced = isinstance(x, jax.Array)
    if call.arithmetic != "litert":
        on_host = np.vectorize(math.erfc) if name == "erfc" else getattr(np, name)
        return single((getattr(lax, name) if traced else on_host)(x))
    if not traced:
        return double(_of_this_machine(name)(x))
    result = jax.ShapeDtypeStruct(x.shape, np.float32)
    return double(
        jax.pure_callback(_of_this_machine(name), result, x.astype(np.float32), vmap_method="expand_dims")
    )
