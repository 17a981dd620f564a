"""Finds the state of a recurrent cell or a streaming buffer: an output that goes back to an input."""

from collections.abc import Callable

from ..definition import Scale
from ..graph import Graph, Node, Tensor
from ..ops.registry import OPERATORS


def _moves(node: Node) -> bool:
    return node.op in OPERATORS and OPERATORS[node.op].scale is Scale.SAME


def _blends(node: Node) -> bool:
    return _moves(node) or node.op in ("ADD", "SUB", "MUL")


def _reached(graph: Graph, start: Tensor, through: Callable[[Node], bool]) -> set[Tensor]:
    reached = {start}
    for node in graph.nodes:
        if through(node) and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _ends_a_cell(graph: Graph, tensor: Tensor) -> bool:
    node = graph.producers.get(tensor)
    while node and node.op == "RESHAPE":
        node = graph.producers.get(node.inputs[0])
    return node is not None and node.op in ("TANH", "MUL")


def state_pairs(graph: Graph) -> list[tuple[int, int]]:
    """Positions of an input and of the output that seems to be its next value.

    A GRU's state and an LSTM's memory reach their next value through gates, with no weights on the way,
    and a buffer through joins and slices alone. A hidden state that is computed anew is known only by its
    shape, so it shares a range with every input of that shape that is left.
    """
    if len(graph.inputs) < 2:
        return []
    gated = any(node.op in ("TANH", "LOGISTIC") for node in graph.nodes)
    shifts = any(node.op == "CONCATENATION" for node in graph.nodes)
    alike = [
        (i, o)
        for i, state in enumerate(graph.inputs)
        for o, result in enumerate(graph.outputs)
        if state.shape == result.shape and state.dtype.kind == result.dtype.kind == "f"
    ]
    through = _blends if gated else _moves
    carried = [
        (i, o)
        for i, o in alike
        if (gated or shifts) and graph.outputs[o] in _reached(graph, graph.inputs[i], through)
    ]
    anew = [
        (i, o)
        for i, o in alike
        if gated
        and _ends_a_cell(graph, graph.outputs[o])
        and all(i != state and o != result for state, result in carried)
    ]
    return carried + anew
