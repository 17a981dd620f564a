"""Functions of one integer, computed once for each value and looked up."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ..fixedpoint.rounding import narrow
from ..fixedpoint.scales import Array, fence


def look_up(table: Array, index: Array) -> Array:
    # The fence keeps XLA from computing the entry again for every element.
    return jnp.asarray(fence(table)).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def tabulate(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)` for an 8-bit `x`. The function gets every value of the type, as a NumPy int32 array."""
    lowest = int(np.iinfo(x.dtype).min)
    return look_up(function(np.arange(lowest, lowest + 256, dtype=np.int32)), narrow(x) - lowest)
