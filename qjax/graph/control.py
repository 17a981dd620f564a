"""Control flow and variables: operators that compute nothing, and that the executor carries out itself."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ..errors import QjaxError
from .blame import blaming
from .dataflow import Dataflow
from .folding import after_folding
from .ir import Node, Tensor

G = TypeVar("G", bound=Dataflow)


class Control(enum.Enum):
    """Each has its numbers of operands and results, if they are fixed, and the attributes that name subgraphs."""

    VAR_HANDLE = (0, 1), ()
    READ_VARIABLE = (1, 1), ()
    ASSIGN_VARIABLE = (2, 0), ()
    CALL_ONCE = (0, 0), ("init_subgraph_index",)
    IF = None, ("then_subgraph_index", "else_subgraph_index")
    WHILE = None, ("cond_subgraph_index", "body_subgraph_index")
    STABLEHLO_COMPOSITE = None, ("decomposition_subgraph_index",)

    def __init__(self, counts: tuple[int, int] | None, subgraph_attrs: tuple[str, ...]) -> None:
        self.counts, self.subgraph_attrs = counts, subgraph_attrs

    @property
    def accesses_variable(self) -> bool:
        return not self.subgraph_attrs


STRUCTURAL = frozenset(Control.__members__)
"""Their names."""


def control_of(node: Node) -> Control | None:
    return Control[node.op] if node.op in STRUCTURAL else None


def callees(model: G, node: Node) -> list[G]:
    """The subgraphs that a node runs."""
    control = control_of(node)
    indices = [node.attrs.get(name) for name in control.subgraph_attrs] if control else []
    if not all(index in range(1, len(model.subgraphs) + 1) for index in indices):
        raise QjaxError(f"it calls subgraphs {indices}, and the model has {len(model.subgraphs)} to call")
    return [model.subgraphs[index - 1] for index in indices if index]


def arguments(node: Node) -> tuple[Tensor, ...]:
    """The operands that a node passes to its subgraphs."""
    return node.inputs[1:] if control_of(node) is Control.IF else node.inputs


def reached(model: G, roots: Sequence[G] | None = None) -> list[G]:
    """The `roots`, by default the model's main graph, and every subgraph that they can call."""
    graphs = [model] if roots is None else list(roots)
    for graph in graphs:
        for node in filter(control_of, graph.nodes):
            with blaming(node):
                graphs += [callee for callee in dict.fromkeys(callees(model, node)) if callee not in graphs]
    return graphs


def without_uncalled(model: G, kept: Sequence[G] = ()) -> G:
    """The model without the subgraphs that neither its main graph nor those in `kept` can call."""
    used = reached(model, [model, *kept])
    old_numbers = [number for number, graph in enumerate(model.subgraphs, 1) if graph in used]
    numbers = {old: new for new, old in enumerate(old_numbers, 1)}
    subgraphs = [renumbered(model.subgraphs[old - 1], numbers) for old in old_numbers]
    return renumbered(model, numbers).replace(subgraphs=subgraphs)


def renumbered(graph: G, numbers: Mapping[int, int]) -> G:
    """The graph, calling subgraphs by their new numbers."""

    def calling(node: Node, control: Control) -> Node:
        attrs = {name: numbers[node.attrs[name]] for name in control.subgraph_attrs}
        return dataclasses.replace(node, attrs={**node.attrs, **attrs})

    return graph.replace(nodes=[calling(n, c) if (c := control_of(n)) else n for n in graph.nodes])


def changes_shapes(model: Dataflow, node: Node) -> bool:
    """Whether it is a loop whose subgraphs leave open the shapes of each step, as those of Keras do."""
    if control_of(node) is not Control.WHILE or None in node.inputs:
        return False
    _, body = callees(model, node)
    if not any(-1 in (t.shape_signature or ()) for t in body.tensors):
        return False
    sides = (node.inputs, node.outputs, body.inputs, body.outputs)
    if len({tuple(tensor.size for tensor in side) for side in sides}) > 1:
        return True
    nodes = after_folding(body.nodes, body.folded)
    static = (t for inner in nodes for i, t in enumerate(inner.inputs) if t and i in inner.operator.static)
    return any(tensor.data is None for tensor in static)
