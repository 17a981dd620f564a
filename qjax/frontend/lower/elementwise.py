"""Elementwise terms. They run in whatever layout their operands already have."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..jaxpr.terms import BOOL, REAL, Term, reshape, scalar, transpose
from .builder import Builder, Refusal
from .views import View, frame_order, framed_shape

UNARY = {
    "abs": "ABS",
    "elu": "ELU",
    "exp": "EXP",
    "gelu": "GELU",
    "hard_swish": "HARD_SWISH",
    "leaky_relu": "LEAKY_RELU",
    "log": "LOG",
    "logistic": "LOGISTIC",
    "rsqrt": "RSQRT",
    "sqrt": "SQRT",
    "tanh": "TANH",
}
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


def unary(b: Builder, op: str, view: View, dtype: Any = None, **attrs: Any) -> View:
    return view.over(b.emit(op, [view.tensor], view.tensor.shape, dtype, **attrs))


def broadcasting(b: Builder, op: str, operands: Sequence[View | Term], dtype: Any = None) -> View:
    """An operator over views and constants of equal rank, in the layout of the largest view."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    views = [operand for operand in operands if isinstance(operand, View)]
    # Of equals, an operator's result sets the layout: an input's may be channels first.
    main = max(views, key=lambda view: (math.prod(view.shape), view.tensor.size, view.tensor in b.drafts))
    if all(x.axes == main.axes if isinstance(x, View) else x.size == 1 for x in operands):
        like = main.tensor.shape
        ones = (1,) * len(like)
        inputs = [b.reshaped(x.tensor, like) if isinstance(x, View) else reshape(x, ones) for x in operands]
        return main.over(b.emit(op, inputs, like, dtype))
    frame = main.expanded(shape).frame()
    order = frame_order(frame, len(shape))
    inputs = [
        b.arranged(x, order, framed_shape(frame, x.shape))
        if isinstance(x, View)
        else reshape(transpose(x, order), framed_shape(frame, x.shape))
        for x in operands
    ]
    return View.of(b.emit(op, inputs, framed_shape(frame, shape), dtype), shape, order)


def _operands(b: Builder, terms: Sequence[Term]) -> list[View | Term]:
    return [b.views.get(term, term) for term in terms]


def function(b: Builder, term: Term) -> View:
    view = b.views[term.args[0]]
    if term.dtype != REAL:
        return broadcasting(b, "MAXIMUM", [view, negative(b, term)])
    return unary(b, UNARY[term.op], view, **term.params)


def negative(b: Builder, term: Term) -> View:
    return broadcasting(b, "MUL", [b.views[term.args[0]], scalar(-1, term)])


def arithmetic(b: Builder, term: Term) -> View:
    if term.dtype == BOOL:
        return broadcasting(b, LOGIC["or" if term.op in ("add", "max") else "and"], _operands(b, term.args))
    return broadcasting(b, ARITHMETIC[term.op], _operands(b, term.args))


def comparison(b: Builder, term: Term) -> View:
    return broadcasting(b, COMPARISONS[term.op], _operands(b, term.args), BOOL)


def logic(b: Builder, term: Term) -> View:
    if term.dtype != BOOL:
        raise Refusal(f"bitwise {term.op} has no operator", "do it before the model, or use booleans")
    return broadcasting(b, LOGIC[term.op], _operands(b, term.args))


def select(b: Builder, term: Term) -> View:
    return broadcasting(b, "SELECT_V2", _operands(b, term.args), term.dtype)


def convert(b: Builder, term: Term) -> View:
    x = term.args[0]
    if x.dtype == BOOL and term.dtype == REAL:
        return broadcasting(b, "SELECT_V2", [b.views[x], scalar(1, term), scalar(0, term)], REAL)
    if x.dtype == REAL:
        raise Refusal("a real number is cast to an integer", "return the real number, and cast it afterwards")
    return unary(b, "CAST", b.views[x], term.dtype)


def prelu(b: Builder, term: Term) -> View:
    x, slope = term.args
    if x.shape != term.shape:
        raise Refusal("the slopes are larger than the data", "broadcast the data first")
    frame = b.views[x].frame()
    slopes = b.in_frame(slope, frame)
    # Runtimes expect slopes without the batch axis.
    slopes = reshape(slopes, slopes.shape[slopes.shape[0] == 1 :])
    y = b.emit("PRELU", [b.in_frame(x, frame), slopes], framed_shape(frame, x.shape))
    return View.of(y, x.shape, frame_order(frame, x.ndim))
