"""From float scales to integer multipliers, with the precision and order of the reference kernels.

Each function takes NumPy values (a frozen graph: the work is done once, on the host) or JAX values
(training: scales change with every step), and gives the same bits for both. JAX values need 64-bit
types, which are on inside the lowering of every qjax primitive.
"""

from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ..typing import Array

T = TypeVar("T", bound=Array)


def namespace(*values: object) -> ModuleType:
    """`jax.numpy` if any value is a JAX array, else `numpy`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def fence(x: T) -> T:
    """`x`, hidden from XLA's algebra: nothing is folded or reassociated across it."""
    return lax.optimization_barrier(x) if isinstance(x, jax.Array) else x


def double(x: ArrayLike) -> Array:
    """`x` as float64."""
    return namespace(x).asarray(x, np.float64)


def single(x: ArrayLike) -> Array:
    """`x` rounded to float32, and kept as float64.

    One float64 operation on float32 values, rounded like this, is the IEEE float32 operation. XLA's
    own float32 may be fused with its neighbours or, for division on a GPU, approximate.
    """
    return double(fence(namespace(x).asarray(x, np.float32)))


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """The float64 quotient, never turned into a product with `1 / y`."""
    xp = namespace(x, y)
    dividend, divisor = xp.broadcast_arrays(double(x), double(y))
    return dividend / fence(divisor)


def round_half_away(x: Array) -> Array:
    """C's `round`, still as a float."""
    xp = namespace(x)
    whole = xp.trunc(x)
    return whole + xp.trunc(2 * (x - whole))


def quantize_real(x: ArrayLike, scale: Array, zero_point: Array, low: int, high: int) -> Array:
    """`round(x / scale) + zero_point` with a float32 quotient, clamped to `low..high`, as int32."""
    xp = namespace(x, scale, zero_point)
    # The float64 quotient is so close that even a product with 1 / scale rounds to the same float32.
    with np.errstate(over="ignore"):
        steps = xp.clip(single(double(x) / double(scale)), -(2.0**40), 2.0**40)
    return xp.clip(round_half_away(steps) + double(zero_point), low, high).astype(np.int32)


def quantize_multiplier(real: Array | float) -> tuple[Array, Array]:
    """The Q31 `multiplier` and the `shift` for which `real` is `multiplier * 2**(shift - 31)`.

    Both are int32. A factor below 2**-32 becomes zero.
    """
    xp = namespace(real)
    bits = xp.abs(double(real)).view(np.int64)
    significand = (bits & (2**52 - 1)) + 2**52
    multiplier = (significand + 2**21) >> 22
    carry = multiplier >> 31
    multiplier, shift = multiplier >> carry, (bits >> 52) - 1022 + carry
    multiplier = xp.where(real < 0, -multiplier, multiplier)
    vanishes = shift < -31
    return xp.where(vanishes, 0, multiplier).astype(np.int32), xp.where(vanishes, 0, shift).astype(np.int32)


def multiplier_of_product(a: ArrayLike, b: ArrayLike, divisor: ArrayLike) -> tuple[Array, Array]:
    """The multiplier and shift of `a * b / divisor`. The runtimes combine scales in float64."""
    return quantize_multiplier(divide(double(a) * double(b), divisor))
