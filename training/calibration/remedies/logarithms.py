"""Finds logarithms whose argument has a wide dynamic range, as in a log-mel front end."""

import math

import numpy as np

from qjax.net.formats import Decision
from qjax.net.plan.stages import RATIO, STAGED, argument_of

from ..attempt import Attempt, Chunks
from .remedy import Remedy
from .widening import widened

MOST_STAGES = 6
"""They cover 90 dB of power, which is all that a 16-bit amplitude has."""
QUIETEST = 0.001
"""The share of the values that may lie below the last stage."""
ROOM = 2.0


def remedies(attempt: Attempt, sample: Chunks) -> list[Remedy]:
    net, graph = attempt.net, attempt.net.source.graph
    logarithms = [node for node in graph.nodes if node.op == "LOG" and net.plan.formats.leaves_open(node)]
    if not logarithms:
        return []
    values = attempt.seen.values({node.inputs[0].name for node in logarithms}, sample)
    decisions, staged = [], []
    for node in logarithms:
        argument = values.get(node.inputs[0].name, np.zeros(0))
        positive = argument[np.isfinite(argument) & (argument > 0)]
        is_open = all(map(net.plan.formats.leaves_open, argument_of(graph, node).nodes))
        if positive.size and is_open:
            top = ROOM * float(positive.max())
            count = min(math.ceil(math.log(top / np.quantile(positive, QUIETEST), RATIO)), MOST_STAGES)
            if count > 1:
                decisions.append(Decision(STAGED, node.output.name, f"{top:.3g}_{count}".replace("+", "")))
                staged.append(node)
    if not staged:
        return []
    description = f"the logarithm {staged[0].name} in stages, and int16 for all before it"
    before = graph.replace(outputs=[node.inputs[0] for node in staged]).without_unused()
    return [Remedy(description, (*decisions, *widened(net, before.nodes)))]
