"""Passes on shapes: filling in those that a file leaves open, and folding the arithmetic on them."""

import dataclasses

from ...core.operator import Family
from ...errors import QjaxError
from ...ops.registry import OPERATORS
from ..abstract import result_shapes
from ..blame import blaming
from ..folding import after_folding, can_fold, fold, with_constants
from ..graph import Graph
from ..ir import Node, Tensor


def fold_shapes(graph: Graph) -> Graph:
    """The same function, with constants in place of its shape arithmetic."""
    outputs = [graph.folded.get(tensor, tensor) for tensor in graph.outputs]
    return graph.replace(nodes=after_folding(graph.nodes, graph.folded), outputs=outputs)


def _has_open_result(node: Node) -> bool:
    """Converters store an unknown size as 1 with -1 in the signature, and an unknown rank as no axes."""
    # A convolution passes axis 0 on, and is slow to trace.
    first = 1 if node.operator.family is Family.CONVOLUTION and not node.operator.is_transposed else 0
    return any(not tensor.shape or -1 in (tensor.shape_signature or ())[first:] for tensor in node.outputs)


def with_inferred_shapes(graph: Graph) -> Graph:
    """The graph, with the shapes that follow from its inputs' wherever it leaves them open."""
    if not any(map(_has_open_result, graph.nodes)):
        return graph
    changed: dict[Tensor, Tensor] = {}
    folded: dict[Tensor, Tensor] = {}
    for node in filter(lambda node: node.op in OPERATORS, graph.nodes):
        stale = _has_open_result(node) or not changed.keys().isdisjoint(node.inputs)
        node = dataclasses.replace(node, inputs=tuple(folded.get(t, changed.get(t, t)) for t in node.inputs))
        try:
            if stale:
                with blaming(node):
                    shapes = result_shapes(with_constants(node, {}), graph.arithmetic, stated=False)
                pairs = zip(node.outputs, shapes, strict=False)
                changed.update({t: dataclasses.replace(t, shape=s) for t, s in pairs if s != t.shape})
            settled = dataclasses.replace(node, outputs=tuple(changed.get(t, t) for t in node.outputs))
            if can_fold(settled, {}):
                folded.update(zip(node.outputs, fold(settled, graph.arithmetic).values(), strict=False))
        except QjaxError:
            continue  # The stated shapes stay, and `verify` reports the node if they are wrong.
    return graph.with_tensors(changed)
