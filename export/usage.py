"""Holds a model to the budgets of an Ethos-U's board, for `check`, `compile` and the report page."""

import dataclasses
import warnings

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Graph
from qjax.net import Net
from qjax.targets import Finding, Report
from qjax.targets.advice import Advice, grouped, summary
from qjax.targets.budgets import Usage, needs_dram, over_budget
from qjax.targets.ethos_u.compiled import compiled_for
from qjax.text import printable

from .advice.search import advise, figures_of
from .ethos_u import budgets, cost
from .ethos_u.compiled import CompiledFile
from .ethos_u.footprint import footprint_of_compiled_graph
from .options import VelaOptions

_FROM_THE_SOURCE = "check the model that it was compiled from, to see what would meet the budget"
_NOT_ASKED = "`qjax.check` lists what would meet the budget, unless `advice` is False"


def held_to_budgets(report: Report, graph: Graph, net: Net | None, advice: bool) -> Report:
    """Of a compiled file as it is; of any other graph, as `compile` would write it."""
    try:
        if compiled_for(graph):
            usage = Usage(footprint_of_compiled_graph(graph, report.target.board))
            return _with_usage(report, usage, [], _FROM_THE_SOURCE)
        estimate = cost.estimate(graph, report.target)
    except QjaxError as error:
        if report.ok:
            raise
        message = " ".join(f"its memory cannot be estimated, so the budgets cannot be held: {error}".split())
        unknown = Finding("", "budget.unknown", message, fix="mend the other violations first")
        return dataclasses.replace(report, violations=[*report.violations, unknown])
    if not advice:
        return _with_usage(report, _usage(estimate), [], _NOT_ASKED)
    return with_estimate(report, estimate, net, {})


def with_estimate(
    report: Report, estimate: cost.Estimate, net: Net | None, options: VelaOptions, verify: bool = True
) -> Report:
    """The report with each budget that `estimate` exceeds, and with what would meet those."""
    advice = advise(estimate, report.target, net, options, verify)
    return _with_usage(report, _usage(estimate), advice, summary(advice))


def require_fit(compiled: CompiledFile, options: VelaOptions, verify: bool) -> None:
    """Raises if the file misses a budget of its target's board, and warns if it needs DRAM besides."""
    target, options = budgets.with_options(compiled.target, options)
    limits, figures = budgets.limits(target), figures_of(compiled)
    if any(figures[name] > limit for name, limit in limits.items()):
        estimate = cost.estimate(compiled.graph, target, verify=compiled.is_revised, **options)
        lines = [finding.message for finding in over_budget(_usage(estimate), limits, "")]
        raise QjaxError(
            f"the model does not fit the board of {target}, so nothing is written"
            + "".join(f"\n  {printable(line)}" for line in lines)
            + as_lines(advise(estimate, target, None, options, verify))
        )
    if limits:
        for finding in needs_dram(compiled.footprint):
            warnings.warn(f"the model fits its budgets, but {finding.message}", QjaxWarning, stacklevel=3)


def as_lines(advice: list[Advice]) -> str:
    """For the end of an error's message."""
    lines = [] if advice else [f"fix: {summary(advice)}"]
    for heading, listed in grouped(advice).items():
        lines += [f"{heading}:", *(f"  {line}" for one in listed for line in one.lines())]
    return "".join(f"\n  {printable(line)}" for line in lines)


def _usage(estimate: cost.Estimate) -> Usage:
    largest = sorted((layer for layer in estimate.layers if layer.flash), key=lambda layer: -layer.flash)
    slowest = sorted((layer for layer in estimate.layers if layer.cycles), key=lambda layer: -layer.cycles)
    return Usage(estimate.footprint, estimate.peak, largest, slowest, estimate.cycles, estimate.clock_hz)


def _with_usage(report: Report, usage: Usage, advice: list[Advice], fix: str) -> Report:
    limits = budgets.limits(report.target)
    return dataclasses.replace(
        report,
        violations=[*report.violations, *over_budget(usage, limits, fix)],
        warnings=[*report.warnings, *(needs_dram(usage.footprint) if limits else [])],
        footprint=usage.footprint,
        advice=advice,
    )
