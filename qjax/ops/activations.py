"""Activations that are made of straight lines, and hard swish."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family, Scale
from ..fixedpoint.rounding import (
    narrow,
    rescale,
    shift_right_half_away,
    shift_right_half_up,
    short_multiplier,
    wide,
)
from ..fixedpoint.scales import divide, double, namespace, quantize_multiplier
from ..typing import Array
from .binary import define_binary, product_multiplier
from .conversion import centred, requantized
from .signatures import ALL_TYPES, define_for, follows_litert, unary
from .tables import tabulate


def _relu(call: Call, x: Array) -> Array:
    return jnp.maximum(requantized(call, centred(call, x)), 0) + call.output.zero_point


def _clamp_real(low: float, high: float, call: Call, x: Array) -> Array:
    # Unlike `clip`, this passes no gradient at either bound, where all clamped values lie.
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _clamp(low: float, high: float, call: Call, x: Array) -> Array:
    out, steps = call.output, requantized(call, centred(call, x))
    return jnp.clip(steps + out.zero_point, out.quantize(low), out.quantize(high))


def _relu6(call: Call, x: Array) -> Array:
    if follows_litert(call):
        return _clamp(0.0, 6.0, call, x)
    return jnp.clip(x, call.input.zero_point, call.input.quantize(6.0))


def _leaky_relu(call: Call, x: Array) -> Array:
    alpha = float(np.float32(call["alpha"]))
    slope = divide(double(call.input.scale) * abs(alpha), call.output.scale)
    steps = centred(call, x)
    below = rescale(steps, *quantize_multiplier(slope))
    below = -below if alpha < 0 else below
    return jnp.where(steps >= 0, requantized(call, steps), below) + call.output.zero_point


def _prelu_real(call: Call, x: Array, alpha: Array) -> Array:
    return jnp.where(x >= 0, x, x * alpha)


def _prelu(call: Call, x: Array, alpha: Array) -> Array:
    steps = centred(call, x)
    below = rescale(steps * centred(call, alpha, 1), *product_multiplier(call))
    return jnp.where(steps >= 0, requantized(call, steps), below) + call.output.zero_point


def _in_q15(real: Array) -> tuple[Array, Array]:
    multiplier, shift = quantize_multiplier(real)
    return short_multiplier(multiplier), wide(shift)


def _hard_swish(call: Call, x: Array) -> Array:
    """x times a gate that rises from 0 at -3 to 1 at 3, all in 16-bit fixed point."""
    fine_scale = double(call.input.scale) / 128
    to_output, output_shift = _in_q15(divide(fine_scale, call.output.scale))
    to_gate, gate_shift = _in_q15(divide(fine_scale, 3 / 2**15))
    xp = namespace(to_output, call.input.zero_point)

    def shifted_left(value: Array, shift: Array) -> Array:
        return xp.clip(value << xp.clip(shift, 0, 31), -(2**15), 2**15 - 1)

    def shifted_right(value: Array, shift: Array) -> Array:
        return wide(shift_right_half_away(value, xp.maximum(shift, 0)))

    def entry(values: Array) -> Array:
        fine = wide(values - call.input.zero_point) * 128
        gate = shift_right_half_up(shifted_left(fine, gate_shift - 1) * to_gate, 15)
        gate = shifted_right(shifted_left(gate, xp.minimum(gate_shift, 1)), -gate_shift)
        product = ((gate + 2**15) >> 1) * shift_right_half_up(fine * to_output, 15)
        truncated = xp.sign(product) * (xp.abs(product) >> 15)
        result = shifted_right(shifted_left(truncated, output_shift), -output_shift)
        return narrow(result) + call.output.zero_point

    return tabulate(entry, x)


_define_clamp = functools.partial(define_for, ALL_TYPES, family=Family.CLAMP)

_define_clamp("RELU", unary(jax.nn.relu), _relu, bounds=(0, np.inf), homogeneous=True, max_gain=127)
_define_clamp("RELU6", functools.partial(_clamp_real, 0.0, 6.0), _relu6, Scale.SAME, bounds=(0, 6))
for _name, _low in (("RELU_N1_TO_1", -1.0), ("RELU_0_TO_1", 0.0)):
    _real, _integer = functools.partial(_clamp_real, _low, 1.0), functools.partial(_clamp, _low, 1.0)
    _define_clamp(_name, _real, _integer, Scale.SAME, bounds=(_low, 1))
define_for(
    ALL_TYPES,
    "LEAKY_RELU",
    lambda call, x: jax.nn.leaky_relu(x, float(call["alpha"])),
    _leaky_relu,
    attrs={"alpha": 0.0},
    homogeneous=True,
    max_gain=127,
)
define_binary(
    "int8 uint8 int16,int8>int16 float32", "PRELU", _prelu_real, _prelu, parameters=(1,), max_gain=127
)
define_for("int8 uint8 float32", "HARD_SWISH", unary(jax.nn.hard_swish), _hard_swish, max_gain=64)
