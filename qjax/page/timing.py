"""The few layers that take the most time, and why."""

import dataclasses

import numpy as np

from qjax.export.ethos_u.cost import Estimate, LayerCost
from qjax.graph import Graph, Node
from qjax.net.formats import weights_of

SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Slow:
    index: int
    cost: str
    reason: str


def slowest_layers(graph: Graph, estimate: Estimate) -> list[Slow]:
    total = sum(layer.cycles for layer in estimate.layers)
    slowest = sorted((layer for layer in estimate.layers if layer.cycles), key=lambda layer: -layer.cycles)
    best_rate = max((layer.macs / layer.cycles for layer in slowest), default=0)
    return [
        Slow(
            one.index,
            f"{one.cycles / total:.1%} of the cycles",
            _reason(graph.nodes[one.index], one, best_rate),
        )
        for one in slowest[:SHOWN]
    ]


def _reason(node: Node, layer: LayerCost, best_rate: float) -> str:
    weights = weights_of(node)
    if node.output.dtype == np.int16:
        return "It runs in int16, at half the speed or less."
    if weights is None:
        return f"It has no weights, so its time follows its size: {node.output.size:,} results."
    if layer.flash > layer.cycles / 4:
        return f"It waits for its {layer.flash:,} bytes of weights."
    rate = f"{layer.macs / layer.cycles:.3g} products a cycle"
    if node.operator.is_depthwise:
        return f"A depthwise layer uses few of the multipliers: {rate}."
    if (channels := node.inputs[weights[0]].shape[-1]) < 8:
        return f"With {channels} input channel(s) it leaves multipliers idle: {rate}."
    if layer.macs / layer.cycles < best_rate / 2:
        return f"It leaves multipliers idle: {rate}, where the best layer has {best_rate:.3g}."
    return f"It has {layer.macs:,} products to compute, at {rate}."
