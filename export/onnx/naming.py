"""Gives a graph the names that its ONNX file has."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from qjax.frontend.stepwise import Assembled
from qjax.graph import Graph, Node
from qjax.graph.names import Names


def named(
    assembled: Assembled, outputs: Sequence[str], constants: Mapping[str, Sequence[tuple[str, int]]]
) -> Graph:
    """A layer is named after its ONNX node, its result after the value that it holds, and weights as they were.

    `constants` has the name and the size of each constant that an ONNX node reads.
    """
    graph, layers = assembled.graph, _layer_names(assembled.graph.nodes)
    wanted = {tensor: tensor.name for tensor in graph.inputs} | dict(zip(graph.outputs, outputs, strict=True))
    for name, tensor in assembled.holders.items():
        if name not in outputs:
            wanted.setdefault(tensor, name)
    for node in graph.nodes:
        unused = list(constants.get(str(node.source), ()))
        for tensor in filter(None, node.inputs):
            if tensor.data is not None and tensor not in wanted:
                own = next(
                    (entry for entry in unused if entry[1] == tensor.size and tensor.dtype.kind == "f"), None
                )
                wanted[tensor] = own[0] if own else f"{layers[node]}/{tensor.name.rpartition('/')[2]}"
                unused = [entry for entry in unused if entry is not own]
        wanted.setdefault(node.output, layers[node])
    names = Names(reserved=wanted.values(), first=1)
    renamed = {
        tensor: dataclasses.replace(tensor, name=names.unique(name)) for tensor, name in wanted.items()
    }
    nodes = [dataclasses.replace(node, name=layers[node], source=None) for node in graph.nodes]
    return graph.replace(nodes=nodes).with_tensors(renamed)


def _layer_names(nodes: Sequence[Node]) -> dict[Node, str]:
    """Of the nodes that one ONNX node became, the one that does the work has its name, and the rest lie below it."""
    by_source = collections.defaultdict(list)
    for node in nodes:
        by_source[str(node.source)].append(node)
    names = Names(taken=by_source, first=1)
    layers: dict[Node, str] = {}
    for source, own in by_source.items():
        with_weights = [node for node in own if node.operator.weights]
        computing = [node for node in own if not node.operator.keeps_scale]
        main = (with_weights[:1] or computing or [node for node in own if node.op != "RESHAPE"] or own)[-1]
        layers |= {
            node: source if node is main else names.unique(f"{source}/{node.op.lower()}") for node in own
        }
    return layers
