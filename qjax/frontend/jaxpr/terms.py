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
from .evaluation import ELEMENTWISE, MEANINGS, PREDICATES

T = TypeVar("T")
Shape = tuple[int, ...]
REAL, INDEX, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)
LAYOUTS = ("reshape", "transpose", "expand")
_SMALL = 64
"""Literals up to this size are compared by value."""
_SHORT = 4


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


def full(value: float, shape: Shape, dtype: np.dtype = REAL) -> Term:
    return expand(literal(np.full((1,) * len(shape), value, dtype)), shape)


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


def remake(term: Term, args: Sequence[Term]) -> Term:
    """`term` over other operands of the same shapes."""
    if all(new is old for new, old in zip(args, term.args, strict=True)):
        return term
    if term.op == "reshape":
        return reshape(args[0], term.shape)
    return make(term.op, args, term.shape, term.dtype, **term.params)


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


def reshape(x: Term, shape: Sequence[int]) -> Term:
    shape = tuple(int(size) for size in shape)
    if x.op == "reshape":
        x = x.args[0]
    if x.shape == shape:
        return x
    if x.op == "expand" and x.args[0].size == 1:
        return expand(reshape(x.args[0], (1,) * len(shape)), shape)
    if x.op in ("expand", "pad") and squeezed(shape) == squeezed(x.shape):
        inner = reshape(x.args[0], carried(x.args[0].shape, x.shape, shape, 1))
        if x.op == "expand":
            return expand(inner, shape)
        return pad(inner, x.args[1], carried(x["widths"], x.shape, shape, (0, 0)))
    return make("reshape", [x], shape, shape=shape)


def transpose(x: Term, order: Sequence[int]) -> Term:
    order = tuple(int(axis) for axis in order)
    if x.op == "transpose":
        x, order = x.args[0], tuple(x["order"][axis] for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    if [axis for axis in order if x.shape[axis] != 1] == long_axes(x.shape):
        return reshape(x, shape)
    if x.op == "expand":
        return expand(transpose(x.args[0], order), shape)
    if x.op == "pad":
        return pad(transpose(x.args[0], order), x.args[1], [x["widths"][axis] for axis in order])
    return make("transpose", [x], shape, order=order)


def move_axis(x: Term, source: int, destination: int) -> Term:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, order)


def expand(x: Term, shape: Sequence[int]) -> Term:
    """Repeat axes of size 1."""
    shape = tuple(int(size) for size in shape)
    x = unexpanded(x)
    return x if x.shape == shape else make("expand", [x], shape, shape=shape)


def unexpanded(x: Term) -> Term:
    return x.args[0] if x.op == "expand" else x


def replaced(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def section(x: Term, ranges: Sequence[range]) -> Term:
    """A slice with positive steps. It is moved towards the pieces of a concatenation, as a scan leaves."""
    ranges = tuple(range(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else range(0) for r in ranges)
    shape = tuple(len(r) for r in ranges)
    if shape == x.shape:
        return x
    if 0 in shape:
        return literal(np.zeros(shape, x.dtype))
    inner = x.args[0] if x.args else x
    if x.op == "slice":
        pairs = zip(x["ranges"], ranges, strict=True)
        return section(inner, [outer[r.start : r.stop : r.step] for outer, r in pairs])
    if x.op == "expand":
        kept = [r if size != 1 else range(1) for r, size in zip(ranges, inner.shape, strict=True)]
        return expand(section(inner, kept), shape)
    if x.op == "transpose":
        return transpose(section(inner, [ranges[axis] for axis in np.argsort(x["order"])]), x["order"])
    if moves_units(x):
        return reshape(section(inner, carried(ranges, x.shape, inner.shape, range(1))), shape)
    if x.op == "rev" and all(shape[axis] == 1 for axis in x["axes"]):
        for axis in x["axes"]:
            ranges = replaced(ranges, axis, range(x.shape[axis])[::-1][ranges[axis].start :][:1])
        return section(inner, ranges)
    if x.op == "concat":
        axis, start = x["axis"], 0
        along = ranges[axis]
        for piece in x.args:
            if start <= along.start and along.stop <= start + piece.shape[axis]:
                within = range(along.start - start, along.stop - start, along.step)
                return section(piece, replaced(ranges, axis, within))
            start += piece.shape[axis]
    return make("slice", [x], shape, ranges=ranges)


def along(x: Term, axis: int, start: int, stop: int, step: int = 1) -> Term:
    return section(x, replaced([range(size) for size in x.shape], axis, range(start, stop, step)))


def concat(pieces: Sequence[Term], axis: int) -> Term:
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    shape = replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    return make("concat", pieces, shape, axis=int(axis))


def reverse(x: Term, axes: Iterable[int]) -> Term:
    """Few NPUs reverse, so a short axis, or the steps of a scan, are joined in the other order."""
    axes = {int(axis) for axis in axes if x.shape[axis] > 1}
    if x.op == "rev":
        x, axes = x.args[0], axes ^ set(x["axes"])
    for axis in sorted(axes) if x.live else ():
        steps = range(x.shape[axis])[::-1]
        if len(steps) <= _SHORT or not any(_is_slice(along(x, axis, step, step + 1)) for step in steps):
            x, axes = concat([along(x, axis, step, step + 1) for step in steps], axis), axes - {axis}
    return make("rev", [x], x.shape, axes=tuple(sorted(axes))) if axes else x


def _is_slice(x: Term) -> bool:
    return _is_slice(x.args[0]) if x.op in LAYOUTS else x.op == "slice"


def pad(x: Term, fill: Term, widths: Sequence[Sequence[int]]) -> Term:
    """`fill` has no axes. A negative width crops."""
    pairs = list(zip(x.shape, widths, strict=True))
    x = section(x, [range(max(-low, 0), size - max(-high, 0)) for size, (low, high) in pairs])
    widths = tuple((max(int(low), 0), max(int(high), 0)) for low, high in widths)
    if not np.any(widths):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    return make("pad", [x, fill], shape, widths=widths)


def spread(x: Term, fill: Term, axis: int, step: int) -> Term:
    """Put `step - 1` fills between neighbours."""
    if step == 1:
        return x
    size = x.shape[axis]
    pairs = reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    pairs = pad(pairs, fill, replaced([(0, 0)] * pairs.ndim, axis + 1, (0, step - 1)))
    return along(reshape(pairs, replaced(x.shape, axis, size * step)), axis, 0, (size - 1) * step + 1)


def reduce(op: str, x: Term, axes: Iterable[int], dtype: np.dtype | None = None) -> Term:
    axes = tuple(sorted(int(axis) for axis in axes if x.shape[axis] != 1))
    if not axes:
        return x if dtype is None else full(0, x.shape, dtype)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.live and moves_units(x):
        chosen = carried([axis in axes for axis in range(x.ndim)], x.shape, x.args[0].shape, False)
        return reshape(reduce(op, x.args[0], np.flatnonzero(chosen), dtype), shape)
    return make(op, [x], shape, dtype, axes=axes)


def matmul(a: Term, b: Term) -> Term:
    """[batch, rows, depth] by [batch, depth, columns]."""
    shape = (*a.shape[:2], b.shape[2])
    if not (a.live or b.live) and 0 in (a.number, b.number):
        return full(0, shape, a.dtype)
    if a.shape[2] == 1 and a.live == b.live:
        return apply("mul", a, b)
    return make("matmul", [a, b], shape)


def apply(op: str, *operands: Term | float, to: np.dtype | None = None, **params: object) -> Term:
    """An elementwise term. Numbers take the type of the last term among the operands."""
    assert op in ELEMENTWISE, op
    terms = [operand for operand in operands if isinstance(operand, Term)]
    args = [x if isinstance(x, Term) else scalar(x, terms[-1]) for x in operands]
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    args = [_compact(arg, len(shape)) for arg in args]
    dtype = BOOL if op in PREDICATES else args[-1].dtype
    if to is not None:
        dtype = params["dtype"] = held_as(to)
    if (same := _trivial(op, args)) is not None:
        return expand(same, shape)
    outer = np.broadcast_shapes(*(arg.shape for arg in args))
    whole = [arg for arg in args if arg.live and arg.shape == outer]
    if whole and all(moves_units(arg) for arg in whole):
        # Axes of size 1 come and go after the arithmetic, so that they never separate the steps of a pattern.
        inner = whole[-1].args[0].shape
        args = [reshape(arg, carried(arg.shape, outer, inner, 1)) for arg in args]
        return expand(reshape(make(op, args, inner, dtype, **params), outer), shape)
    return expand(make(op, args, outer, dtype, **params), shape)


def _compact(x: Term, rank: int) -> Term:
    x = unexpanded(x)
    if x.number is not None:
        return literal(x.value.flat[0].reshape((1,) * rank))
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _trivial(op: str, args: Sequence[Term]) -> Term | None:
    """The operand that is the result, where there is one."""
    if op == "select":
        mask, if_true, if_false = args
        if mask.number is None:
            return None
        return if_true if mask.number else if_false
    if len(args) != 2:
        return None
    a, b = args
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}
    if a.dtype == BOOL:
        neutral = {"and": 1, "or": 0}
    if op in neutral and b.number == neutral[op]:
        return a
    if op in neutral and op not in ("sub", "div") and a.number == neutral[op]:
        return b
    return next((x for x in args if x.number == 0), None) if op == "mul" else None
