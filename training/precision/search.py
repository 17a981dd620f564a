"""Mixed precision: the formats that lose the least within a budget, or that cost the least above a floor."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError, QjaxWarning
from qjax.net.formats import Formats
from qjax.net.masks import masks_of
from qjax.net.net import Net
from qjax.net.recipe import Recipe
from qjax.typing import Params, PyTree

from ..calibration.calibrate import calibrate
from ..samples import Inputs, Reservoir, checked_batches, chunks, require_net, without_padding
from .budget import Budget
from .candidates import Candidates, Problem
from .choices import traced_again
from .floor import Accept, Floor, cheapest
from .trial import Precision, Trial, first_that_fits

if TYPE_CHECKING:
    from qjax.export import Estimate

WORTHWHILE = 0.9
"""int16 must cut the error to this share, since it costs the device more in every way."""


def search_precision(
    net: Net,
    batches: Iterable[PyTree],
    min_db: float | None = None,
    accept: Accept | None = None,
    *,
    flash: int | str | None = None,
    sram: int | str | None = None,
    cycles: int | str | None = None,
    weights: Sequence[str] = ("int2", "int3", "int4", "int6", "int8"),
    activations: Sequence[str] = ("int8", "int16"),
    params: Params | None = None,
) -> Precision:
    """Choose each layer's weight width and activation type.

    ```python
    best = training.search_precision(net, batches, min_db=25)  # or flash=60_000, or both
    graph = best.net.freeze(best.params)
    ```

    With a floor on accuracy it finds the cheapest formats that meet it, within any budget. With only a budget
    it finds those with the least error.

    Args:
        net: Its own formats play no part.
        batches: Unlabelled inputs, as for `calibrate`.
        min_db: The least that `evaluate(...).db` may be on `batches`.
        accept: `accept(net, params)` says whether a calibrated candidate is accurate enough.
        flash: The most bytes for the compiled file. It may be a size such as "256K", and by default is the
            target's budget.
        sram: The same for SRAM. Vela's schedule and the activations move that, and narrow weights do not.
        cycles: The most cycles for one inference, by Vela's estimate.
        weights: The widths to choose from.
        activations: The types to choose from. An integer graph keeps its own.
        params: Search with these instead of `net.params`, and from what calibration decided for them.
    """
    require_net(net, "search_precision")
    floor = None if min_db is None and accept is None else Floor(min_db, accept)
    budget = Budget.parse(net.target, flash=flash, sram=sram, cycles=cycles)
    if floor is None and not budget.limits:
        raise QjaxError(
            "there is no budget and no floor: give `min_db` or `accept`; or `flash`, `sram` or `cycles`; or "
            "trace for a target with a budget"
        )
    widths = _offered("weights", weights, [f"int{bits}" for bits in range(2, 9)])
    types = _offered("activations", activations, ["int8", "int16"])
    if not net.target.accelerator:
        raise QjaxError(f"the search takes its costs from Vela, which does not compile for {net.target.name}")
    given = net.params if params is None else params
    model = net.model_params(given)
    with standard_promotion():
        sample, is_whole = _sampled(net, batches)
        if floor is not None and not is_whole and not isinstance(batches, Iterator):
            floor.all_batches = batches
        problem = Problem(model, masks_of(given), sample, budget, widths, [8] if net.calibrated else types)
        starts = _starts(net, problem, params)
        return (_least_error(starts) if floor is None else _cheapest(starts, floor)).result()


def _offered(argument: str, given: Sequence[str], known: list[str]) -> list[int]:
    """The bits of each format, widest first."""
    names = [given] if isinstance(given, str) else list(given)
    if not names or any(name not in known for name in names):
        raise QjaxError(f"`{argument}` is {given!r}, and must list some of {', '.join(known)}")
    return sorted({int(name.removeprefix("int")) for name in names}, reverse=True)


def _sampled(net: Net, batches: Iterable[PyTree]) -> tuple[list[tuple[Inputs, int]], bool]:
    """A bounded sample of the data, and whether that is all of it."""
    reservoir = Reservoir(net)
    seen = sum(1 for _ in reservoir.watching(chunks(net, checked_batches(net, batches))))
    return reservoir.chunks, seen == len(reservoir.chunks)


def _starts(net: Net, problem: Problem, params: Params | None) -> list[Candidates]:
    """What can fit the budget: with calibration's decisions, and then without, which only a budget can call for."""
    plain = _scheduled(net, problem)
    if not plain.can_fit(plain.plainest):
        widest = plain.estimate(plain.widest, plain.plainest)
        if problem.budget.is_beyond_weights(widest):
            raise _over_budget(plain, widest)
        if not (smallest := Trial(plain, plain.narrowest, plain.plainest)).fits:
            raise _over_budget(plain, smallest.estimate)
        return [plain]
    if not (decisions := _decided(plain.base, problem, params).decisions):
        return [plain]
    repaired = plain.with_decisions(decisions)
    if not problem.budget.limits:
        return [repaired]
    return [repaired, plain] if repaired.can_fit(repaired.plainest) else [plain]


def _scheduled(net: Net, problem: Problem) -> Candidates:
    """For the first of Vela's schedules in which some weights fit the budget, or else for the target's own."""
    formats, limits = Formats.parse("int8", None), problem.budget.limits
    plain = Candidates(traced_again(net, formats), problem)
    if "sram" not in limits or plain.fits(plain.widest, plain.plainest):
        return plain
    target = net.target
    if target.sram != limits["sram"] and "sram" in problem.budget.exceeded(
        plain.estimate(plain.widest, plain.plainest)
    ):
        # Vela gives up speed for SRAM, once the target tells it how much there is.
        target = target.replace(sram=limits["sram"])
        plain = Candidates(traced_again(net, formats, target), problem)
    if target.board.optimise is None and not plain.can_fit(plain.plainest):
        smaller = Candidates(traced_again(net, formats, target.replace(optimise="Size")), problem)
        return smaller if smaller.can_fit(smaller.plainest) else plain
    return plain


def _decided(net: Net, problem: Problem, params: Params | None) -> Formats:
    """The formats that calibration chose for `params`, or else chooses by default."""
    if 16 not in problem.types:
        return net.plan.formats
    if params is not None and (given := Recipe.of(params).formats) and given.decisions:
        return given
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", QjaxWarning
        )  # The search goes on from here, and gives its own figures.
        batches = [without_padding(net, *chunk) for chunk in problem.sample]
        return net.for_params(calibrate(net, batches, params=problem.params)).plan.formats


def _cheapest(starts: Sequence[Candidates], floor: Floor) -> Trial:
    for candidates in starts:
        if found := cheapest(candidates, floor):
            return found
    where, way_out = (
        (" within the budget", ", raise the budget") if starts[0].problem.budget.limits else ("", "")
    )
    best = "" if floor.best is None else f": the best that were tried give {floor.best}"
    raise QjaxError(
        f"no formats{where} meet {floor}{best}\n  fix: lower the floor{way_out}, or fine-tune with "
        "`training.fit`; `training.sensitivity` shows which layers lose the most"
    )


def _least_error(starts: Sequence[Candidates]) -> Trial:
    trials = []
    for candidates in starts:
        trials.append(trial := _within_budget(candidates))
        if trial.fits and trial.widths == candidates.widest:
            break  # Calibration's decisions have cost the weights nothing.
    if not (fitting := [trial for trial in trials if trial.fits]):
        raise _over_budget(trials[-1].candidates, trials[-1].estimate)
    return min(fitting, key=lambda trial: trial.evaluation.error)


def _within_budget(candidates: Candidates) -> Trial:
    """The widest weights that fit; and the use of int16 that promises the most, if that is worth its cost."""
    path = candidates.path(candidates.plainest)
    plain = candidates.fitting(path, candidates.plainest)
    found = first_that_fits(candidates, plain, candidates.plainest)
    if not found.fits or len(candidates.problem.types) == 1:
        return found
    weight_error, best = candidates.error_of(plain[0]), None
    goal = WORTHWHILE * (weight_error + candidates.activation_error)
    for wide, left in candidates.int16_sets():
        if weight_error + left < goal and candidates.is_possible(wide):
            fitting = candidates.fitting(path, wide)
            if (error := candidates.error_of(fitting[0]) + left) < goal:
                goal, best = WORTHWHILE * error, (fitting, wide)
    if best is None:
        return found
    wider = first_that_fits(candidates, *best)
    return wider if wider.fits and wider.evaluation.error < WORTHWHILE * found.evaluation.error else found


def _over_budget(candidates: Candidates, smallest: "Estimate") -> QjaxError:
    """With what would meet it, as measured from the widest weights."""
    from qjax.export.advice.search import advise  # Calibration and training need neither Vela nor LiteRT.
    from qjax.export.usage import as_lines

    problem, widest, wide = candidates.problem, candidates.widest, candidates.plainest
    tried = f"int{problem.types[-1]} activations throughout"
    if problem.budget.is_beyond_weights(smallest):
        tried = f"narrower weights would save no SRAM, and with {tried}"
    else:
        tried = f"with int{problem.widths[-1]} weights and {tried}"
    board = candidates.base.target.replace(latency=None, **problem.budget.limits)
    advice = advise(candidates.estimate(widest, wide), board, candidates.net(widest, wide), {})
    peak = ""
    if "sram" in problem.budget.exceeded(smallest) and smallest.peak:
        peak = f"; the most SRAM is in use at {smallest.peak[0].name}"
    return QjaxError(
        f"the budget cannot be met: {tried}, Vela estimates {problem.budget.describe(smallest)}{peak}"
        + as_lines(advice)
    )
