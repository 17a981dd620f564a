"""Functions of whole rows: softmax, means and variances."""

import math

import numpy as np

from ..jaxpr.arithmetic import apply, reduce
from ..jaxpr.evaluation import ELEMENTWISE, MEANINGS
from ..jaxpr.moves import remake
from ..jaxpr.terms import LAYOUTS, REAL, Term, evaluate, make, ordered
from .masks import masked_scores

_MOST_STEPS = 8
"""How far after a sum of exponentials a softmax may end."""


def softmax(x: Term, axes: tuple[int, ...], op: str = "softmax") -> Term:
    return make(op, [masked_scores(x)], x.shape, axes=axes)


class Softmaxes:
    """A rewriting rule: each term that closely follows a sum of exponentials is compared with softmax."""

    def __init__(self) -> None:
        self._follows: dict[Term, tuple[Term, int]] = {}

    def __call__(self, term: Term) -> Term:
        if term.op == "exp" and term.args[0].op == "log_softmax":
            return softmax(term.args[0].args[0], term.args[0]["axes"])
        if term.op == "sum" and term.args[0].op == "exp":
            self._follows[term] = term, 0
        sums = [self._follows[arg] for arg in term.args if arg in self._follows]
        if not sums or not (term.op in ELEMENTWISE or term.op in LAYOUTS):
            return term
        total, steps = sums[0]
        if term.shape == total.args[0].shape and (found := _identified(term, total)) is not None:
            return found
        if steps < _MOST_STEPS:
            self._follows[term] = total, steps + 1
        return term


def _identified(term: Term, total: Term) -> Term | None:
    x, axes = total.args[0].args[0], total["axes"]
    random = np.random.default_rng(0)
    given = {}
    if x.op == "sub" and x.args[0].shape == x.shape and all(x.args[1].shape[axis] == 1 for axis in axes):
        # Softmax does not depend on what is subtracted from a row, so that may be anything.
        x, shift = x.args
        while shift.op == "reshape":
            shift = shift.args[0]
        given[shift] = random.normal(size=shift.shape)
    given[x] = random.normal(size=x.shape)
    region = ordered([term], lambda term: term.live and term not in given)
    if any(step.op not in MEANINGS or step.op == "primitive" for step in region):
        return None
    if any(arg.leaves for step in region for arg in step.args):
        return None
    values = evaluate([term], given, np, np.float64)[0]
    for op in ("softmax", "log_softmax"):
        if np.allclose(values, MEANINGS[op](np, given[x], axes), rtol=1e-4, atol=1e-7):
            return softmax(x, axes, op)
    return None


def _base(square: Term) -> Term | None:
    return square.args[0] if square.op == "mul" and square.args[0] is square.args[1] else None


def _never_negative(x: Term) -> bool:
    if x.op in ("mean", "sum", *LAYOUTS):
        return _never_negative(x.args[0])
    return x.op == "abs" or _base(x) is not None


def _inverse(x: Term) -> Term | None:
    """`1 / x` without a division, which few NPUs have."""
    if x.op in LAYOUTS:
        inner = _inverse(x.args[0])
        return None if inner is None else remake(x, [inner])
    if x.op in ("sqrt", "rsqrt"):
        return apply("rsqrt" if x.op == "sqrt" else "sqrt", x.args[0])
    if x.op == "exp":
        return apply("exp", apply("neg", x.args[0]))
    if x.op in ("add", "max"):
        root, guard = sorted(x.args, key=lambda arg: not arg.live)
        if root.op == "sqrt" and 0 < (guard.number or 0) <= 1e-4:
            # A guard against dividing by zero is far below one step of any integer format.
            return apply("rsqrt", apply("add", root.args[0], apply("mul", guard, guard)))
    return None


def simplify_moments(term: Term) -> Term:
    """Means, and variances in the form that survives rounding: the mean is subtracted before squaring."""
    if term.op in ("reduce_max", "window_max"):
        return remake(term, [masked_scores(term.args[0])])
    if term.dtype != REAL or len(term.args) != 2:
        return term
    a, b = term.args
    if term.op in ("mul", "max") and not a.live:
        a, b = b, a
    if term.op in ("div", "mul") and a.op == "sum" and b.number:
        count = a.args[0].size // a.size
        factor = count / b.number if term.op == "div" else count * b.number
        mean = reduce("mean", a.args[0], a["axes"])
        return mean if math.isclose(factor, 1, rel_tol=1e-6) else apply("mul", mean, factor)
    if term.op == "sub" and a.op == "mean" and (x := _base(a.args[0])) is not None:
        mean = reduce("mean", x, a["axes"])
        if _base(b) is mean:
            centred = apply("sub", x, mean)
            return reduce("mean", apply("mul", centred, centred), a["axes"])
    if term.op == "max" and b.number == 0 and _never_negative(a):
        return a
    if term.op == "div" and b.live and (inverse := _inverse(b)) is not None:
        return apply("mul", a, inverse)
    if term.op == "mul" and b.live:
        for x, product in ((a, b), (b, a)):
            if product.op == "mul" and not all(arg.live for arg in product.args):
                # Normalise first and scale last: the scale is then one per channel, and can fold.
                row, scale = sorted(product.args, key=lambda arg: not arg.live)
                if scale.size > 1 and row.size < x.size:
                    return apply("mul", apply("mul", x, row), scale)
    return term
