"""The roundings of floating point, from integers: LiteRT has kernels that compute in floats."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..typing import Array
from .rounding import narrow, shift_right_half_up, wide
from .scales import double, namespace


def to_24_bits(x: Array) -> Array:
    """int64 `x` rounded as float32 would hold it, with ties going to even."""
    dropped = jnp.maximum(40 - lax.clz(jnp.abs(x)), 0)
    nudge = ((1 << dropped) - 1 + ((x >> dropped) & 1)) >> 1
    return jnp.where(dropped > 0, (x + nudge) >> dropped << dropped, x)


def rescale_as_float64(x: Array, factor: Array) -> Array:
    """C's `round(x * factor)` for a float64 factor and an `x` of up to 48 bits. It saturates at 2**30."""
    xp, limb = namespace(factor), 2**24 - 1
    bits = double(factor).view(np.int64)
    significand, shift = (bits & (2**52 - 1)) + 2**52, 1075 - 48 - (bits >> 52)
    size = jnp.minimum(jnp.abs(wide(x)), xp.where(shift < 1, 2**26, 2**48 - 1)) << xp.clip(1 - shift, 0, 21)

    # The product is `high * 2**48 + rest`.
    low = (size & limb) * (significand & limb)
    middle = (size >> 24) * (significand & limb) + (size & limb) * (significand >> 24) + (low >> 24)
    high = (size >> 24) * (significand >> 24) + (middle >> 24)
    rest = (middle & limb) << 24 | (low & limb)
    # Rounding it to 53 bits can carry it up to a tie.
    half_last_bit = (1 << (64 - lax.clz(high))) >> 6
    rounded = shift_right_half_up(high + ((rest + half_last_bit) >> 48), xp.clip(shift, 1, 62))
    return narrow(jnp.sign(x) * jnp.minimum(rounded, 2**30))
