"""Clamps and sigmoids."""

import jax
import jax.numpy as jnp

from ..definition import Call, Scale
from ..fixedpoint import q31
from ..fixedpoint.rounding import rescale, shift_right_half_away
from ..fixedpoint.scales import Array, divide, double, namespace, quantize_multiplier, single
from .conversion import centred
from .registry import define
from .tables import tabulate

PROBABILITY = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (1 / 32768, 0)}


def _relu(call: Call, x: Array) -> Array:
    multiplier, shift = quantize_multiplier(single(divide(call.input.scale, call.output.scale)))
    return jnp.maximum(rescale(centred(call, x), multiplier, shift), 0) + call.output.zero_point


def _relu6(call: Call, x: Array) -> Array:
    return jnp.clip(x, call.input.zero_point, call.input.quantize(6.0))


def input_radius(integer_bits: int, shift: Array) -> Array:
    """The largest input step that a fixed-point number with `integer_bits` holds after a left `shift`."""
    return ((2**integer_bits - 1) << (31 - integer_bits)) >> namespace(shift).clip(shift, 0, 31)


def _logistic(call: Call, x: Array) -> Array:
    multiplier, shift = quantize_multiplier(double(call.input.scale) * 2**27)
    radius = input_radius(4, shift)

    def entry(values: Array) -> Array:
        steps = values - call.input.zero_point
        xp = namespace(steps, shift)
        result = shift_right_half_away(q31.logistic(rescale(steps, multiplier, shift), 4), 23)
        return xp.where(steps <= -radius, 0, xp.where(steps >= radius, 255, result)) - 128

    return tabulate(entry, x)


define("RELU", lambda call, x: jax.nn.relu(x), _relu)
define("RELU6", lambda call, x: jax.nn.relu6(x), _relu6, Scale.SAME)
define("LOGISTIC", lambda call, x: jax.nn.sigmoid(x), _logistic, PROBABILITY)
