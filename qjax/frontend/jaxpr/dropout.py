"""Finds the steps with which a model in training mode drops values or adds noise to them."""

import math
from collections.abc import Sequence

from .terms import LAYOUTS, Term, ordered, reshape


class Noise:
    """Follows a jaxpr's equations, and says which of them inference leaves out."""

    def __init__(self) -> None:
        self._unscaled: dict[Term, float] = {}
        """Terms that were multiplied by a mask and not yet divided by its share of ones, with that share."""

    def without(self, primitive: str, args: Sequence[Term]) -> Term | None:
        """What stands for an equation's result in inference, if the equation is part of some noise."""
        if primitive not in ("select_n", "mul", "div", "add") or sum(arg.live for arg in args) != 1:
            return None
        x = next(arg for arg in args if arg.live)
        noise = next((arg for arg in args if arg.random), None)
        if noise is None:
            if x in self._unscaled and _makes_up_for(self._unscaled[x], primitive, args):
                del self._unscaled[x]
                return x
            return None
        draws = (term for term in ordered([noise], lambda term: term.random) if term.op == "lt")
        keep = next((term.args[1].number for term in draws), None)
        if keep is None or not _is_plain_mask(noise):
            return x
        scaled = x.args[0] if x.op == "reshape" else x
        if _makes_up_for(keep, scaled.op, scaled.args):
            return reshape(next(arg for arg in scaled.args if arg.live), x.shape)
        self._unscaled[x] = keep
        return x


def is_dropout(primitive: str, args: Sequence[Term]) -> bool:
    """Whether a step of noise only zeroes values, or scales up the rest."""
    return primitive != "add" and all(
        _is_plain_mask(arg) if arg.random else arg.live or arg.number == 0 or primitive != "select_n"
        for arg in args
    )


def _is_plain_mask(term: Term) -> bool:
    return _is_plain_mask(term.args[0]) if term.op in (*LAYOUTS, "convert") else term.op == "lt"


def _makes_up_for(keep: float, op: str, args: Sequence[Term]) -> bool:
    """It divides by `keep`, as nearly as a 16-bit float can."""
    numbers = [arg.number for arg in args if arg.number is not None]
    if op not in ("div", "mul") or len(numbers) != 1 or not keep:
        return False
    return math.isclose(numbers[0], keep if op == "div" else 1 / keep, rel_tol=0.01)
