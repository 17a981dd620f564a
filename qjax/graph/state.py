"""What a streaming model remembers between calls, and how its subgraphs reach it."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..errors import QjaxError
from ..ops.streaming import UPDATED_OPERANDS, frames_per_run
from .blame import blaming
from .ir import Node, Tensor

if TYPE_CHECKING:
    from .graph import Graph

SUBGRAPH_ATTRS = {
    "CALL_ONCE": ("init_subgraph_index",),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
}
STRUCTURAL = frozenset({"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", *SUBGRAPH_ATTRS})
"""Operators that compute nothing, and so have no definition: the graph carries them out itself."""

DEEPEST_CALL = 16
MOST_NODES_CALLED = 200_000
"""Each call of a subgraph is compiled in place, so a few nested ones could multiply without end."""


@dataclasses.dataclass(frozen=True)
class Handle:
    """The value of a resource tensor. It is known before anything runs."""

    container: str
    name: str


def handle_of(node: Node) -> Handle:
    """The variable that a VAR_HANDLE names."""
    parts = (node.attrs.get(part) or b"" for part in ("container", "shared_name"))
    return Handle(*(part.decode(errors="replace") if isinstance(part, bytes) else part for part in parts))


def callees(model: "Graph", node: Node) -> list["Graph"]:
    """The subgraphs that a node runs."""
    indices = [node.attrs.get(name) for name in SUBGRAPH_ATTRS.get(node.op, ())]
    if not all(index in range(1, len(model.subgraphs) + 1) for index in indices):
        raise QjaxError(f"it calls subgraphs {indices}, and the model has {len(model.subgraphs)} to call")
    return [model.subgraphs[index - 1] for index in indices if index]


def arguments(node: Node) -> tuple[Tensor, ...]:
    """The operands that a node passes to its subgraphs."""
    return node.inputs[1:] if node.op == "IF" else node.inputs


def with_updates(node: Node) -> Node:
    """The node as its operator is defined: variables that it changes in place are further results."""
    if node.op == "CIRCULAR_BUFFER":
        return dataclasses.replace(node, inputs=node.inputs + node.outputs)
    if node.op not in UPDATED_OPERANDS:
        return node
    updated = [node.inputs[i] if i < len(node.inputs) else None for i in UPDATED_OPERANDS[node.op]]
    if not all(tensor and tensor.variable for tensor in updated):
        raise QjaxError(f"{node.place}: operands {UPDATED_OPERANDS[node.op]} must be variable tensors")
    formats = tuple((tensor.scale, tensor.zero_point) for tensor in node.intermediates)
    attrs = {**node.attrs, "intermediates": formats} if formats else node.attrs
    return dataclasses.replace(node, outputs=(*node.outputs, *filter(None, updated)), attrs=attrs)


def stalls(node: Node) -> bool:
    """On some frames the device stops at this node, and leaves the rest of the model as it was."""
    with blaming(node):
        return node.op == "CIRCULAR_BUFFER" and frames_per_run(node.attrs, node.output.shape) > 1


def cleared(tensor: Tensor) -> np.ndarray:
    """A variable before anything is written to it. The runtimes give only int8 its zero point."""
    zero = tensor.zero_point if tensor.dtype == np.int8 and tensor.scale is not None else 0
    return np.full(tensor.shape, zero, tensor.dtype)


class Memory:
    """Names the entries of a model's state.

    An entry belongs to a variable tensor, a `Handle`, a node that counts frames, or the position of an
    output that is held while the model stalls.
    """

    def __init__(self, model: "Graph") -> None:
        self.keys: dict[Hashable, str] = {}
        self.tensors: dict[str, Tensor] = {}
        """For each entry, a tensor with its type and its shape for one sample."""
        self._model, self._nodes_called = model, 0
        self._visit(model, {}, 0)
        counters = [node for node in model.nodes if stalls(node)]
        for node in counters:
            self._add(node, Tensor(f"{node.name}/frames", (), np.dtype(np.int32)))
        for position, tensor in enumerate(model.outputs if counters else ()):
            self._add(position, tensor)

    def _add(self, owner: Hashable, tensor: Tensor, name: str = "") -> None:
        if owner not in self.keys:
            key = name or tensor.name
            while not key or key in self.tensors:
                key = f"{key or 'state'}_{len(self.keys)}"
            self.keys[owner], self.tensors[key] = key, tensor
        first = self.tensors[self.keys[owner]]
        if (first.size, first.dtype) != (tensor.size, tensor.dtype):
            raise QjaxError(f"variable {self.keys[owner]} holds both {first} and {tensor}")

    def _visit(self, graph: "Graph", passed: Mapping[Tensor, Handle], depth: int) -> None:
        self._nodes_called += len(graph.nodes) + 1
        if depth > DEEPEST_CALL or self._nodes_called > MOST_NODES_CALLED:
            raise QjaxError(
                f"subgraphs call each other in a cycle, more than {DEEPEST_CALL} deep,"
                f" or for more than {MOST_NODES_CALLED} operators"
            )
        handles = dict(passed)
        for tensor in graph.variables:
            self._add(tensor, tensor)
        for node in filter(lambda node: node.op in STRUCTURAL or stalls(node), graph.nodes):
            with blaming(node):
                self._visit_node(node, handles, depth)

    def _visit_node(self, node: Node, handles: dict[Tensor, Handle], depth: int) -> None:
        if node.op == "CIRCULAR_BUFFER" and depth:
            raise QjaxError("it skips frames, which qjax can do only in the main graph")
        if node.op == "VAR_HANDLE":
            handles[node.output] = handle_of(node)
        if node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            if node.inputs[0] not in handles:
                raise QjaxError("operand 0 must come from a VAR_HANDLE")
            handle = handles[node.inputs[0]]
            self._add(handle, node.output if node.op == "READ_VARIABLE" else node.inputs[1], handle.name)
        for callee in callees(self._model, node):
            pairs = zip(callee.inputs, arguments(node), strict=True)
            self._visit(
                callee, {inner: handles[outer] for inner, outer in pairs if outer in handles}, depth + 1
            )
        if node.op == "WHILE":
            pairs = zip(node.outputs, node.inputs, strict=True)
            handles.update({after: handles[before] for after, before in pairs if before in handles})
