"""The names of a file's inputs and outputs."""

from collections.abc import Iterable
from typing import NamedTuple

from qjax.graph import Graph
from qjax.graph.names import Names


class PortNames(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    state: list[str]
    next_state: list[str]


def port_names(graph: Graph) -> PortNames:
    """The graph's own names, made distinct from each other and from those that a builder makes up."""
    names = Names(first=1)

    def distinct(wanted: Iterable[str]) -> list[str]:
        printable = ("".join(c if c.isprintable() else "_" for c in name) or "tensor" for name in wanted)
        return [names.unique(name.replace("qjax/", "qjax_")) for name in printable]

    return PortNames(
        distinct(tensor.name for tensor in graph.inputs),
        distinct(tensor.name for tensor in graph.outputs),
        distinct(f"state/{key}" for key in graph.memory.tensors),
        distinct(f"next_state/{key}" for key in graph.memory.tensors),
    )
