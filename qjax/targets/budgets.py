"""Holds a model to a board's memory, by the estimate of the target's compiler."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from ..errors import QjaxError
from ..graph import Graph
from .definition import Target
from .report import Finding

NAMED_LAYERS = 4


def over_budget(graph: Graph, target: Target, has_violations: bool) -> list[Finding]:
    """A violation for each budget that the model exceeds, which names the layers that take the most."""
    if target.estimator is None or (target.sram is None and target.flash is None):
        return []
    try:
        estimate = pkgutil.resolve_name(target.estimator)
    except (ImportError, AttributeError, ValueError) as error:
        raise QjaxError(
            f"the estimator of {target}, {target.estimator}, cannot be loaded: {error}"
        ) from error
    try:
        cost = estimate(graph, target)
    except QjaxError as error:
        if not has_violations:
            raise
        message = f"its memory cannot be estimated, so the budgets cannot be held: {error}"
        return [
            Finding("", "budget.unknown", " ".join(message.split()), fix="mend the other violations first")
        ]
    findings = []
    if target.sram is not None and cost.sram > target.sram:
        fix = "use a smaller input, fewer channels or an earlier stride in those layers"
        findings.append(_exceeded("SRAM", cost.sram, target.sram, "at the peak", cost.peak, fix))
    if target.flash is not None and cost.file_size > target.flash:
        largest = sorted((layer for layer in cost.layers if layer.flash), key=lambda layer: -layer.flash)
        fix = 'use fewer channels, or fewer bits for those layers, as in weights="int4"'
        findings.append(_exceeded("flash", cost.file_size, target.flash, "the largest", largest, fix))
    return findings


def _exceeded(memory: str, found: int, budget: int, which: str, layers: Sequence[Any], fix: str) -> Finding:
    message = f"{memory} is an estimated {found} bytes, and must be at most {budget}"
    if not layers:
        return Finding("", f"budget.{memory.lower()}", message, fix=fix)
    named = layers if memory == "SRAM" else layers[:NAMED_LAYERS]
    message += f"; {which}: {', '.join(f'{layer.name} ({layer.op})' for layer in named)}"
    return Finding(layers[0].op, f"budget.{memory.lower()}", message, layers[0].source, fix, layers[0].name)
