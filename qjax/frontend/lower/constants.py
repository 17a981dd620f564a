"""The graph's constants, as values now and as functions of the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core.reproducible import reproducible
from ...typing import Array
from ..jaxpr.evaluation import MOVEMENTS
from ..jaxpr.terms import Term, evaluate, ordered
from ..models.model import Model


def _trained(roots: Sequence[Term]) -> list[Term]:
    return ordered(roots, lambda term: bool(term.leaves))


def value_now(model: Model, term: Term) -> np.ndarray:
    """In NumPy, which compiles nothing."""
    real = np.float32 if _only_moves(term) else np.float64
    leaves = [leaf for leaf in _trained([term]) if leaf.op == "leaf"]
    given = {leaf: np.asarray(model.leaves[leaf["index"]].value).astype(real) for leaf in leaves}
    return np.array(evaluate([term], given, np, real)[0], term.dtype, order="C")


def _only_moves(term: Term) -> bool:
    return all(step.op in MOVEMENTS or step.op == "leaf" for step in _trained([term]))


class Constants:
    """From `(params, stats)` to the values of named terms."""

    def __init__(self, model: Model, terms: Mapping[str, Term]) -> None:
        self._model = model
        self._moved = {name: term for name, term in terms.items() if _only_moves(term)}
        self._computed = {name: term for name, term in terms.items() if name not in self._moved}
        self._leaves, self._operands = (
            [leaf for leaf in _trained(list(group.values())) if leaf.op == "leaf"]
            for group in (terms, self._computed)
        )

    def __call__(self, params: Any, stats: Any) -> dict[str, Array]:
        real = self._model.gather(params, stats)
        given = {leaf: jnp.asarray(real[leaf["index"]], np.float32) for leaf in self._leaves}
        values = evaluate(list(self._moved.values()), given, jnp, np.float32)
        if self._computed:
            values += reproducible(self._compute, *(given[leaf] for leaf in self._operands))
        terms = (self._moved | self._computed).items()
        return {
            name: jnp.asarray(value, term.dtype) for (name, term), value in zip(terms, values, strict=True)
        }

    def _compute(self, *operands: Array) -> list[Array]:
        given, real = dict(zip(self._operands, operands, strict=True)), operands[0].dtype
        return [jnp.asarray(x, real) for x in evaluate(list(self._computed.values()), given, jnp, real)]
