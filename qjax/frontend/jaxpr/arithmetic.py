"""The constructors of terms that compute: reductions, products and elementwise functions."""

from collections.abc import Iterable, Sequence

import numpy as np

from .evaluation import ELEMENTWISE, PREDICATES
from .moves import expand, reshape, unexpanded
from .terms import BOOL, REAL, Shape, Term, carried, held_as, literal, make, moves_units, scalar


def full(value: float, shape: Shape, dtype: np.dtype = REAL) -> Term:
    return expand(literal(np.full((1,) * len(shape), value, dtype)), shape)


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


def sum_of_squares(a: Term, b: Term) -> Term:
    return apply("add", apply("mul", a, a), apply("mul", b, b))


def _compact(x: Term, rank: int) -> Term:
    x = unexpanded(x)
    if x.number is not None:
        return literal(x.value.flat[0].reshape((1,) * rank))
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _trivial(op: str, args: Sequence[Term]) -> Term | None:
    """The result, where it is an operand or undoes one."""
    if op == "select":
        mask, if_true, if_false = args
        if mask.number is None:
            return None
        return if_true if mask.number else if_false
    if len(args) != 2:
        return None
    a, b = args
    if op == "mul" and a is b and (root := a.args[0] if a.op == "reshape" else a).op == "magnitude":
        return reshape(sum_of_squares(*root.args), a.shape)  # The power of a spectrum needs no root.
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}
    if a.dtype == BOOL:
        neutral = {"and": 1, "or": 0}
    if op in neutral and b.number == neutral[op]:
        return a
    if op in neutral and op not in ("sub", "div") and a.number == neutral[op]:
        return b
    return next((x for x in args if x.number == 0), None) if op == "mul" else None
