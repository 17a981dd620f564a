"""Elementwise terms. They run in whatever layout their operands already have."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops.registry import names_where
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.moves import reshape
from ..jaxpr.terms import BOOL, REAL, Term, scalar
from .drafts import Drafts, Refusal
from .views import View, constant_in_frame, frame_order, framed_shape

_LOOKUPS = names_where(lambda operator: operator.is_lookup)
UNARY = {op: op.upper() for op in ELEMENTWISE if op.upper() in _LOOKUPS or op in ("sin", "cos")}
"""A function of one element lowers to the operator of its own name. The plan gives sines an integer form."""
ARITHMETIC = {"add": "ADD", "sub": "SUB", "mul": "MUL", "div": "DIV", "max": "MAXIMUM", "min": "MINIMUM"}
COMPARISONS = {
    "eq": "EQUAL",
    "ne": "NOT_EQUAL",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}
LOGIC = {"and": "LOGICAL_AND", "or": "LOGICAL_OR", "not": "LOGICAL_NOT", "xor": "NOT_EQUAL"}


def unary(d: Drafts, op: str, view: View, dtype: np.dtype | None = None, **attrs: Any) -> View:
    return view.over(d.emit(op, [view.tensor], view.tensor.shape, dtype, **attrs))


def broadcasting(d: Drafts, op: str, operands: Sequence[View | Term], dtype: np.dtype | None = None) -> View:
    """An operator over views and constants of equal rank, in the layout of the largest view."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    views = [operand for operand in operands if isinstance(operand, View)]
    # Of equals, an operator's result sets the layout: an input's may be channels first.
    main = max(views, key=lambda view: (math.prod(view.shape), view.tensor.size, view.tensor in d.by_output))
    if all(x.axes == main.axes if isinstance(x, View) else x.size == 1 for x in operands):
        like = main.tensor.shape
        ones = (1,) * len(like)
        inputs = [d.reshaped(x.tensor, like) if isinstance(x, View) else reshape(x, ones) for x in operands]
        return main.over(d.emit(op, inputs, like, dtype))
    frame = main.expanded(shape).frame()
    order = frame_order(frame, len(shape))
    inputs = [
        d.arranged(x, order, framed_shape(frame, x.shape))
        if isinstance(x, View)
        else constant_in_frame(x, frame)
        for x in operands
    ]
    return View.of(d.emit(op, inputs, framed_shape(frame, shape), dtype), shape, order)


def _operands(d: Drafts, terms: Sequence[Term]) -> list[View | Term]:
    return [d.views.get(term, term) for term in terms]


def function(d: Drafts, term: Term) -> View:
    view = d.views[term.args[0]]
    if term.dtype != REAL:
        return broadcasting(d, "MAXIMUM", [view, negative(d, term)])
    return unary(d, UNARY[term.op], view, **term.params)


def negative(d: Drafts, term: Term) -> View:
    return broadcasting(d, "MUL", [d.views[term.args[0]], scalar(-1, term)])


def arithmetic(d: Drafts, term: Term) -> View:
    if term.dtype == BOOL:
        return broadcasting(d, LOGIC["or" if term.op in ("add", "max") else "and"], _operands(d, term.args))
    return broadcasting(d, ARITHMETIC[term.op], _operands(d, term.args))


def comparison(d: Drafts, term: Term) -> View:
    return broadcasting(d, COMPARISONS[term.op], _operands(d, term.args), BOOL)


def logic(d: Drafts, term: Term) -> View:
    if term.dtype != BOOL:
        raise Refusal(f"bitwise {term.op} has no operator", "do it before the model, or use booleans")
    return broadcasting(d, LOGIC[term.op], _operands(d, term.args))


def select(d: Drafts, term: Term) -> View:
    return broadcasting(d, "SELECT_V2", _operands(d, term.args), term.dtype)


def convert(d: Drafts, term: Term) -> View:
    x = term.args[0]
    if x.dtype == BOOL and term.dtype == REAL:
        return broadcasting(d, "SELECT_V2", [d.views[x], scalar(1, term), scalar(0, term)], REAL)
    if x.dtype == REAL:
        raise Refusal("a real number is cast to an integer", "return the real number, and cast it afterwards")
    return unary(d, "CAST", d.views[x], term.dtype)


def prelu(d: Drafts, term: Term) -> View:
    x, slope = term.args
    if x.shape != term.shape:
        raise Refusal("the slopes are larger than the data", "broadcast the data first")
    frame = d.views[x].frame()
    slopes = constant_in_frame(slope, frame)
    # Runtimes expect slopes without the batch axis.
    if slopes.shape[0] == 1:
        slopes = reshape(slopes, slopes.shape[1:])
    y = d.emit("PRELU", [d.in_frame(x, frame), slopes], framed_shape(frame, x.shape))
    return View.of(y, x.shape, frame_order(frame, x.ndim))
