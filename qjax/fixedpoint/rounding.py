"""Integer products and shifts, each named for its rounding. They take NumPy or JAX arrays."""

import numpy as np
from jax.typing import ArrayLike

from ..typing import Array
from .scales import namespace

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def wide(x: ArrayLike) -> Array:
    """`x` as int64."""
    return namespace(x).asarray(x).astype(np.int64)


def narrow(x: ArrayLike) -> Array:
    """The low 32 bits of `x`, as int32."""
    return namespace(x).asarray(x).astype(np.int32)


def doubling_high_multiply(a: Array | int, b: Array | int) -> Array:
    """`a * b / 2**31` with ties going up. One of the two must be above -2**31."""
    return narrow((wide(a) * wide(b) + 2**30) >> 31)


def shift_right_half_up(x: Array, shift: Array | int) -> Array:
    """`x / 2**shift` with ties going up, as int64."""
    shift = wide(shift)
    return (wide(x) + ((1 << shift) >> 1)) >> shift


def shift_right_half_away(x: Array, shift: Array | int) -> Array:
    """int32 `x / 2**shift` with ties going away from zero, for shifts of 0 to 31."""
    x, shift = narrow(x), narrow(shift)
    mask = narrow((1 << wide(shift)) - 1)
    return (x >> shift) + narrow((x & mask) > (mask >> 1) - (x >> 31))


def saturating_shift_left(x: Array, shift: Array | int) -> Array:
    """`x * 2**shift`, clamped to int32."""
    shifted = wide(x) << wide(shift)
    return narrow(namespace(shifted).clip(shifted, INT32_MIN, INT32_MAX))


def divide_half_away(x: Array, count: Array) -> Array:
    """`x / count` for a positive count, with ties going away from zero."""
    xp = namespace(x, count)
    return xp.sign(x) * ((xp.abs(x) + count // 2) // count)


def rescale(x: Array, multiplier: Array, shift: Array) -> Array:
    """int32 `x * multiplier * 2**(shift - 31)`, rounded twice: the rescaling of TFLM, TOSA and Ethos-U."""
    xp = namespace(shift)
    x = narrow(x)
    if xp is not np or np.any(shift > 0):
        x = x << narrow(xp.maximum(shift, 0))
    return shift_right_half_away(doubling_high_multiply(x, multiplier), xp.maximum(-shift, 0))


def short_multiplier(multiplier: Array) -> Array:
    """A Q31 multiplier in Q15, as int64."""
    return namespace(multiplier).minimum(shift_right_half_up(multiplier, 16), 2**15 - 1)


def rescale_wide(x: Array, multiplier: Array, shift: Array) -> Array:
    """The rescaling of a 48-bit accumulator: the multiplier is cut to 16 bits, and rounding is done once."""
    return narrow(shift_right_half_up(wide(x) * short_multiplier(multiplier), 15 - shift))


def leading_zeros(x: Array) -> Array:
    """The count of zero bits above the highest one of a 32-bit word."""
    xp = namespace(x)
    x = xp.asarray(x).astype(np.uint32)
    for shift in (1, 2, 4, 8, 16):
        x = x | (x >> shift)
    return 32 - narrow(xp.bitwise_count(x))
