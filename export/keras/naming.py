"""Gives a graph the names that its Keras file has."""

import dataclasses
from collections.abc import Collection, Sequence

from qjax.frontend import Recognised
from qjax.graph import Graph, Node
from qjax.graph.names import Names


def named(
    traced: Recognised, inputs: Sequence[str], outputs: Sequence[str], layers: Collection[str]
) -> Graph:
    """A tensor is named after the layer whose result it holds, and a node with weights after theirs.

    So a convolution keeps its name, and its result has that of the activation which is fused into it.

    Args:
        traced: The model. The state of a streaming one follows its own inputs and outputs.
        inputs: The names of its own inputs.
        outputs: The names of its own outputs.
        layers: The paths of all its layers.
    """
    graph = traced.graph
    # The two outermost scopes are the call that qjax makes, and the model itself.
    results = {name: "/".join(scopes.split("/")[2:]) for name, scopes in traced.layer_results.items()}
    held = {t: results[t.name] for t in graph.producers if results.get(t.name) in layers}
    taken = {node.name for node in graph.nodes}

    def with_layer_name(node: Node) -> Node:
        layer = held.get(node.output, node.name)
        keeps_name = node.name in layers or layer in taken
        return dataclasses.replace(node, name=node.name if keeps_name else layer, source=None)

    wanted = dict(zip(graph.inputs, inputs, strict=False))
    wanted.update(zip(graph.outputs, outputs, strict=False))
    for tensor in (*held, *graph.tensors):
        wanted.setdefault(tensor, held.get(tensor, tensor.name))
    names = Names(reserved=wanted.values(), first=1)
    tensors = {
        tensor: dataclasses.replace(tensor, name=names.unique(name)) for tensor, name in wanted.items()
    }
    return graph.replace(nodes=[*map(with_layer_name, graph.nodes)]).with_tensors(tensors)
