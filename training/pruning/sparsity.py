"""How much of a layer is removed, and which weights may go."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Literal

import numpy as np

from qjax.errors import QjaxError
from qjax.net.formats import Patterns
from qjax.net.zeros import KEPT_IN_GROUP, in_groups

TWO_OF_FOUR, DENSE = "2:4", "dense"
Sparsity = float | Literal["2:4", "dense"]


def parse(sparsity: Sparsity | Mapping[str, Sparsity]) -> Patterns:
    """With each sparsity as text. A layer that no pattern names has 0."""
    given = dict(sparsity) if isinstance(sparsity, Mapping) else {"*": sparsity}
    if not given:
        raise QjaxError("`sparsity` names no layer: give a mapping such as {'*': '2:4', 'head': 0}")
    texts = {}
    for pattern, amount in given.items():
        if not isinstance(pattern, str):
            raise QjaxError(f"a pattern in `sparsity` is {pattern!r}, and must be text such as 'head/*'")
        texts[pattern] = _as_text(amount, f"`sparsity[{pattern!r}]`" if len(given) > 1 else "`sparsity`")
    return Patterns("sparsity", texts.pop("*", "0.0"), texts)


def _as_text(amount: object, place: str) -> str:
    if isinstance(amount, str) and amount in (TWO_OF_FOUR, DENSE):
        return amount
    # A schedule of Optax's gives an array.
    number = np.asarray(amount).item() if getattr(amount, "shape", None) == () else amount
    if isinstance(number, numbers.Real) and not isinstance(number, bool) and 0 <= float(number) < 1:
        return str(round(abs(float(number)), 6))
    raise QjaxError(
        f"{place} is {amount!r}, and must be '2:4', the fraction of the weights to remove (from 0 to below 1), "
        "or 'dense' to let zeros train again"
    )


def removes_weights(sparsity: str) -> bool:
    return sparsity == TWO_OF_FOUR or (sparsity != DENSE and float(sparsity) > 0)


@dataclasses.dataclass(frozen=True)
class Selection:
    """Picks the weights of one layer that go. Arrays have the layout of the exported weights."""

    sparsity: str
    own: np.ndarray
    """The weights that are the model's. The others are zeros that a rewrite or the model's code put there."""
    free: np.ndarray
    """Those of them that are not removed yet."""

    @property
    def count(self) -> int:
        """How many more must go."""
        if self.sparsity == TWO_OF_FOUR:
            return int(np.maximum(in_groups(self.free).sum(axis=-1) - KEPT_IN_GROUP, 0).sum())
        total = int(np.count_nonzero(self.own))
        kept = max(total - math.ceil(round(float(self.sparsity) * total, 6)), 1)
        return max(int(np.count_nonzero(self.free)) - kept, 0)

    def kept(self, scores: np.ndarray, count: int) -> np.ndarray:
        """What remains when the `count` weights with the lowest scores have gone, of those that may."""
        may_go = self.free & ~self._best_of_groups(scores) if self.sparsity == TWO_OF_FOUR else self.free
        candidates, kept = np.flatnonzero(may_go), self.free.copy()
        if count:
            kept.flat[candidates[np.argpartition(scores.flat[candidates], count - 1)[:count]]] = False
        return kept

    def _best_of_groups(self, scores: np.ndarray) -> np.ndarray:
        groups = in_groups(np.where(self.free, scores + np.finfo(np.float32).tiny, 0))
        best = np.zeros(groups.shape, bool)
        np.put_along_axis(best, np.argsort(groups, axis=-1)[..., -KEPT_IN_GROUP:], True, axis=-1)
        return best.reshape(*scores.shape[:-1], -1)[..., : scores.shape[-1]]
