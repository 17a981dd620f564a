"""The names of a file's inputs and outputs."""

from collections.abc import Iterable
from typing import NamedTuple

from qjax.graph import Graph


class PortNames(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    state: list[str]
    next_state: list[str]


def port_names(graph: Graph) -> PortNames:
    """The graph's own names, made distinct from each other and from those that a builder makes up."""
    taken: set[str] = set()

    def distinct(names: Iterable[str]) -> list[str]:
        chosen = []
        for wanted in names:
            wanted = "".join(c if c.isprintable() else "_" for c in wanted) or "tensor"
            name = wanted = wanted.replace("qjax/", "qjax_")
            while name in taken:
                name = f"{wanted}_{len(taken)}" if name == wanted else f"{name}_"
            taken.add(name)
            chosen.append(name)
        return chosen

    return PortNames(
        distinct(tensor.name for tensor in graph.inputs),
        distinct(tensor.name for tensor in graph.outputs),
        distinct(f"state/{key}" for key in graph.memory.tensors),
        distinct(f"next_state/{key}" for key in graph.memory.tensors),
    )
