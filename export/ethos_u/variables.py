"""Resource variables that Vela has moved into the arena, as it does for an Ethos-U85.

The file then has no handle for them. Each `ethos-u` operator lists a variable among its operands where it reads
it, and among its results where it writes it, as plain tensors with the same name and address.
"""

import collections
import dataclasses
import re

from qjax.graph import Graph, Node, Tensor
from qjax.targets.ethos_u.compiled import ETHOS_U

_NAME = re.compile(r"(\d{1,4}):(.*)", re.DOTALL)
"""The length of the container's name, a colon, the container's name, and the variable's own."""


class ArenaVariables:
    """Those that a compiled graph reads. `graph` has one variable tensor for each, under its own name."""

    def __init__(self, compiled: Graph) -> None:
        self._by_place: dict[tuple[str, int | None], Tensor] = {}
        for tensor in filter(None, (t for node in _streams(compiled) for t in node.inputs[4:])):
            is_given = tensor in compiled.producers or tensor in compiled.inputs
            if not is_given and (name := _variable_name(tensor)) is not None:
                variable = dataclasses.replace(tensor, name=name, variable=True)
                self._by_place.setdefault((tensor.name, tensor.offset), variable)
        self.tensors = list(self._by_place.values())
        replacements = {t: variable for t in compiled.tensors if (variable := self.find(t))}
        self.graph = compiled.with_tensors(replacements) if replacements else compiled

    def find(self, tensor: Tensor) -> Tensor | None:
        """The variable that a tensor of any subgraph stands for."""
        return self._by_place.get((tensor.name, tensor.offset))

    def written_by(self, subgraph: Graph) -> list[Tensor]:
        return [tensor for node in _streams(subgraph) for tensor in node.outputs if self.find(tensor)]


def misplaced(compiled: Graph) -> list[str]:
    """The variables that have several addresses. Vela plans each subgraph alone, that of a CALL_ONCE too."""
    addresses = collections.defaultdict(set)
    for node in (node for graph in (compiled, *compiled.subgraphs) for node in _streams(graph)):
        for tensor in node.tensors:
            if (name := _variable_name(tensor)) is not None:
                addresses[name].add(tensor.offset)
    return [name for name, offsets in addresses.items() if len(offsets) > 1]


def _streams(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == ETHOS_U]


def _variable_name(tensor: Tensor) -> str | None:
    match = _NAME.fullmatch(tensor.name)
    if not match or tensor.offset is None or tensor.data is not None or tensor.variable:
        return None
    return match[2][int(match[1]) :]
