"""The cheapest formats that are accurate enough.

Wider activations cost time and SRAM, so it takes the fewest that will do. Then it narrows the weights as far as
the floor allows. Expected errors only order the choices: each verdict is on a calibrated net.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from qjax.errors import QjaxError
from qjax.graph.builder import replaced
from qjax.net.net import Net
from qjax.typing import Params, PyTree

from ..analysis.evaluation import evaluate
from ..analysis.scores import Evaluation
from .candidates import REFILLS, Candidates, Wide, Widths, changed_layer
from .trial import Trial, first_that_fits

Accept = Callable[[Net, Params], bool]
T = TypeVar("T")


class Floor:
    """The user's test of accuracy. It remembers the best figure that it has seen."""

    def __init__(self, min_db: float | None, accept: Accept | None) -> None:
        is_number = isinstance(min_db, numbers.Real) and not isinstance(min_db, bool)
        if min_db is not None and not (is_number and math.isfinite(min_db)):
            raise QjaxError(f"`min_db` is {min_db!r}, and must be a finite number of decibels, such as 30")
        if accept is not None and not callable(accept):
            raise QjaxError(f"`accept` is {accept!r}, and must be a function of a net and its `params`")
        self._min_db, self._accept = min_db, accept
        self.all_batches: Iterable[PyTree] | None = None
        """The data, if the search keeps only a sample of it and it can be read again."""
        self.best: Evaluation | None = None

    def is_met(self, trial: Trial) -> bool:
        if self._min_db is not None and not self._reaches(trial, self._min_db):
            return False
        if self._accept is None:
            return True
        verdict = self._accept(trial.net, trial.params)
        if np.shape(verdict) or np.asarray(verdict).dtype != bool:
            raise QjaxError(f"`accept` must return True or False, and returned {verdict!r:.60}")
        if not verdict:
            self._note(trial.evaluation)
        return bool(verdict)

    def _reaches(self, trial: Trial, min_db: float) -> bool:
        found = trial.evaluation
        if found.db >= min_db and self.all_batches is not None:
            found = evaluate(trial.net, trial.params, self.all_batches)
        self._note(found)
        return found.db >= min_db

    def _note(self, found: Evaluation) -> None:
        if self.best is None or found.db > self.best.db:
            self.best = found

    def __str__(self) -> str:
        parts = [] if self._min_db is None else [f"min_db={self._min_db:g}"]
        return " and ".join(parts if self._accept is None else [*parts, "`accept`"])


def cheapest(candidates: Candidates, floor: Floor) -> Trial | None:
    """None if nothing within the budget meets the floor."""
    with tqdm(desc="search_precision", unit=" trials", disable=None, leave=False) as bar:

        def passed(trial: Trial) -> Trial | None:
            bar.update()
            return trial if floor.is_met(trial) and trial.fits else None

        def most_accurate(wide: Wide) -> Trial | None:
            is_free = candidates.fits(candidates.widest, wide)
            path = [candidates.widest] if is_free and not has_budget else candidates.path(wide)
            return passed(first_that_fits(candidates, candidates.fitting(path, wide), wide))

        has_budget = bool(candidates.problem.budget.limits)
        found = most_accurate(candidates.plainest)
        if found is None:
            sets = [wide for wide, _ in candidates.int16_sets() if candidates.is_possible(wide)]
            # Under a budget the widest activations may leave too little for the weights, so each is tried.
            tried = (most_accurate(wide) for wide in (sets if has_budget else sets[-1:]))
            if (found := next(filter(None, tried), None)) is None:
                return None
            if not has_budget:
                found = _furthest(found, sets[-2::-1], most_accurate)
        return _narrowed(found, passed)


def _narrowed(start: Trial, passed: Callable[[Trial], Trial | None]) -> Trial:
    candidates, wide = start.candidates, start.wide

    def attempt(widths: Widths) -> Trial | None:
        return passed(Trial(candidates, widths, wide))

    steps = (tuple(map(min, start.widths, widths)) for widths in candidates.path(wide))
    path = list(dict.fromkeys([start.widths, *steps]))
    found = _furthest(start, path[1:], attempt)
    # The step that failed may be a large one, with room left for some of those behind it.
    failed, later = set[int](), itertools.pairwise(path[path.index(found.widths) :])
    for number, (before, after) in enumerate(later):
        index = changed_layer(before, after)
        if len(failed) > REFILLS or number > REFILLS**2:
            break
        if (
            number
            and index not in failed
            and (narrower := attempt(replaced(found.widths, index, after[index])))
        ):
            found = narrower
        else:
            failed.add(index)
    return found


def _furthest(found: Trial, cheaper: Sequence[T], attempt: Callable[[T], Trial | None]) -> Trial:
    """By halving: the last of some ever cheaper choices that passes, or `found` if none does."""
    low, high = -1, len(cheaper)
    while low + 1 < high:
        middle = (low + high) // 2
        if trial := attempt(cheaper[middle]):
            found, low = trial, middle
        else:
            high = middle
    return found
