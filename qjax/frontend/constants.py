"""The graph's constants, as values now and as functions of the parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..fixedpoint.scales import Array
from ..primitive import reproducible
from .builder import Builder
from .lower_linear import WEIGHTED
from .meanings import MOVEMENTS
from .models import MEANS, VARIANCES, Model
from .recognised import Normalisation
from .terms import Term, evaluate, full, ordered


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


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The running statistics of a model's BatchNorms."""

    model: Model

    @property
    def layers(self) -> dict[int, object]:
        """The layer of each leaf that does not train."""
        return {index: self.model.leaves[index].path[:-1] for index in jax.tree.leaves(self.model.stats)}

    def normalisations(self, b: Builder, names: Mapping[Any, Sequence[Any]]) -> list[Normalisation]:
        """`names` gives the names of each draft's operands."""
        paths = {index: path for path, index in jax.tree.leaves_with_path(self.model.stats)}
        found = []
        for draft, term, before in b.folds:
            at, axis, bias_at = WEIGHTED[draft.op]
            channels = before[at].shape[axis]
            used = [{i for i in arg.leaves if i in paths} for arg in term.args[1:]]
            if not used or len(used[0]) != 1 or len(used[1] - used[0]) != 1:
                continue
            (variance,), (mean,) = used[0], used[1] - used[0]
            leaves = self.model.leaves[mean], self.model.leaves[variance]
            swapped = leaves[0].path[-1] in VARIANCES or leaves[1].path[-1] in MEANS
            if swapped or any(leaf.value.size != channels for leaf in leaves):
                continue
            unfolded, folded = (
                Constants(
                    self.model,
                    {names[draft][i]: operands[i] or full(0, (channels,)) for i in (at, bias_at)},
                )
                for operands in (before, draft.operands)
            )
            momentum = float(leaves[0].momentum)
            found.append(
                Normalisation(draft.output.name, paths[mean], paths[variance], momentum, unfolded, folded)
            )
        return found
