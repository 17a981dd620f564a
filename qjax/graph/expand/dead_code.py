"""Finds the nodes that a graph cannot do without."""

from collections.abc import Iterable, Sequence

from ...core.operator import Family
from ..control import control_of
from ..ir import Node, Tensor


def needed(nodes: Sequence[Node], wanted: Iterable[Tensor], *, effects: bool = True) -> list[Node]:
    """The nodes that lead to `wanted`; with `effects`, also those that may change the model's state."""
    read, kept = set(wanted), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs) or (effects and _may_change_state(node)):
            kept.append(node)
            read.update(node.inputs)
    return kept[::-1]


def _may_change_state(node: Node) -> bool:
    control = control_of(node)
    if control is not None:
        return not (control.accesses_variable and node.outputs)
    return node.operator.family is Family.BUFFER or any(tensor.variable for tensor in node.tensors)
