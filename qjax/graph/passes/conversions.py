"""Rewrites of a quantized graph."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ...core.operator import Scale
from ...ops.signatures import QUANTIZED_TYPES
from ..graph import Graph
from ..ir import Node, Tensor


def fuse_conversions(graph: Graph, only: Callable[[Node], bool] = lambda node: True) -> Graph:
    """The graph with each float operator between DEQUANTIZE and QUANTIZE replaced by its integer form.

    An NPU can run that form. It rounds as the integer kernel does, so a result may move by a step, which
    is why loading a file does not do this. An operator is left alone if another reads its float result,
    or if it has no integer form for the types and scales around it, or if `only` refuses that form.

    ```python
    graph = qjax.graph.fuse_conversions(qjax.export.load("model.tflite"))
    ```

    Args:
        graph: A quantized graph.
        only: Is shown each integer form, and says whether to take it.
    """
    fused = {}
    for node in graph.nodes:
        if node.op == "QUANTIZE" and (replacement := _integer_form(graph, node)) and only(replacement):
            fused[node] = replacement
    replaced = {graph.producers[quantize.inputs[0]] for quantize in fused}
    nodes = [fused.get(node, node) for node in graph.nodes if node not in replaced]
    orphans = {tensor for node in replaced for tensor in node.inputs}
    orphans -= {*graph.outputs, *(tensor for node in nodes for tensor in node.inputs)}
    return graph.replace(nodes=[n for n in nodes if n.op != "DEQUANTIZE" or n.output not in orphans])


def _integer_form(graph: Graph, quantize: Node) -> Node | None:
    real, result = quantize.inputs[0], quantize.output
    node = graph.producers.get(real)
    if node is None or real in graph.outputs or graph.consumers[real] != [quantize]:
        return None
    operator = node.operator
    if result.dtype.name not in QUANTIZED_TYPES or result.dtype.name not in operator.signatures:
        return None
    if operator.weights is not None or operator.off_by_zero_point:
        return None
    data = {i: graph.producers.get(t) for i, t in enumerate(node.inputs) if i not in operator.static}
    sources = {i: source.inputs[0] for i, source in data.items() if source and source.op == "DEQUANTIZE"}
    if len(sources) < len(data) or not _allows(operator.scale, list(sources.values()), result):
        return None
    inputs = tuple(sources.get(i, tensor) for i, tensor in enumerate(node.inputs))
    return dataclasses.replace(node, inputs=inputs, outputs=(result,))


def _allows(rule: object, operands: list[Tensor], result: Tensor) -> bool:
    if any(t.dtype != result.dtype or t.scale is None or np.ndim(t.scale) for t in (*operands, result)):
        return False
    wanted = (result.scale, result.zero_point)
    if isinstance(rule, dict):
        return rule[result.dtype.name] == wanted
    return rule is Scale.OWN or all((t.scale, t.zero_point) == wanted for t in operands)
