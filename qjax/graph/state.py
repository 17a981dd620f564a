"""What a streaming model remembers between calls, and how its subgraphs reach it."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..core.operator import Family
from ..errors import QjaxError
from ..ops.streaming import frames_per_run
from .blame import blaming
from .control import Control, arguments, callees, control_of
from .dataflow import Dataflow
from .ir import Node, Tensor
from .names import Names

V = TypeVar("V")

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


def with_updates(node: Node) -> Node:
    """The node as its operator is defined: variables that it changes in place are further results."""
    positions = node.operator.state
    if node.operator.family is Family.BUFFER:
        return dataclasses.replace(node, inputs=node.inputs + node.outputs)
    if not positions:
        return node
    updated = [node.inputs[i] if i < len(node.inputs) else None for i in positions]
    if not all(tensor is not None and tensor.variable for tensor in updated):
        raise QjaxError(f"{node.place}: operands {positions} must be variable tensors")
    formats = tuple((tensor.scale, tensor.zero_point) for tensor in node.intermediates)
    attrs = {**node.attrs, "intermediates": formats} if formats else node.attrs
    return dataclasses.replace(node, outputs=(*node.outputs, *filter(None, updated)), attrs=attrs)


def stalls(node: Node) -> bool:
    """On some frames the device stops at this node, and leaves the rest of the model as it was."""
    with blaming(node):
        return node.operator.family is Family.BUFFER and frames_per_run(node.attrs, node.output.shape) > 1


def cleared(tensor: Tensor) -> np.ndarray:
    """A variable before anything is written to it. The runtimes give only int8 its zero point."""
    zero = tensor.zero_point if tensor.dtype == np.int8 and tensor.scale is not None else 0
    return np.full(tensor.shape, zero, tensor.dtype)


class Memory:
    """Names the entries of a model's state.

    An entry belongs to a variable tensor, a `Handle`, a node that counts frames, or the position of an
    output that is held while the model stalls.
    """

    def __init__(self, model: Dataflow) -> None:
        self.keys: dict[Hashable, str] = {}
        self.tensors: dict[str, Tensor] = {}
        """For each entry, a tensor with its type and its shape for one sample."""
        self._model, self._nodes_called = model, 0
        self._visit(model, {}, 0)
        counters = [node for node in model.nodes if stalls(node)]
        for node in counters:
            self._add(node, Tensor(f"{node.name}/frames", (), np.int32))
        for position, tensor in enumerate(model.outputs if counters else ()):
            self._add(position, tensor)

    def access(
        self,
        node: Node,
        operands: Sequence[V | Handle | None],
        state: dict[str, V],
        shaped: Callable[[V, Tensor], V],
    ) -> list[V | Handle]:
        """The results of a node that names, reads or assigns a variable of `state`. `shaped` reshapes a value."""
        if control_of(node) is Control.VAR_HANDLE:
            return [handle_of(node)]
        key = self.keys[operands[0]]
        if control_of(node) is Control.READ_VARIABLE:
            return [shaped(state[key], node.output)]
        value = operands[1]
        if value is None or isinstance(value, Handle):
            raise QjaxError("operand 1 is a variable's handle, and must be an array")
        state[key] = shaped(value, self.tensors[key])
        return []

    def _add(self, owner: Hashable, tensor: Tensor, name: str = "") -> None:
        if owner not in self.keys:
            number = len(self.keys)
            key = Names(taken=self.tensors, first=number).unique(name or tensor.name or f"state_{number}")
            self.keys[owner], self.tensors[key] = key, tensor
        first = self.tensors[self.keys[owner]]
        if (first.size, first.dtype) != (tensor.size, tensor.dtype):
            raise QjaxError(f"variable {self.keys[owner]} holds both {first} and {tensor}")

    def _visit(self, graph: Dataflow, passed: Mapping[Tensor, Handle], depth: int) -> None:
        self._nodes_called += len(graph.nodes) + 1
        if depth > DEEPEST_CALL or self._nodes_called > MOST_NODES_CALLED:
            raise QjaxError(
                f"subgraphs call each other in a cycle, more than {DEEPEST_CALL} deep,"
                f" or for more than {MOST_NODES_CALLED} operators"
            )
        handles = dict(passed)
        for tensor in graph.variables:
            self._add(tensor, tensor)
        for node in filter(lambda node: control_of(node) or stalls(node), graph.nodes):
            with blaming(node):
                self._visit_node(node, handles, depth)

    def _visit_node(self, node: Node, handles: dict[Tensor, Handle], depth: int) -> None:
        control = control_of(node)
        if depth and stalls(node):
            raise QjaxError("it skips frames, which qjax can do only in the main graph")
        if control is Control.VAR_HANDLE:
            handles[node.output] = handle_of(node)
        elif control is not None and control.accesses_variable:
            if node.inputs[0] not in handles:
                raise QjaxError("operand 0 must come from a VAR_HANDLE")
            handle = handles[node.inputs[0]]
            value = node.output if control is Control.READ_VARIABLE else node.inputs[1]
            self._add(handle, value, handle.name)
        for callee in callees(self._model, node):
            pairs = zip(callee.inputs, arguments(node), strict=True)
            passed = {inner: handles[outer] for inner, outer in pairs if outer in handles}
            self._visit(callee, passed, depth + 1)
        if control is Control.WHILE:
            pairs = zip(node.outputs, node.inputs, strict=True)
            handles.update({after: handles[before] for after, before in pairs if before in handles})
