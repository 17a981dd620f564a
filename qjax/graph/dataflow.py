"""The structure of a graph: which node writes and reads each tensor. `Graph` adds the running of it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..core.operator import Family
from .builder import swapped
from .folding import folded_tensors
from .ir import Node, Tensor


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataflow:
    """All that verifying and executing need to know of a `Graph`, which describes the fields."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[Node]
    name: str = "main"
    arithmetic: str = "tflm"
    subgraphs: Sequence[Self] = dataclasses.field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for field in ("inputs", "outputs", "nodes", "subgraphs"):
            object.__setattr__(self, field, tuple(getattr(self, field)))

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor, once, in order of first use."""
        used = (tensor for node in self.nodes for tensor in node.tensors)
        return tuple(dict.fromkeys((*self.inputs, *used, *self.outputs)))

    @functools.cached_property
    def producers(self) -> dict[Tensor, Node]:
        """The node that writes each computed tensor."""
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @functools.cached_property
    def consumers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor."""
        consumers: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.tensors}
        for node in self.nodes:
            for tensor in dict.fromkeys(filter(None, node.inputs)):
                consumers[tensor].append(node)
        return consumers

    @functools.cached_property
    def variables(self) -> tuple[Tensor, ...]:
        """The tensors that keep their values between calls."""
        buffers = {t for node in self.nodes if node.operator.family is Family.BUFFER for t in node.outputs}
        return tuple(t for t in self.tensors if (t.variable or t in buffers) and t not in self.inputs)

    @functools.cached_property
    def folded(self) -> dict[Tensor, Tensor]:
        """The constant that each result of shape arithmetic equals."""
        return folded_tensors(self.nodes, self.arithmetic)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some fields, as in `graph.replace(arithmetic="litert")`."""
        return dataclasses.replace(self, **changes)

    def without_unused(self) -> Self:
        """Only the nodes that the outputs depend on. It is for a graph that writes no variable."""
        wanted, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
                kept.append(node)
        return self.replace(nodes=kept[::-1])

    def with_tensors(self, replacements: Mapping[Tensor, Tensor]) -> Self:
        """The same graph over other tensors."""
        return self.replace(
            inputs=[replacements.get(tensor, tensor) for tensor in self.inputs],
            outputs=[replacements.get(tensor, tensor) for tensor in self.outputs],
            nodes=[swapped(node, replacements) for node in self.nodes],
        )
