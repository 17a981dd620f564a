"""Softmax over the last axis."""

import jax
import jax.numpy as jnp
import numpy as np

from ..definition import Call
from ..fixedpoint import q31
from ..fixedpoint.rounding import (
    INT32_MAX,
    doubling_high_multiply,
    narrow,
    rescale,
    shift_right_half_away,
    shift_right_half_up,
)
from ..fixedpoint.scales import Array, double, namespace, quantize_multiplier
from .activations import PROBABILITY, input_radius
from .registry import define
from .tables import look_up

DIFFERENCE_BITS, SUM_BITS = 5, 12
"""Integer bits of the distance from the row's maximum, and of the sum of its exponentials."""


def exponentials(call: Call) -> Array:
    """exp(-beta * scale * d) in Q31, for each distance d from 0 to 255."""
    xp = namespace(call.input.scale)
    factor = double(call.input.scale) * float(np.float32(call["beta"])) * 2 ** (31 - DIFFERENCE_BITS)
    multiplier, shift = quantize_multiplier(xp.minimum(factor, INT32_MAX))
    distance = np.arange(256, dtype=np.int32)
    values = q31.exp_of_negative(rescale(-distance, multiplier, shift), DIFFERENCE_BITS)
    return xp.where(distance <= input_radius(DIFFERENCE_BITS, shift), values, 0)


def _softmax(call: Call, x: Array) -> Array:
    x = narrow(x)
    powers = look_up(exponentials(call), x.max(axis=-1, keepdims=True) - x)
    total = narrow(shift_right_half_away(powers, SUM_BITS).sum(axis=-1, keepdims=True))
    fraction, shift = q31.reciprocal(total, SUM_BITS)
    shift = shift + 31 - 8 * call.output.dtype.itemsize
    shares = shift_right_half_up(doubling_high_multiply(fraction, powers), shift)
    return narrow(shares) + jnp.int32(call.output.limits[0])


define("SOFTMAX", lambda call, x: jax.nn.softmax(x * call["beta"]), _softmax, PROBABILITY, {"beta": 1.0})
