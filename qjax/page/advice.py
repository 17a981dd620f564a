"""The few layers that cost the most, and what to try for each."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from qjax.export.ethos_u.cost import Estimate, LayerCost
from qjax.graph import Graph, Node
from qjax.net.formats import weights_of

from .noise import Noise

SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Advice:
    index: int
    cost: str
    remedy: str


def for_accuracy(graph: Graph, noise: Mapping[int, Noise]) -> list[Advice]:
    noisy = sorted((index for index in noise if noise[index].alone < math.inf), key=lambda i: noise[i].alone)
    return [
        Advice(i, f"{noise[i].alone:.1f} dB by itself", _more_accurate(graph.nodes[i], noise[i]))
        for i in noisy[:SHOWN]
    ]


def _more_accurate(node: Node, noise: Noise) -> str:
    if noise.mostly_clipping:
        return (
            f"Most of its error is from the {noise.clipped:.2%} of values that are clipped. Calibrate on data "
            'like this, or with method="minmax".'
        )
    if noise.weights < noise.alone + 6:
        position, _ = weights_of(node) or (0, 0)
        kept = f"Its weights keep {noise.weights:.0f} dB"
        if np.ndim(node.inputs[position].scale) == 0:
            return f"{kept} under one scale. Equalise the layers, or fine-tune."
        return f"{kept}. Give it wider weights, round adaptively, or fine-tune."
    if node.output.dtype == np.int16:
        return "Its values fill little of their range. Bound them with a clamp, or fine-tune."
    return (
        'Its result is rounded coarsely. Give it "int16" activations, or bound it with ReLU6 and fine-tune.'
    )


def for_time(graph: Graph, estimate: Estimate) -> list[Advice]:
    total = sum(layer.cycles for layer in estimate.layers)
    slowest = sorted((layer for layer in estimate.layers if layer.cycles), key=lambda layer: -layer.cycles)
    best_rate = max((layer.macs / layer.cycles for layer in slowest), default=0)
    advice = []
    for layer in slowest[:SHOWN]:
        remedy = _faster(graph.nodes[layer.index], layer, best_rate)
        advice.append(Advice(layer.index, f"{layer.cycles / total:.1%} of the cycles", remedy))
    return advice


def _faster(node: Node, layer: LayerCost, best_rate: float) -> str:
    weights = weights_of(node)
    if node.output.dtype == np.int16:
        return 'It runs in int16, at half the speed or less. Try "int8" activations here.'
    if weights is None:
        return "It has no weights, so its time follows its size. Apply it after pooling or a stride."
    if layer.flash > layer.cycles / 4:
        return "It waits for its weights. Narrower weights compress better; fewer channels help too."
    if node.operator.is_depthwise:
        return "A depthwise layer uses few of the multipliers. Use a smaller kernel, or stride earlier."
    if node.inputs[weights[0]].shape[-1] < 8 or layer.macs / layer.cycles < best_rate / 2:
        return (
            "It leaves multipliers idle. Use channels in multiples of 16, a larger stride or a smaller input."
        )
    return "It keeps the multipliers busy, so only less work helps: fewer channels, or a separable layer."
