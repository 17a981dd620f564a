"""The logistic function and tanh. Their results have fixed scales."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..fixedpoint import q31
from ..fixedpoint.rounding import narrow, rescale, shift_right_half_away, shift_right_half_up
from ..fixedpoint.scales import divide, double, namespace, quantize_multiplier, single
from ..typing import Array
from .conversion import centred
from .libm import libm
from .signatures import ALL_TYPES, define_for, follows_litert, require_output, unary
from .tables import look_up, tabulate, through_table

PROBABILITY = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (1 / 32768, 0)}
SIGNED_UNIT = {"int8": (1 / 128, 0), "uint8": (1 / 128, 128), "int16": (1 / 32768, 0)}

# The runtimes' table is 65536 / (1 + exp(-i / 24)), rounded, and one more at these places.
_RAISED = (
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39),
    *(40, 41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
)
CURVE = narrow(np.rint(2**16 / (1 + np.exp(-np.arange(256) / 24))) + np.isin(np.arange(256), _RAISED))

LOGISTIC_POWERS, TANH_POWERS = (-12,), (-12, -11)
"""Each int16 function's `exact_powers` for `table_multiplier`."""


def input_radius(integer_bits: int, shift: Array) -> Array:
    """The largest input step that a fixed-point number with `integer_bits` holds after a left `shift`."""
    return ((2**integer_bits - 1) << (31 - integer_bits)) >> namespace(shift).clip(shift, 0, 31)


def _in_fixed_point(function: Callable[[Array], Array], call: Call, x: Array) -> Array:
    """An int8 `function` of a number with four integer bits. It saturates where those do not hold `x`."""
    multiplier, shift = quantize_multiplier(double(call.input.scale) * 2**27)
    radius = input_radius(4, shift)

    def entry(values: Array) -> Array:
        steps = values - call.input.zero_point
        xp = namespace(steps, shift)
        result = function(rescale(steps, multiplier, shift))
        return xp.where(steps <= -radius, -128, xp.where(steps >= radius, 127, result))

    return tabulate(entry, x)


def table_multiplier(scale: Array, exact_powers: tuple[int, ...]) -> tuple[Array, Array]:
    """The 15-bit multiplier and the right shift from int16 steps to units of 1 / (3 * 4096).

    A scale very near two to one of `exact_powers` counts as that power.
    """
    scale, xp = double(scale), namespace(scale)
    for power in exact_powers:
        scale = xp.where((scale > 2 ** (power - 1e-3)) & (scale < 2 ** (power + 1e-3)), 2.0**power, scale)
    doublings = scale * (3 * 4096 * 2.0 ** np.arange(32))
    shift = narrow((doublings[:-1] <= 32767 / 2).sum())
    return narrow(xp.minimum(doublings[shift], 2**31 - 1)), shift


def _along_curve(position: Array, fraction_bits: int, beyond: int) -> Array:
    distance = jnp.abs(position)
    index, fraction = distance >> fraction_bits, distance & ((1 << fraction_bits) - 1)
    starts, slopes = np.append(CURVE[:-1] << fraction_bits, [beyond]), np.append(np.diff(CURVE), [0])
    index = jnp.clip(index, 0, 255)
    return look_up(narrow(starts), index) + fraction * look_up(narrow(slopes), index)


def _position(steps: Array, multiplier: Array | int, shift: Array | int) -> Array:
    return narrow(jnp.clip(shift_right_half_up(steps.astype(np.int64) * multiplier, shift), -(2**30), 2**30))


def logistic_int16(steps: Array, multiplier: Array | int, shift: Array | int) -> Array:
    """The logistic function in Q15, with the numbers of `table_multiplier`."""
    position = _position(steps, multiplier, shift)
    upper = _along_curve(position, 9, 0x7FFF << 10)
    return jnp.where(position >= 0, upper + 2**9, 2**25 - upper + 2**9 - 1) >> 10


def tanh_int16(steps: Array, multiplier: Array | int, shift: Array | int) -> Array:
    """tanh in Q15, as 2 * logistic(2x) - 1, with the numbers of `table_multiplier`."""
    position = _position(steps, multiplier, shift)
    upper = _along_curve(position, 8, 0xFFFF << 8) - 2**23
    return jnp.where(position >= 0, upper + 2**7, 2**7 - 1 - upper) >> 8


def _logistic(call: Call, x: Array) -> Array:
    require_output(call, PROBABILITY)
    if x.dtype == np.int16:
        return logistic_int16(centred(call, x), *table_multiplier(call.input.scale, LOGISTIC_POWERS))
    if follows_litert(call):
        return through_table(lambda v: divide(1.0, single(1 + libm("exp", call, -v))), call, x)
    return _in_fixed_point(lambda v: shift_right_half_away(q31.logistic(v, 4), 23) - 128, call, x)


def _tanh(call: Call, x: Array) -> Array:
    if x.dtype != np.int16 and follows_litert(call):
        return through_table(lambda v: libm("tanh", call, v), call, x)
    if x.dtype == np.int16:
        require_output(call, SIGNED_UNIT)
        return tanh_int16(centred(call, x), *table_multiplier(call.input.scale, TANH_POWERS))
    return _in_fixed_point(lambda v: shift_right_half_away(q31.tanh(v, 4), 24), call, x)


_define = functools.partial(define_for, ALL_TYPES, family=Family.SIGMOID, degree=0)

_define("LOGISTIC", unary(jax.nn.sigmoid), _logistic, PROBABILITY, bounds=(0, 1), gives_probabilities=True)
_define("TANH", unary(jnp.tanh), _tanh, SIGNED_UNIT, bounds=(-1, 1))
