"""Which parameter each element of a constant is a multiple of.

Weights are a kernel that was moved about and scaled, by BatchNorm for example. So a zero in the kernel is a zero
in the weights, and pruning can work on the model's own parameters.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..jaxpr.evaluation import MOVEMENTS
from ..jaxpr.terms import LAYOUTS, Term, ordered

_FACTORS = {
    "mul": slice(None),
    "div": slice(1),
    "neg": slice(1),
    "convert": slice(1),
    "stop_gradient": slice(1),
    "select": slice(1, None),
}
"""The operands that an elementwise term can be a multiple of."""


class _Found(NamedTuple):
    numbers: np.ndarray
    variety: int
    """How many values were broadcast to make it. Of two factors, the kernel has more than its gain."""


def parameter_numbers(root: Term, numbers_of_leaf: Callable[[int], np.ndarray | None]) -> np.ndarray:
    """For each element of `root`, the number of the parameter that it is a multiple of, or 0 if there is none.

    `numbers_of_leaf` gives the numbers of a leaf's elements from its position, or None if it is no parameter.
    """
    found: dict[Term, _Found] = {}
    for term in ordered([root]):
        numbers = numbers_of_leaf(term["index"]) if term.op == "leaf" else None
        found[term] = _step(term, found) if numbers is None else _Found(numbers, term.size)
    return found[root].numbers


def _step(term: Term, found: Mapping[Term, _Found]) -> _Found:
    operands = [found[arg] for arg in term.args]
    if term.op in _FACTORS:
        kernel = max(operands[_FACTORS[term.op]], key=lambda one: (one.variety, one.numbers.any()))
        return _Found(np.broadcast_to(kernel.numbers, term.shape), kernel.variety)
    variety = operands[0].variety if term.op in LAYOUTS else term.size
    arrays = [operand.numbers for operand in operands]
    if term.op == "take" and term.args[1].fixed:
        arrays[1] = term.args[1].value
    elif term.op not in MOVEMENTS or term.op == "take" or term.fixed:
        return _Found(np.broadcast_to(np.int32(0), term.shape), variety)
    return _Found(np.asarray(MOVEMENTS[term.op](np, *arrays, **term.params)), variety)
