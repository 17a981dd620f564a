"""The estimator of the Ethos-U targets, which `check` asks when a board has budgets."""

from qjax.graph import Graph
from qjax.targets import Target
from qjax.targets.budgets import Usage
from qjax.targets.compiled import compiled_for

from . import cost, tflite
from .footprint import footprint_of_vendors_file


def memory_usage(graph: Graph, target: Target) -> Usage:
    """Of a compiled file as it is; of any other graph, as `compile` would write it."""
    if accelerators := compiled_for(graph):
        accelerator = accelerators[0] if accelerators[0].startswith("ethos-") else str(target.accelerator)
        return Usage(footprint_of_vendors_file(tflite.write(graph), accelerator, target.board))
    estimate = cost.estimate(graph, target)
    largest = sorted((layer for layer in estimate.layers if layer.flash), key=lambda layer: -layer.flash)
    return Usage(estimate.footprint, estimate.peak, largest)
