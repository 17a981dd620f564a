"""The graph's constants, as values now and as functions of the parameters."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ...core.portable import in_float64, without_last_bits
from ...fixedpoint.scales import namespace
from ...typing import Array, PyTree
from ..jaxpr.evaluation import MOVEMENTS
from ..jaxpr.moves import remake
from ..jaxpr.terms import Term, evaluate, ordered
from ..models.model import Model
from .provenance import parameter_numbers


def _trained(roots: Sequence[Term]) -> list[Term]:
    return ordered(roots, lambda term: bool(term.leaves))


def _leaves(roots: Sequence[Term]) -> list[Term]:
    return [term for term in _trained(roots) if term.op == "leaf"]


def value_now(model: Model, term: Term) -> np.ndarray:
    """In NumPy, which compiles nothing."""
    real = np.float32 if _only_moves(term) else np.float64
    given = {leaf: np.asarray(model.leaves[leaf["index"]].value).astype(real) for leaf in _leaves([term])}
    return np.array(evaluate([term], given, np, real)[0], term.dtype, order="C")


def _only_moves(term: Term) -> bool:
    return all(step.op in MOVEMENTS or step.op == "leaf" for step in _trained([term]))


class Constants:
    """From `(params, stats)` to the values of named terms. NumPy arrays and JAX arrays give the same bits."""

    def __init__(self, model: Model, terms: Mapping[str, Term]) -> None:
        self._model = model
        self._moved = {name: term for name, term in terms.items() if _only_moves(term)}
        self._computed = {name: term for name, term in terms.items() if name not in self._moved}
        self._leaves = _leaves(list(terms.values()))
        self._operands = _leaves(list(self._computed.values()))
        self._needs_jax = any(term.op == "primitive" for term in _trained(list(self._computed.values())))

    def __call__(self, params: PyTree, stats: PyTree) -> dict[str, Array]:
        real = self._model.gather(params, stats)
        xp = namespace(*real.values())
        given = {leaf: xp.asarray(real[leaf["index"]], np.float32) for leaf in self._leaves}
        values = evaluate(list(self._moved.values()), given, xp, np.float32)
        if self._computed:
            operands = [jnp.asarray(given[x]) if self._needs_jax else given[x] for x in self._operands]
            values += in_float64(self._compute, *operands)
        pairs = zip((self._moved | self._computed).items(), values, strict=True)
        return {name: xp.asarray(value, term.dtype) for (name, term), value in pairs}

    @property
    def names(self) -> set[str]:
        return {*self._moved, *self._computed}

    def over(self, params: PyTree, stats: PyTree) -> dict[str, Term]:
        """The named terms, with the terms of a model that calls this one in the place of the leaves."""
        given = cast(Mapping[int, Term], self._model.gather(params, stats))
        terms = self._moved | self._computed
        new: dict[Term, Term] = {}
        for term in _trained(list(terms.values())):
            args = [new.get(arg, arg) for arg in term.args]
            new[term] = given[term["index"]] if term.op == "leaf" else remake(term, args)
        return {name: new[term] for name, term in terms.items()}

    def only(self, names: Collection[str]) -> "Constants":
        terms = self._moved | self._computed
        return Constants(self._model, {name: term for name, term in terms.items() if name in names})

    def parameter_numbers(self, name: str, numbers_of_leaf: Callable[[int], np.ndarray]) -> np.ndarray | None:
        """See `Recognised.parameter_numbers`."""
        term = self._moved.get(name) or self._computed.get(name)
        indices = {position: index for index, position in enumerate(jax.tree.leaves(self._model.params))}
        if term is None:
            return None
        return parameter_numbers(term, lambda at: numbers_of_leaf(indices[at]) if at in indices else None)

    def _compute(self, *operands: Array) -> list[Array]:
        xp, real = namespace(*operands), operands[0].dtype
        given = dict(zip(self._operands, operands, strict=True))
        values = evaluate(list(self._computed.values()), given, xp, real)
        # `w / 6 * 9` lies halfway between two float32 numbers for every other `w`.
        return [without_last_bits(xp.asarray(x, real), 4) for x in values]
