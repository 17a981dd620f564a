"""What a cheaper form is, and what the forms share."""

import dataclasses
from collections.abc import Callable, Collection

from qjax.graph import Graph, Node, Tensor
from qjax.targets.legalize.rewrites import Rewriter, Strategy
from qjax.targets.rules.rule import names


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a form may know beyond its node."""

    graph: Graph
    arena_in_dram: bool

    def only_producer(self, tensor: Tensor) -> Node | None:
        """The node that writes a tensor, if one reader can do without it."""
        is_private = len(self.graph.consumers[tensor]) == 1 and tensor not in self.graph.outputs
        return self.graph.producers.get(tensor) if is_private else None


Emit = Callable[[Rewriter, Node, Setting], Tensor | None]


@dataclasses.dataclass(frozen=True)
class Form:
    ops: frozenset[str]
    description: str
    emit: Emit
    """Builds the node's result anew. It gives None where it does not apply, or cannot be expected to gain."""

    def strategy(self, setting: Setting) -> Strategy:
        return Strategy(self.ops, self.description, lambda b, node: self.emit(b, node, setting))


FORMS: list[Form] = []
"""For each operator, the likelier to gain come first."""


def form(ops: str | Collection[str], description: str) -> Callable[[Emit], Emit]:
    """Decorate a function to add it to `FORMS`."""

    def register(emit: Emit) -> Emit:
        FORMS.append(Form(names(ops), description, emit))
        return emit

    return register
