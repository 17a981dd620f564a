"""Operators that change a shape and no value."""

import math

import numpy as np

from ..definition import Call, Scale
from ..errors import QjaxError
from ..fixedpoint.scales import Array
from .registry import define


def _reshape(call: Call, x: Array, shape: np.ndarray | None = None) -> Array:
    # Like TFLM, trust the shape that the graph states for the result.
    wanted = call.output.shape
    if wanted is None:
        wanted = tuple(int(size) for size in (call["new_shape"] if shape is None else shape))
    known = math.prod(size for size in wanted if size != -1)
    fits = x.size == known if -1 not in wanted else wanted.count(-1) == 1 and known and x.size % known == 0
    if not fits or min(wanted, default=0) < -1:
        raise QjaxError(f"an array of shape {x.shape} cannot take the shape {wanted}")
    return x.reshape(wanted)


define("RESHAPE", _reshape, scale=Scale.SAME, attrs={"new_shape": None}, static=(1,))
