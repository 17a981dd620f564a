"""What NumPy and `jax.numpy` spell differently, for code that must give the same bits on both.

Training prepares its weights in JAX. `freeze` runs that code on NumPy arrays, and so compiles nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..fixedpoint.scales import namespace
from ..typing import Array
from .reproducible import reproducible

Carry = TypeVar("Carry")


def in_float64(
    function: Callable[..., Sequence[Array]],
    *arguments: object,
    surrogate: Callable[..., Sequence[Array]] | None = None,
) -> list[Array]:
    """`reproducible` for pytrees of floats: float32 results, computed in float64.

    The gradient is that of `surrogate`, if there is one. Without a JAX array among the arguments, NumPy
    does the work.
    """
    leaves, structure = jax.tree.flatten(arguments)
    exact = _OfLeaves(function, structure)
    if namespace(*leaves) is np:
        with np.errstate(all="ignore"):
            return [_as_in_xla(x) for x in exact(*(_as_in_xla(x).astype(np.float64) for x in leaves))]
    operands = (jnp.asarray(leaf, np.float32) for leaf in leaves)
    return list(reproducible(_OfLeaves(surrogate or function, structure), *operands, in_float64=exact))


@dataclasses.dataclass(frozen=True)
class _OfLeaves:
    """A function of pytrees as one of their leaves. Unlike a closure, it equals the next one of its kind."""

    function: Callable[..., Sequence[Array]]
    structure: jax.tree_util.PyTreeDef

    def __call__(self, *leaves: Array) -> Sequence[Array]:
        return self.function(*self.structure.unflatten(leaves))


def _as_in_xla(x: Array) -> np.ndarray:
    """As float32 without subnormal numbers, which XLA takes for zero."""
    x = np.asarray(x, np.float32)
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.float32(0), x)


def without_last_bits(x: Array, count: int) -> Array:
    """A float64 rounded to fewer bits, so that those in which XLA and NumPy differ cannot decide a tie."""
    if x.dtype != np.float64:
        return x
    return ((x.view(np.int64) + (1 << count - 1)) >> count << count).view(np.float64)


def stop_gradient(x: Array) -> Array:
    """`lax.stop_gradient`, which leaves a NumPy array as it is."""
    return lax.stop_gradient(x) if isinstance(x, jax.Array) else x


def joined(arrays: Sequence[Array]) -> Array:
    """All their elements in one vector."""
    if not arrays:
        return np.zeros(0, np.float32)
    xp = namespace(*arrays)
    return xp.concatenate([xp.ravel(x) for x in arrays])


def pieces(vector: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """The opposite of `joined`. Its gradient is one concatenation, where slices would each be padded."""
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes], dtype=int)
    parts = namespace(vector).split(vector, ends)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def scatter(x: Array, how: str, indices: Array, values: Array) -> Array:
    """`x.at[indices].set(values)`, or with "add", "min" or "max" as `how`."""
    if namespace(x, indices, values) is not np:
        return getattr(jnp.asarray(x).at[indices], how)(values)
    x = np.array(x)
    if how == "set":
        x[indices] = values
    else:
        {"add": np.add, "min": np.minimum, "max": np.maximum}[how].at(x, indices, values)
    return x


def while_loop(goes_on: Callable[[Carry], Array], turn: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`lax.while_loop`, or Python's for a carry of NumPy arrays."""
    if namespace(*jax.tree.leaves(carry)) is not np:
        return lax.while_loop(goes_on, turn, carry)
    while goes_on(carry):
        carry = turn(carry)
    return carry


def over_rows(turn: Callable[..., Carry], carry: Carry, *columns: np.ndarray) -> Carry:
    """`carry = turn(carry, *row)` for each row of a table."""
    if namespace(*jax.tree.leaves(carry)) is not np:
        return lax.scan(lambda carry, row: (turn(carry, *row), None), carry, columns)[0]
    for row in zip(*columns, strict=True):
        carry = turn(carry, *row)
    return carry
