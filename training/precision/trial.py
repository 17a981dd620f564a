"""One choice of formats, calibrated and measured for real."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import numpy as np

from qjax.net.net import Net
from qjax.typing import Params

from ..analysis.evaluation import evaluate
from ..analysis.scores import Evaluation
from .candidates import Candidates, Wide, Widths, vela_estimate

if TYPE_CHECKING:
    from qjax.export import Estimate


@dataclasses.dataclass(frozen=True, repr=False)
class Precision:
    """What `search_precision` chose. `weights` and `activations` are arguments for `qjax.trace`.

    ```python
    net = qjax.trace(model, x, weights=best.weights, activations=best.activations)
    ```

    That net takes `params`, which also hold whatever calibration decided, and gives the same integers.
    """

    net: Net
    params: Params
    """Calibrated for `net`."""
    weights: dict[str, str]
    activations: dict[str, str]
    estimate: "Estimate"
    """Vela's figures for `net.freeze(params)`."""
    error: float
    """The squared error of the integer outputs on the data, as a share of the float outputs' mean square."""
    evaluation: Evaluation
    """What `evaluate` gives on the data."""

    def __repr__(self) -> str:
        cost, decided = self.estimate, len(self.net.plan.formats.decisions)
        lines = [
            f"{cost.file_size:,} bytes of flash, {cost.sram:,} bytes of SRAM and {cost.cycles:,} cycles on "
            f"{cost.target}",
            repr(self.evaluation),
            f"weights={self.weights}",
            f"activations={self.activations}",
        ]
        return "\n".join(
            [*lines, f"and {decided} decision(s) of calibration's, in `params`"] if decided else lines
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """Each of its parts is computed when it is first needed."""

    candidates: Candidates
    widths: Widths
    wide: Wide

    @functools.cached_property
    def net(self) -> Net:
        return self.candidates.net(self.widths, self.wide)

    @functools.cached_property
    def params(self) -> Params:
        return self.candidates.calibrated(self.net)

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return evaluate(self.net, self.params, self.candidates.batches)

    @functools.cached_property
    def estimate(self) -> "Estimate":
        return vela_estimate(self.net.freeze(self.params), self.net.target)

    @property
    def fits(self) -> bool:
        budget = self.candidates.problem.budget
        return not (budget.limits and budget.exceeded(self.estimate))

    def result(self) -> Precision:
        arguments = self.candidates.arguments(self.widths, self.wide)
        return Precision(self.net, self.params, *arguments, self.estimate, self._error(), self.evaluation)

    def _error(self) -> float:
        sums = np.zeros((self.net.source.out_tree.num_leaves, 2))
        for batch in self.candidates.batches:
            sides = (
                jax.tree.leaves(run(self.params, *batch)) for run in (self.net.apply, self.net.apply_float)
            )
            for row, *pair in zip(sums, *sides, strict=True):
                found, wanted = (np.asarray(x, np.float64)[np.isfinite(pair[1])] for x in pair)
                row += np.square(found - wanted).sum(), np.square(wanted).sum()
        return float(np.mean(sums[:, 0] / (sums[:, 1] + 1e-30)))


def first_that_fits(candidates: Candidates, widths: list[Widths], wide: Wide) -> Trial:
    """The first of these whose calibrated integers fit the budget, or else the last. A failure doubles the stride."""
    for position in sorted({min(2**n - 1, len(widths) - 1) for n in range(len(widths) + 1)}):
        if (trial := Trial(candidates, widths[position], wide)).fits:
            break
    return trial
