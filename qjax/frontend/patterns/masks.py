"""Masks, whether they select, multiply or add a huge negative number."""

import numpy as np

from ..jaxpr.arithmetic import apply, full
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.moves import expand, remake
from ..jaxpr.terms import BOOL, LAYOUTS, REAL, Term, literal, live_terms, make, scalar
from ..jaxpr.windows import HUGE

_NEGATIONS = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def negated(mask: Term) -> Term:
    if mask.op == "not":
        return mask.args[0]
    return apply(_NEGATIONS[mask.op], *mask.args) if mask.op in _NEGATIONS else apply("not", mask)


def as_mask(x: Term, depth: int = 8) -> Term | None:
    """The booleans that `x` holds as zeros and ones, if it does."""
    if x.dtype == BOOL:
        return x
    if x.fixed:
        return literal(x.value != 0) if np.isin(x.value, (0, 1)).all() else None
    if not depth or not x.live or x.op not in (*LAYOUTS, "slice", "convert", "mul", "min", "max", "sub"):
        return None
    if x.op == "sub" and x.args[0].number != 1:
        return None
    if x.op == "convert":
        return as_mask(x.args[0], depth - 1) if x.args[0].dtype != REAL else None
    parts = [mask for arg in x.args if (mask := as_mask(arg, depth - 1)) is not None]
    if len(parts) < len(x.args):
        return None
    if x.op == "sub":
        return negated(parts[1])
    if x.op in ("mul", "min", "max"):
        return apply("or" if x.op == "max" else "and", *parts)
    return make(x.op, parts, x.shape, **x.params)


def _hides(x: Term) -> bool:
    return x.number is not None and x.number <= -HUGE


def simplify_selection(term: Term) -> Term:
    """Masks stay booleans, and what a mask has removed is not removed again."""
    if term.op in ("eq", "ne", "gt", "ge", "lt", "le") and term.args[1].number is not None:
        false, true = ELEMENTWISE[term.op](np, np.arange(2), term.args[1].number)
        if false != true and (mask := as_mask(term.args[0])) is not None:
            return mask if true else negated(mask)
    if term.op in ("ne", "eq") and term.args[0] is term.args[1]:
        return full(term.op == "eq", term.shape, BOOL)
    if term.op != "select":
        return term
    mask, kept, other = term.args
    if term.dtype == BOOL:
        return apply("or", apply("and", mask, kept), apply("and", negated(mask), other))
    if mask.op == "not":
        return apply("select", mask.args[0], other, kept)
    if kept.op == "select" and kept.args[0] is mask:
        return expand(apply("select", mask, kept.args[1], other), term.shape)
    if kept.op == "exp" and other.number == 0 and kept.shape == term.shape:
        inner = kept.args[0].args[0] if kept.args[0].op == "sub" else kept.args[0]
        if inner.op == "select" and inner.args[0] is mask and _hides(inner.args[2]):
            return kept
    return term


def _visible(bias: Term) -> Term | None:
    """Where an additive mask is zero, if it is hugely negative everywhere else."""
    if bias.fixed:
        hidden = bias.value <= -HUGE
        return literal(~hidden) if hidden.any() else None
    if bias.op in LAYOUTS and (inner := _visible(bias.args[0])) is not None:
        return make(bias.op, [inner], bias.shape, **bias.params)
    if bias.op == "select":
        mask, a, b = bias.args
        if (a.number == 0 and _hides(b)) or (b.number == 0 and _hides(a)):
            return expand(mask if a.number == 0 else negated(mask), bias.shape)
    if bias.op == "mul" and bias.live:
        x, factor = sorted(bias.args, key=lambda arg: not arg.live)
        if factor.number is not None and abs(factor.number) >= HUGE:
            known = as_mask(x) if factor.number < 0 else None
            if known is not None:
                return negated(known)
            for term in live_terms([x]):
                if term.op == "input":
                    term.params["binary"] = True
            return apply("lt", x, 0.5) if factor.number < 0 else apply("gt", x, -0.5)
    return None


def masked_scores(x: Term) -> Term:
    """The operand of a softmax or a maximum, with each mask as a selection of minus infinity.

    A huge finite number would set the range of the scores and leave them no precision. Infinity saturates.
    """
    if x.op in LAYOUTS and x.live:
        return remake(x, [masked_scores(x.args[0])])
    if x.dtype != REAL or not x.live:
        return x
    hidden = scalar(-np.inf, x)
    if x.op == "select" and _hides(x.args[2]):
        return apply("select", x.args[0], masked_scores(x.args[1]), hidden)
    if x.op == "select" and _hides(x.args[1]):
        return apply("select", x.args[0], hidden, masked_scores(x.args[2]))
    if x.op == "pad" and _hides(x.args[1]):
        return remake(x, [x.args[0], literal(np.float32(-np.inf))])
    if x.op == "sub" and x.args[1].fixed:
        return masked_scores(apply("add", x.args[0], apply("neg", x.args[1])))
    if x.op == "sub" and x.args[1].op == "mul" and any(arg.number is not None for arg in x.args[1].args):
        amount, factor = sorted(x.args[1].args, key=lambda arg: arg.number is not None)
        if abs(factor.number or 0) >= HUGE:
            return masked_scores(apply("add", x.args[0], apply("mul", amount, apply("neg", factor))))
    if x.op == "add":
        for scores, bias in (x.args, x.args[::-1]):
            if scores.live and (visible := _visible(bias)) is not None:
                if bias.fixed:
                    scores = apply("add", scores, literal(np.where(visible.value, bias.value, 0)))
                return expand(apply("select", visible, masked_scores(scores), hidden), x.shape)
    return x
