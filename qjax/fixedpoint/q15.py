"""The logistic function and tanh on 16-bit fixed-point numbers, as tables with the bits of LiteRT's LSTM.

The steps are those of `q31`, at half the width. A value with `n` integer bits stands for
`raw / 2**(15 - n)`. Entry `i` of a table is the result, in Q15, for the raw value `i - 2**15`.
"""

import functools
import math

import numpy as np

from ..typing import Array
from .rounding import shift_right_half_away

ONE = 2**15 - 1
_EVERY_VALUE = np.arange(-(2**15), 2**15, dtype=np.int32)


def _raw(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (15 - integer_bits))


def _multiply(a: Array | int, b: Array) -> np.ndarray:
    return (np.multiply(a, b) + 2**14) >> 15


def _saturated(x: np.ndarray) -> np.ndarray:
    return np.clip(x, -(2**15), ONE)


def _exp_of_negative(x: np.ndarray, integer_bits: int) -> np.ndarray:
    fraction_bits = 15 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    last = (x & (quarter - 1)) - quarter
    near = (last << integer_bits) + _raw(1 / 8)
    square = _multiply(near, near)
    higher = _multiply(
        _raw(1 / 3), shift_right_half_away(_multiply(square, square), 2) + _multiply(square, near)
    )
    centre = _raw(math.exp(-1 / 8))
    result = _saturated(centre + _multiply(centre, near + shift_right_half_away(higher + square, 1)))
    for power in range(-2, min(integer_bits, 5)):
        present = ((last - x) >> (fraction_bits + power)) & 1
        result = np.where(present, _multiply(_raw(math.exp(-(2.0**power))), result), result)
    return np.where(x == 0, ONE, np.where(x < _raw(-32, integer_bits), 0, result))


def _two_over_one_plus(x: np.ndarray) -> np.ndarray:
    half_denominator = (x + 2**15) >> 1
    estimate = _raw(48 / 17, 2) + _multiply(_raw(-32 / 17, 2), half_denominator)
    for _ in range(3):
        error = _raw(1, 2) - _multiply(half_denominator, estimate)
        estimate = estimate + _saturated(_multiply(estimate, error) << 2)
    return estimate


@functools.cache
def logistic_table() -> np.ndarray:
    """For inputs with three integer bits."""
    upper = _saturated(_two_over_one_plus(_exp_of_negative(-np.abs(_EVERY_VALUE), 3)) << 1)
    return np.select([_EVERY_VALUE > 0, _EVERY_VALUE < 0], [upper, ONE - upper], _raw(1 / 2)).astype(np.int16)


@functools.cache
def tanh_table(integer_bits: int) -> np.ndarray:
    # Read with one more integer bit, the same raw value is 2x.
    ratio = _two_over_one_plus(_exp_of_negative(-np.abs(_EVERY_VALUE), integer_bits + 1))
    return (np.sign(_EVERY_VALUE) * _saturated((ratio - _raw(1, 2)) << 2)).astype(np.int16)
