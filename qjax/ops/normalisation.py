"""Softmax, its logarithm and L2 normalisation, all over the last axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..fixedpoint import q31
from ..fixedpoint.rounding import (
    INT32_MAX,
    INT32_MIN,
    doubling_high_multiply,
    leading_zeros,
    narrow,
    rescale,
    shift_right_half_away,
    shift_right_half_up,
    wide,
)
from ..fixedpoint.scales import divide, double, fence, namespace, quantize_multiplier, single
from ..typing import Array
from .conversion import centred
from .sigmoids import PROBABILITY, SIGNED_UNIT, input_radius
from .signatures import define_for, require_output, unary
from .tables import interpolate, look_up, segment_ends

DIFFERENCE_BITS, SUM_BITS = 5, 12
"""Integer bits of the distance from the row's maximum, and of the sum of its exponentials."""

LOG_PROBABILITY = {"int8": (1 / 16, 127), "uint8": (1 / 16, 255)}
UNIT_BYTES = {name: SIGNED_UNIT[name] for name in ("int8", "uint8")}


def _beta(call: Call) -> float:
    return float(np.float32(call.attrs.get("beta", 1.0)))


def _distance_multiplier(call: Call) -> tuple[Array, Array]:
    factor = double(call.input.scale) * _beta(call) * 2 ** (31 - DIFFERENCE_BITS)
    return quantize_multiplier(namespace(factor).minimum(factor, INT32_MAX))


def exponentials(call: Call) -> Array:
    """exp(-beta * scale * d) in Q31, for each distance d from 0 to 255."""
    multiplier, shift = _distance_multiplier(call)
    distance = np.arange(256, dtype=np.int32)
    values = q31.exp_of_negative(rescale(-distance, multiplier, shift), DIFFERENCE_BITS)
    return namespace(shift).where(distance <= input_radius(DIFFERENCE_BITS, shift), values, 0)


def _distances(x: Array) -> Array:
    x = narrow(jnp.asarray(x))
    return x.max(axis=-1, keepdims=True) - x


def _total(powers: Array) -> Array:
    return shift_right_half_away(powers, SUM_BITS).sum(axis=-1, keepdims=True, dtype=np.int32)


def _softmax_of_bytes(call: Call, x: Array) -> Array:
    powers = look_up(exponentials(call), _distances(x))
    fraction, shift = map(fence, q31.reciprocal(_total(powers), SUM_BITS))
    shift = shift + 31 - 8 * call.output.dtype.itemsize
    shares = shift_right_half_up(doubling_high_multiply(fraction, powers), shift)
    return narrow(shares) + jnp.int32(call.output.limits[0])


@functools.cache
def int16_softmax_tables(arithmetic: str) -> tuple[Array, Array]:
    """exp on [-10, 0] and 1 / (1 + x) on [0, 1]. TFLM fills them in float32, and LiteRT in float64."""
    rounded = double if arithmetic == "litert" else single
    unit = (rounded(2 / 65535), 0)
    return (
        segment_ends(np.exp, (rounded(10 / 65535), 32767), unit, rounded),
        segment_ends(lambda v: 1 / rounded(1 + v), (rounded(1 / 65535), -32768), unit, rounded),
    )


def int16_softmax_multiplier(call: Call) -> tuple[Array, Array]:
    """The multiplier and shift from steps of the input to those of the table of exp."""
    return quantize_multiplier(divide(double(call.input.scale) * _beta(call), 10 / 65535))


def _softmax_of_int16(call: Call, x: Array) -> Array:
    exp_table, inverse_table = int16_softmax_tables(call.arithmetic)
    to_table = int16_softmax_multiplier(call)
    powers = fence(
        interpolate(exp_table, jnp.clip(rescale(-_distances(x), *to_table) + 32767, -32768, 32767))
    )
    total = powers.sum(axis=-1, keepdims=True, dtype=np.int32)
    headroom = wide(leading_zeros(total))
    normalised = shift_right_half_up(wide(total) << (headroom - 1), 14)
    inverse = fence(interpolate(inverse_table, jnp.clip(normalised - 3 * 2**15, -32768, 32767)))
    return narrow(shift_right_half_up(powers * inverse, 31 - headroom))


def _softmax_real(call: Call, x: Array) -> Array:
    # A row that a mask has made all -inf is uniform, as it is in integers, and not NaN.
    return jax.nn.softmax(jnp.maximum(x * _beta(call), jnp.finfo(x.dtype).min))


def _softmax(call: Call, x: Array) -> Array:
    if x.dtype == np.int16:
        require_output(call, PROBABILITY)
        return _softmax_of_int16(call, x)
    if x.dtype == np.int8:
        require_output(call, {**PROBABILITY, "int16": (1 / 65536, -32768)})
    return _softmax_of_bytes(call, x)


def _log_softmax(call: Call, x: Array) -> Array:
    require_output(call, LOG_PROBABILITY)
    multiplier, shift = _distance_multiplier(call)
    distance = _distances(x)
    total = _total(look_up(exponentials(call), distance))
    log_total = fence(q31.log_of_at_least_one(total, SUM_BITS, DIFFERENCE_BITS))
    # Beyond this distance the difference below would not fit its fixed-point type.
    to_steps = quantize_multiplier(divide(double(1 << wide(31 - shift)), double(multiplier)))
    farthest = jnp.minimum(
        input_radius(DIFFERENCE_BITS, shift) + 1, -rescale(log_total + INT32_MIN, *to_steps)
    )
    steps = shift_right_half_away(rescale(-distance, multiplier, shift) - log_total, 31 - DIFFERENCE_BITS - 4)
    lowest, highest = call.output.limits
    return jnp.where(distance < farthest, steps + highest, lowest)


def _l2_normalise_real(call: Call, x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), 1e-12))


def _l2_normalise(call: Call, x: Array) -> Array:
    steps = centred(call, jnp.asarray(x))
    squares = jnp.square(steps).sum(axis=-1, keepdims=True, dtype=np.int32)
    multiplier, shift = map(fence, q31.inverse_sqrt(squares))
    if x.dtype == np.uint8:
        return rescale(steps << 7, multiplier, shift) + 128
    return rescale(steps, multiplier, shift + 7)


_define = functools.partial(define_for, family=Family.NORMALIZATION)

_define(
    "int8 uint8 int16 int8>int16 uint8>int16 float32",
    "SOFTMAX",
    _softmax_real,
    _softmax,
    PROBABILITY,
    {"beta": 1.0},
    may_widen=True,
    gives_probabilities=True,
)
_define("int8 uint8 float32", "LOG_SOFTMAX", unary(jax.nn.log_softmax), _log_softmax, LOG_PROBABILITY)
_define("int8 uint8 float32", "L2_NORMALIZATION", _l2_normalise_real, _l2_normalise, UNIT_BYTES)
