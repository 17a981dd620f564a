"""The float operators by which a file takes and gives values in their own units. They are meant for the CPU."""

from collections.abc import Iterable

from ..core.operator import Family
from ..graph import Graph, Node

_KEY = "qjax_float_boundary"
"""Of the file's metadata, which lists the names of those operators' results."""


def with_float_boundary(graph: Graph, nodes: Iterable[Node]) -> Graph:
    results = [node.output for node in nodes]
    # An output may be renamed later, so its position is listed too.
    places = [f"output {position}" for position, tensor in enumerate(graph.outputs) if tensor in results]
    names = "\0".join([*(tensor.name for tensor in results), *places])
    return graph.replace(metadata={**graph.metadata, _KEY: names.encode()}) if names else graph


def float_boundary(graph: Graph) -> list[int]:
    """The positions of those operators, and of the conversions between them and the integers."""
    listed = filter(None, graph.metadata.get(_KEY, b"").decode(errors="replace").split("\0"))
    # Vela adds a suffix to the name of a tensor that passes between the CPU and the NPU.
    names = {name + suffix for name in listed for suffix in ("", "_cpu")}
    names |= {tensor.name for position, tensor in enumerate(graph.outputs) if f"output {position}" in names}
    marked = {
        node
        for node in graph.nodes
        if node.outputs and node.output.name in names and node.output.dtype.kind == "f"
    }
    floats = {tensor for node in marked for tensor in node.tensors if tensor.dtype.kind == "f"}

    def converts(node: Node) -> bool:
        return node.operator.family is Family.CONVERSION and not floats.isdisjoint(node.tensors)

    return [index for index, node in enumerate(graph.nodes) if node in marked or converts(node)]
