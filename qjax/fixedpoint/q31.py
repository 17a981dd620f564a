"""Transcendental functions on 32-bit fixed-point numbers, with the bits that the reference kernels give.

A value with `n` integer bits stands for `raw / 2**(31 - n)`. Results have none, so 1 is 2**31 - 1.
"""

import math
from collections.abc import Callable

import numpy as np
from jax import lax

from ..typing import Array
from .rounding import INT32_MAX, leading_zeros, narrow, saturating_shift_left, shift_right_half_away, wide
from .rounding import doubling_high_multiply as multiply
from .scales import fence, namespace


def _raw(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


def _iterate(step: Callable[[Array], Array], x: Array, count: int) -> Array:
    # Unrolled, XLA would fuse the steps and copy each one into all of its uses.
    if namespace(x) is not np:
        return lax.fori_loop(0, count, lambda _, value: step(value), x)
    for _ in range(count):
        x = step(x)
    return x


def _exp_of_last_quarter(x: Array) -> Array:
    """exp on [-1/4, 0), from four Taylor terms around -1/8."""
    x = x + _raw(1 / 8)
    square = multiply(x, x)
    cube, fourth = multiply(square, x), multiply(square, square)
    higher = multiply(shift_right_half_away(fourth, 2) + cube, _raw(1 / 3))
    centre = _raw(math.exp(-1 / 8))
    return centre + multiply(centre, x + shift_right_half_away(higher + square, 1))


def exp_of_negative(x: Array, integer_bits: int) -> Array:
    """exp(x) for x <= 0: a polynomial for the last quarter, and one factor for each higher bit."""
    xp = namespace(x)
    fraction_bits = 31 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    last = (x & (quarter - 1)) - quarter
    result = _exp_of_last_quarter(saturating_shift_left(last, integer_bits))
    rest = last - x
    for power in range(-2, min(integer_bits, 5)):
        present = (rest >> (fraction_bits + power)) & 1
        result = xp.where(present == 1, multiply(result, _raw(math.exp(-(2.0**power)))), result)
    if integer_bits > 5:
        result = xp.where(x < _raw(-32, integer_bits), 0, result)
    return narrow(xp.where(x == 0, INT32_MAX, result))


def two_over_one_plus(x: Array) -> Array:
    """2 / (1 + x) for x in [0, 1], with two integer bits, by three Newton steps."""
    half_denominator = narrow((wide(x) + 2**31) >> 1)
    estimate = _raw(48 / 17, 2) + multiply(half_denominator, _raw(-32 / 17, 2))
    for _ in range(3):
        error = _raw(1, 2) - multiply(half_denominator, estimate)
        estimate = estimate + saturating_shift_left(multiply(estimate, error), 2)
    return estimate


def one_over_one_plus(x: Array) -> Array:
    """1 / (1 + x) for x in [0, 1]."""
    return saturating_shift_left(two_over_one_plus(x), 1)


def reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """`(fraction, shift)` for which 1 / x is `fraction / 2**shift`."""
    headroom = leading_zeros(x)
    return one_over_one_plus(narrow((wide(x) << wide(headroom)) - 2**31)), integer_bits - headroom


def logistic(x: Array, integer_bits: int) -> Array:
    """1 / (1 + exp(-x))."""
    xp = namespace(x)
    upper = one_over_one_plus(exp_of_negative(-xp.abs(x), integer_bits))
    return narrow(xp.where(x == 0, _raw(1 / 2), xp.where(x > 0, upper, INT32_MAX - upper)))


def tanh(x: Array, integer_bits: int) -> Array:
    """tanh(x), as 2 / (1 + exp(-2 |x|)) - 1 with the sign of x."""
    xp = namespace(x)
    doubled = two_over_one_plus(exp_of_negative(-xp.abs(x), integer_bits + 1))
    return xp.sign(x) * saturating_shift_left(doubled - _raw(1, 2), 2)


def inverse_sqrt(x: Array) -> tuple[Array, Array]:
    """The multiplier and shift that stand for 1 / sqrt(x), for a whole x. Below 2 it counts as 1."""
    xp = namespace(x)
    pairs = (leading_zeros(xp.maximum(x, 1)) - 1) // 2 - 1
    normalised = (x >> 2 * xp.maximum(-pairs, 0)) << 2 * xp.maximum(pairs, 0)
    half = shift_right_half_away(normalised >> 1, 1)

    def newton_step(estimate: Array) -> Array:
        cube = saturating_shift_left(multiply(multiply(estimate, estimate), estimate), 6)
        return saturating_shift_left(multiply(_raw(1.5, 3), estimate) - multiply(half, cube), 3)

    estimate = _iterate(newton_step, xp.full_like(half, _raw(1, 3)), 5)
    shift = pairs - 11
    multiplier = multiply(estimate, _raw(math.sqrt(1 / 2))) << xp.maximum(shift, 0)
    return narrow(xp.where(x <= 1, INT32_MAX, multiplier)), narrow(xp.where(x <= 1, 0, xp.minimum(shift, 0)))


def log_of_at_least_one(x: Array, integer_bits: int, result_bits: int) -> Array:
    """log(x) with `result_bits` integer bits: half powers of two, and a rational function for the rest."""
    xp = namespace(x)
    bits, root_half, fourth_root = result_bits + 1, _raw(math.sqrt(1 / 2)), 2**0.25
    headroom, lower_headroom = leading_zeros(x) - 1, leading_zeros(multiply(x, root_half)) - 1
    rest = xp.minimum(
        saturating_shift_left(multiply(x << headroom, root_half), 1), saturating_shift_left(x, lower_headroom)
    )
    quarters = xp.maximum(4 * (integer_bits - headroom) - 3, 4 * (integer_bits - lower_headroom) - 1)
    rest, centre = fence(rest), _raw(1 / fourth_root)
    mean, offset = narrow((wide(rest) + centre + 1) >> 1), 2 * (rest - centre)
    square = multiply(offset, offset)
    numerator = multiply(offset, rest) + multiply(multiply(offset, square), _raw(11 / 240 * fourth_root))
    factor = _raw(2 / fourth_root - fourth_root) + offset + multiply(_raw(fourth_root / 20), square)
    inverse = one_over_one_plus(fence(multiply(mean, factor) + multiply(_raw(fourth_root / 4), offset)))
    whole = multiply(quarters * _raw(1 / 4, bits), _raw(math.log(2)))
    return saturating_shift_left(whole + multiply(shift_right_half_away(numerator, bits), inverse), 1)
