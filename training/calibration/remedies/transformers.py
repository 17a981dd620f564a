"""What a transformer needs beyond int8, in three steps. They are found from the wiring, and not from names."""

from collections.abc import Collection, Iterable

from qjax.core.operator import Family
from qjax.graph import Graph, Node, Tensor
from qjax.net.formats import Decision
from qjax.net.net import Net
from qjax.net.plan.planner import SMOOTHING
from qjax.net.plan.types import INT8, INT16
from qjax.targets.legalize.forms.applying import dense_readers, has_int16_form
from qjax.targets.legalize.forms.finding import Norm, activations_of, find_norms, is_channelwise, moves
from qjax.targets.legalize.search import is_float

from .remedy import Remedy
from .widening import float_graph


def remedies(net: Net) -> list[Remedy]:
    """Cheapest first. Each counts on those before it."""
    graph, formats = float_graph(net), net.plan.formats
    norms = find_norms(graph)
    stream = _stream(graph, norms)
    attention = _attention(graph, stream)
    branches = _branches(graph, stream, attention)
    ladder = []
    if decisions := _widened(net, graph, stream):
        is_wide = {decision.place for decision in decisions}
        outputs = [norm.output for norm in norms if norm.root.output.name in is_wide]
        read = [t for output in outputs for t in _reshaped(graph, output) if dense_readers(graph, t)]
        smoothed = [t for t in read if all(map(formats.leaves_open, dense_readers(graph, t)))]
        decisions += [Decision(SMOOTHING, tensor.name, "channels") for tensor in smoothed]
        count = f"{len(outputs)} norm{'s' if len(outputs) != 1 else ''}"
        scaling = ", with outlier channels scaled into the next weights" if smoothed else ""
        ladder.append(Remedy(f"int16 for the residual stream and {count}{scaling}", tuple(decisions)))
    if decisions := _widened(net, graph, branches):
        ladder.append(Remedy("int16 for the feed-forward layers and output projections", tuple(decisions)))
    # Between products in int8, the other steps of attention would gain nothing.
    products = list(filter(_is_product, attention))
    if products and all(_can_widen(net, graph, node) for node in products):
        ladder.append(Remedy("int16 for attention", tuple(_widened(net, graph, attention))))
    return ladder


def _stream(graph: Graph, norms: Iterable[Norm]) -> set[Node]:
    """The norms, and the sums and moves that carry values from one to the next."""
    nodes = {node for norm in norms for node in norm.nodes}
    for node in reversed(graph.nodes):
        carries = is_channelwise(node) or (
            node.operator.keeps_scale and node.operator.family is not Family.GATHER
        )
        if carries and not nodes.isdisjoint(_readers(graph, node)):
            nodes.add(node)
    for node in graph.nodes:  # No norm need follow the last sums.
        if (node.operator.combines == "sum" or moves(node)) and not nodes.isdisjoint(_writers(graph, node)):
            nodes.add(node)
    return nodes


def _attention(graph: Graph, stream: Collection[Node]) -> set[Node]:
    """The products on either side of a softmax, and all that serves only them, back to the projections."""
    softmaxes = [node for node in graph.nodes if node.op == "SOFTMAX"]
    nodes = {product for node in softmaxes for product in _products_after(graph, node)}
    for node in reversed(graph.nodes):
        readers = _readers(graph, node)
        serves = all(
            reader in nodes and (_is_product(reader) or not reader.operator.weights) for reader in readers
        )
        if readers and serves and node not in stream:
            nodes.add(node)
    return nodes


def _products_after(graph: Graph, node: Node) -> list[Node]:
    found = []
    for reader in _readers(graph, node):
        if _is_product(reader):
            found.append(reader)
        elif reader.operator.keeps_scale or (is_channelwise(reader) and len(activations_of(reader)) == 1):
            found += _products_after(graph, reader)
    return found


def _branches(graph: Graph, stream: set[Node], attention: set[Node]) -> set[Node]:
    """All other nodes after the first norm, attention or GELU. A stem before those stays as it is."""
    gelus = [node for node in graph.nodes if node.op == "GELU"]
    norms = {node for node in stream if node.op == "RSQRT"}
    nodes = {*norms, *attention, *gelus, *(writer for node in gelus for writer in _writers(graph, node))}
    for node in graph.nodes:
        if not nodes.isdisjoint(_writers(graph, node)):
            nodes.add(node)
    return nodes - stream - attention


def _widened(net: Net, graph: Graph, nodes: Collection[Node]) -> list[Decision]:
    """A node that only moves values follows its operand, and so is held in int8 if it has no int16 form."""
    formats, decisions = net.plan.formats, []
    for node in graph.nodes:
        is_open = is_float(node) and formats.leaves_open(node) and formats.dtype_of(node) == INT8
        if node not in nodes or not is_open:
            continue
        if not _can_widen(net, graph, node):
            decisions += (
                [Decision("activations", node.output.name, INT8.name)] if node.operator.keeps_scale else []
            )
        elif not moves(node):
            decisions.append(Decision("activations", node.output.name, INT16.name))
    return decisions if any(decision.value == INT16.name for decision in decisions) else []


def _can_widen(net: Net, graph: Graph, node: Node) -> bool:
    return net.plan.formats.leaves_open(node) and has_int16_form(node, graph, net.target)


def _is_product(node: Node) -> bool:
    return node.operator.family is Family.MATMUL and len(activations_of(node)) == 2


def _readers(graph: Graph, node: Node) -> list[Node]:
    return [reader for tensor in node.outputs for reader in graph.consumers[tensor]]


def _writers(graph: Graph, node: Node) -> list[Node]:
    return [graph.producers[tensor] for tensor in activations_of(node) if tensor in graph.producers]


def _reshaped(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """A tensor, and what only moves and slices make of it."""
    readers = (
        node for node in graph.consumers[tensor] if moves(node) or node.operator.family is Family.SLICE
    )
    return [tensor, *(found for node in readers for found in _reshaped(graph, node.output))]
