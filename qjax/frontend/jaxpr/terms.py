"""A model as a graph of pure expressions, in a vocabulary much smaller than JAX's.

Building the same expression twice gives the same object, and the constructors leave one spelling of each
reshape and broadcast, so patterns compare terms by identity. Operands of an elementwise term have equal
rank and broadcast implicitly. Reductions keep their axes. Every float is float32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from ...typing import Array
from .evaluation import MEANINGS

T = TypeVar("T")
Shape = tuple[int, ...]
REAL, INDEX, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)
LAYOUTS = ("reshape", "transpose", "expand")
_SMALL = 64
"""Literals up to this size are compared by value."""


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    op: str
    args: tuple["Term", ...]
    params: dict[str, Any]
    shape: Shape
    dtype: np.dtype
    """A key of random numbers has one of JAX's own types instead."""
    live: bool = False
    """It depends on an input."""
    leaves: frozenset[int] = frozenset()
    """The parameters and statistics that a constant depends on."""
    random: bool = False
    source: str | None = None
    known: Any = None
    """The value of a fixed term, once it has been needed."""
    users: dict[Hashable, "Term"] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.params[name]

    def __repr__(self) -> str:
        return f"Term({self.op} {self.dtype}{list(self.shape)})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def fixed(self) -> bool:
        """Neither inputs nor training change it."""
        return not self.live and not self.leaves

    @property
    def value(self) -> np.ndarray:
        assert self.fixed, self
        if self.known is None:
            for term in ordered([self], lambda term: term.known is None):
                term.known = compute(term, np, [arg.known for arg in term.args], REAL)
        return self.known

    @functools.cached_property
    def number(self) -> float | None:
        """The one value of a fixed term whose elements are all equal."""
        if not self.fixed or self.random or not self.size or not isinstance(self.dtype, np.dtype):
            return None
        if self.op in LAYOUTS:
            return self.args[0].number
        first = self.value.flat[0]
        return float(first) if self.size == 1 or (self.value == first).all() else None

    @functools.cached_property
    def key(self) -> Hashable:
        if self.op == "literal" and self.size <= _SMALL and isinstance(self.known, np.ndarray):
            return self.shape, self.dtype, self.known.tobytes()
        return self


def held_as(dtype: np.dtype) -> np.dtype:
    return REAL if jnp.issubdtype(dtype, jnp.floating) else dtype


def type_of(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    """The shape and type of an operand or a result. A token has neither, and counts as one boolean."""
    return atom.aval if isinstance(atom.aval, jax.core.ShapedArray) else jax.core.ShapedArray((), BOOL)


def compute(term: Term, xp: ModuleType, args: Sequence[Array], real: DTypeLike) -> Array:
    """The value of one term, in NumPy or `jax.numpy`, with floats of type `real`."""
    with np.errstate(all="ignore"):
        result = MEANINGS[term.op](xp, *args, **term.params)
        if not isinstance(term.dtype, np.dtype):
            return result
        return xp.asarray(result, real if term.dtype == REAL else term.dtype)


def ordered(roots: Iterable[Term], wanted: Callable[[Term], bool] = lambda term: True) -> list[Term]:
    """The wanted terms that lie under `roots` by way of wanted terms, operands first."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, finished = stack.pop()
        if finished:
            order.append(term)
        elif term not in seen and wanted(term):
            seen.add(term)
            stack.append((term, True))
            stack.extend((arg, False) for arg in reversed(term.args))
    return order


def live_terms(roots: Iterable[Term]) -> list[Term]:
    return ordered(roots, lambda term: term.live)


def evaluate(
    roots: Sequence[Term], given: Mapping[Term, Array], xp: ModuleType, real: DTypeLike
) -> list[Array]:
    """The values of `roots`, from those of the terms in `given`."""
    values = dict(given)
    for term in ordered(roots, lambda term: term not in given and not term.fixed):
        values[term] = compute(term, xp, [_operand(arg, values, real) for arg in term.args], real)
    return [_operand(root, values, real) for root in roots]


def constants_of(roots: Sequence[Term], leaves: Mapping[int, Array]) -> list[Array]:
    """The float32 values of terms that depend on no input, from the model's leaves by position."""
    needed = (term for term in ordered(roots, lambda term: bool(term.leaves)) if term.op == "leaf")
    return evaluate(roots, {leaf: jnp.asarray(leaves[leaf["index"]], REAL) for leaf in needed}, jnp, REAL)


def _operand(term: Term, values: Mapping[Term, Array], real: DTypeLike) -> Array:
    if not term.fixed:
        return values[term]
    return term.value.astype(real) if term.dtype == REAL else term.value


def stamp(term: Term, source: str | None) -> Term:
    """Give a source line to the live terms under `term` that have none yet."""
    for new in ordered([term], lambda term: term.live and term.source is None):
        new.source = source
    return term


def literal(value: ArrayLike, dtype: np.dtype | None = None) -> Term:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.extended):
        return Term("literal", (), {}, value.shape, value.dtype, known=value)
    value = np.asarray(value, dtype)
    value = value.astype(held_as(value.dtype), copy=False)
    return Term("literal", (), {}, value.shape, value.dtype, known=value)


def scalar(value: float, like: Term) -> Term:
    return literal(np.full((1,) * like.ndim, value, like.dtype))


def make(
    op: str, args: Sequence[Term], result: Sequence[int], dtype: np.dtype | None = None, /, **params: object
) -> Term:
    """The term of shape `result`, with no simplification."""
    key = (op, tuple(arg.key for arg in args), tuple(params.items()))
    anchor = next((arg for arg in args if arg.key is arg), None)
    if anchor is not None and key in anchor.users:
        return anchor.users[key]
    live, dtype = any(arg.live for arg in args), args[0].dtype if dtype is None else held_as(dtype)
    term = Term(
        op,
        tuple(args),
        params,
        tuple(int(size) for size in result),
        INDEX if live and getattr(dtype, "kind", "") in ("i", "u") else dtype,
        live,
        frozenset() if live else frozenset().union(*(arg.leaves for arg in args)),
        not live and (params.get("name") == "random_bits" or any(arg.random for arg in args)),
    )
    if anchor is not None:
        anchor.users[key] = term
    elif term.size <= _SMALL and op not in ("expand", "primitive"):
        return literal(term.value)
    return term


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def moves_units(term: Term) -> bool:
    """It is a reshape that only adds or removes axes of size 1."""
    return term.op == "reshape" and squeezed(term.shape) == squeezed(term.args[0].shape)


def carried(values: Sequence[T], old: Shape, new: Shape, default: T) -> tuple[T, ...]:
    """One value per axis of `old`, placed on the axes of `new`, which differs only in axes of size 1."""
    moved = dict(zip(long_axes(new), (values[axis] for axis in long_axes(old)), strict=True))
    return tuple(moved.get(axis, default) for axis in range(len(new)))


def replaced(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
