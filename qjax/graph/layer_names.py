"""Short names for a file's layers. Converters name a tensor after every operation that they fused into it."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from .dataflow import Dataflow
from .names import LONGEST, Names, shortened

G = TypeVar("G", bound=Dataflow)


def with_short_names(graph: G) -> G:
    """The graph with a short name of its own for each node, and the former name as the node's `alias`."""
    wanted = [shortened(node.name) or node.op.lower()[:LONGEST] for node in graph.nodes]
    names, nodes = Names(reserved=wanted, first=1), list(graph.nodes)
    # A name that is short already has first claim.
    for index in sorted(range(len(nodes)), key=lambda index: wanted[index] != nodes[index].name):
        node, name = nodes[index], names.unique(wanted[index])
        if name != node.name:
            nodes[index] = dataclasses.replace(node, name=name, alias=node.name)
    return graph.replace(nodes=nodes)


def translated(name: str, layers: Mapping[str, str]) -> str:
    """`name`, with what `layers` has for the layer that it lies in. A rewrite names its nodes `layer/part`."""
    layer = name
    while layer and layer not in layers:
        layer = layer.rpartition("/")[0]
    return layers[layer] + name[len(layer) :] if layer else name


def with_short_conversions(graph: G, original: Dataflow) -> G:
    """`graph`, in which nodes that were named after a result of `original` are named after its layer."""
    if all(node.alias is None for node in original.nodes):
        return graph
    layers = {tensor.name: node.name for node in original.nodes for tensor in node.outputs}
    layers |= {node.name: node.name for node in original.nodes}
    names = ((node, translated(node.name, layers)) for node in graph.nodes)
    return graph.replace(
        nodes=[node if name == node.name else dataclasses.replace(node, name=name) for node, name in names]
    )


def with_full_names(graph: G) -> G:
    """Undoes `with_short_names`, and leaves the short names as the aliases."""
    nodes = [
        node if node.alias is None else dataclasses.replace(node, name=node.alias, alias=node.name)
        for node in graph.nodes
    ]
    return graph.replace(nodes=nodes)
