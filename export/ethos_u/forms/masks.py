"""Masks between the CPU and an Ethos-U85. True is 1 on the CPU, and all ones on the NPU.

Vela converts only at the model's inputs and outputs, and there for every reader, wherever that runs.
"""

from collections.abc import Collection, Sequence

import numpy as np

from qjax.graph import Graph, Node, Tensor
from qjax.graph.builder import Builder, swapped

FAULT = "true is 1 on the CPU and all ones on the NPU, and Vela would hand this layer the other"
_BYTE = Tensor("", (), np.dtype(np.int8), 1.0)


def misread(graph: Graph, node: Node, on_cpu: Collection[Node]) -> list[Tensor]:
    """The node's masks that would hold the other processor's value for true."""
    if node not in on_cpu and node.op == "CAST":
        return []  # it keeps the lowest bit

    def holds_ones(mask: Tensor) -> bool:
        return mask in graph.outputs or graph.producers.get(mask) in on_cpu

    masks = [t for t in dict.fromkeys(node.inputs) if t and t.dtype == bool and t.data is None]
    return [mask for mask in masks if holds_ones(mask) != (node in on_cpu)]


def converting(nodes: Sequence[Node], masks: Sequence[Tensor], for_cpu: bool) -> list[Node]:
    """The nodes, behind others with which the NPU converts those masks."""
    b = Builder(nodes[-1].name, nodes[-1].source)

    def convert(mask: Tensor) -> Tensor:
        if for_cpu:  # Vela would turn a constant of type bool into all ones.
            return b.binary("LOGICAL_AND", mask, b.number(1, _BYTE))
        return b.op("CAST", [b.op("CAST", [mask], mask.shape, like=_BYTE)], mask.shape, like=mask)

    converted = {mask: convert(mask) for mask in masks}
    return [*b.nodes, *(swapped(node, converted) for node in nodes)]
