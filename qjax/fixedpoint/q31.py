"""Transcendental functions on 32-bit fixed-point numbers, with the bits that the reference kernels give.

A value with `n` integer bits stands for `raw / 2**(31 - n)`. Results have none, so 1 is 2**31 - 1.
"""

import math

from .rounding import (
    INT32_MAX,
    leading_zeros,
    narrow,
    saturating_shift_left,
    shift_right_half_away,
    wide,
)
from .rounding import doubling_high_multiply as multiply
from .scales import Array, namespace


def _raw(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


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
