"""Control flow and variables: operators that compute nothing, and that the executor carries out itself."""

import enum
from typing import TypeVar

from ..errors import QjaxError
from .dataflow import Dataflow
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
