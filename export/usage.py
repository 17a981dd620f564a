"""The estimator of the Ethos-U targets, which `check` asks when a board has budgets."""

from qjax.graph import Graph
from qjax.targets import Target
from qjax.targets.budgets import Usage
from qjax.targets.ethos_u.compiled import compiled_for

from .ethos_u import cost
from .ethos_u.footprint import footprint_of_compiled_graph


def memory_usage(graph: Graph, target: Target) -> Usage:
    """Of a compiled file as it is; of any other graph, as `compile` would write it."""
    if compiled_for(graph):
        return Usage(footprint_of_compiled_graph(graph, target.board))
    estimate = cost.estimate(graph, target)
    largest = sorted((layer for layer in estimate.layers if layer.flash), key=lambda layer: -layer.flash)
    return Usage(estimate.footprint, estimate.peak, largest)
