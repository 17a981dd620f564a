"""Finds the state of a recurrent cell or a streaming buffer: an output that goes back to an input.

The two must share a range, which costs accuracy if they are unrelated. So only forms that leave no doubt
count as state.
"""

import warnings
from collections.abc import Callable

from ...core.operator import Family
from ...errors import QjaxWarning
from ...graph import Graph, Node, Tensor

Pair = tuple[int, int]
"""The positions of an input and of the output that is its next value."""


def _moves(node: Node) -> bool:
    return node.operator.keeps_scale


def _blends(node: Node) -> bool:
    """It moves, adds, subtracts or multiplies values."""
    operator = node.operator
    combines_elements = operator.is_elementwise and operator.combines is not None
    return _moves(node) or (combines_elements and "activation" in operator.attrs)


def _concatenates(node: Node) -> bool:
    return node.op == "CONCATENATION"


def _multiplies(node: Node) -> bool:
    return node.operator.is_elementwise and node.operator.is_product


def _is_gate(node: Node) -> bool:
    return node.operator.family is Family.SIGMOID and node.operator.gives_probabilities


def _is_tanh(node: Node) -> bool:
    return node.operator.family is Family.SIGMOID and not _is_gate(node)


def _made_of(graph: Graph, result: Tensor, through: Callable[[Node], bool]) -> set[Tensor]:
    """The activations that give `result` through such nodes alone."""
    found = {result}
    for node in reversed(graph.nodes):
        if through(node) and not found.isdisjoint(node.outputs):
            found = found.difference(node.outputs) | {t for t in node.inputs if t and t.data is None}
    return found


def _last_step(graph: Graph, tensor: Tensor) -> Node | None:
    node = graph.producers.get(tensor)
    while node and node.op == "RESHAPE":
        node = graph.producers.get(node.inputs[0])
    return node


def _is_made_by(graph: Graph, tensor: Tensor, kind: Callable[[Node], bool]) -> bool:
    node = _last_step(graph, tensor)
    return node is not None and kind(node)


def _alike(graph: Graph) -> list[Pair]:
    return [
        (i, o)
        for i, state in enumerate(graph.inputs)
        for o, result in enumerate(graph.outputs)
        if state.shape == result.shape and state.dtype.kind == result.dtype.kind == "f"
    ]


def possible_state(graph: Graph) -> list[Pair]:
    """All that could be state, going by shapes and by the operators between. Version 1 took it all."""
    if len(graph.inputs) < 2:
        return []
    gated = any(node.operator.family is Family.SIGMOID for node in graph.nodes)
    shifts = any(map(_concatenates, graph.nodes))
    through = _blends if gated else _moves
    carried = [
        (i, o)
        for i, o in _alike(graph)
        if (gated or shifts) and graph.inputs[i] in _made_of(graph, graph.outputs[o], through)
    ]
    anew = [
        (i, o)
        for i, o in _alike(graph)
        if gated
        and _is_made_by(graph, graph.outputs[o], lambda node: _is_tanh(node) or _multiplies(node))
        and all(i != state and o != result for state, result in carried)
    ]
    return carried + anew


def evident_state(graph: Graph) -> list[Pair]:
    """Buffers, the state of a GRU, and both states of an LSTM. It warns of what else could be state."""
    possible = possible_state(graph)
    ends = {(i, o): (graph.inputs[i], graph.outputs[o]) for i, o in possible}
    pairs = [pair for pair in possible if _is_buffer(graph, *ends[pair]) or _is_memory(graph, *ends[pair])]
    memories = [graph.outputs[o] for _, o in pairs]
    hidden = [
        (i, o) for i, o in possible if any(_is_hidden_state(graph, graph.outputs[o], m) for m in memories)
    ]
    # Hidden states pass through weights, so only their shape or their place beside the memory tells them.
    offsets = {i - o for i, o in pairs}
    if len({i for i, _ in hidden}) == len({o for _, o in hidden}):
        pairs += [(i, o) for i, o in hidden if i - o in offsets] or hidden
    for i, o in possible:
        if all(o != result for _, result in pairs):
            warnings.warn(
                f"output {o} has the shape of input {i} and could be its next value, but the two get formats of "
                "their own\n  fix: if an output is fed back, say to which input, as in "
                f"`feedback={{{i}: {o}}}`; if none is, pass `feedback={{}}` "
                f"(`--feedback {i}:{o}` or `--feedback none` on the command line)",
                QjaxWarning,
                stacklevel=5,
            )
            break
    return pairs


def _is_buffer(graph: Graph, state: Tensor, result: Tensor) -> bool:
    """Part of it is dropped, and new values are joined on. Those share its range in any case."""
    parts = _made_of(graph, result, _moves)
    joined = _made_of(graph, result, lambda node: _moves(node) and not _concatenates(node))
    return state in parts and any(_is_made_by(graph, part, _concatenates) for part in joined)


def _is_memory(graph: Graph, state: Tensor, result: Tensor) -> bool:
    """Gates blend it with a tanh, and with nothing else."""
    parts = _made_of(graph, result, _blends)
    gates = {part for part in parts - {state} if _is_made_by(graph, part, _is_gate)}
    candidates = {part for part in parts - {state} if _is_made_by(graph, part, _is_tanh)}
    return bool(gates and candidates) and parts == {state, *gates, *candidates}


def _is_hidden_state(graph: Graph, result: Tensor, memory: Tensor) -> bool:
    """It is a gate times the tanh of `memory`, as an LSTM's hidden state is."""
    product = _last_step(graph, result)
    if product is None or not _multiplies(product):
        return False
    factors = [_last_step(graph, tensor) for tensor in product.inputs]
    squashed = [node.inputs[0] for node in factors if node and _is_tanh(node)]
    return any(_last_step(graph, tensor) is _last_step(graph, memory) for tensor in squashed)
