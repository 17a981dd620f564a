"""Finds LayerNorm, RMSNorm and their kind in a float graph by their arithmetic, however they were written."""

import dataclasses
from collections.abc import Callable

from ....core.operator import Family
from ....graph import Graph, Node, Tensor
from ....graph.names import Names


@dataclasses.dataclass(frozen=True)
class Norm:
    """Its `root` gives `rsqrt(factors * mean(square) + epsilon)`, where a maximum may stand for the sum."""

    input: Tensor
    square: Node
    reduction: Node
    factors: tuple[Tensor, ...]
    guard: Node | None
    """What adds epsilon, or takes the maximum with it."""
    root: Node
    nodes: tuple[Node, ...]
    """All from the mean that is subtracted to the learned scale and shift, in order."""

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output


def activations_of(node: Node) -> list[Tensor]:
    """Its real operands that depend on the input."""
    return [t for t in node.inputs if t is not None and t.data is None and t.dtype.kind == "f"]


def constant_of(node: Node) -> Tensor | None:
    return next(
        (t for t in node.inputs if t is not None and t.data is not None and t.dtype.kind == "f"), None
    )


def moves(node: Node) -> bool:
    """Whether a node gives its operand's elements in another shape or order."""
    return node.operator.family in (Family.RESHAPE, Family.REARRANGE)


def is_channelwise(node: Node) -> bool:
    """A sum or a product of elements, or a convolution that only scales and shifts each channel."""
    if node.operator.is_depthwise:
        return node.inputs[1].size == node.inputs[0].shape[-1] and node.inputs[0].shape == node.output.shape
    return node.operator.is_elementwise and node.operator.combines is not None


def find_norms(graph: Graph) -> list[Norm]:
    roots = [node for node in graph.nodes if node.op == "RSQRT"]
    order = {node: index for index, node in enumerate(graph.nodes)}
    return [norm for root in roots if (norm := _norm_of(graph, root, order)) is not None]


def with_named_norms(graph: Graph) -> Graph:
    """The graph with all nodes of a norm named after its parameters. Tensors keep their names.

    Tracing names a node after the latest layer before it, and a norm's parameters come after its statistics.
    """
    names, renamed = Names(taken=(node.name for node in graph.nodes), first=1), {}
    for norm in find_norms(graph):
        scales = (node for node in norm.nodes if (constant := constant_of(node)) and constant.size > 1)
        if (layer := next(scales, None)) is not None:
            for node in norm.nodes[: norm.nodes.index(layer)]:
                name = names.unique(f"{layer.name}/{node.op.lower()}")
                renamed[node] = dataclasses.replace(node, name=name)
    return graph.replace(nodes=[renamed.get(node, node) for node in graph.nodes]) if renamed else graph


def _norm_of(graph: Graph, root: Node, order: dict[Node, int]) -> Norm | None:
    back = _Walk(graph, root.inputs[0])
    guard = back.past(lambda node: node.op in ("ADD", "MAXIMUM") and _has_number(node, zero=True))
    factors = []
    while scaling := back.past(lambda node: node.op == "MUL" and _has_number(node, zero=False)):
        factors += filter(None, [constant_of(scaling)])
    reduction = back.past(lambda node: node.op in ("MEAN", "SUM"))
    square = back.past(_is_square) if reduction else None
    if reduction is None or square is None:
        return None
    x, centring = _uncentred(graph, square)
    statistics = {*centring, *back.passed, root}
    nodes = sorted({*statistics, *_after(graph, root, statistics, x, order)}, key=order.__getitem__)
    while moves(nodes[-1]):
        nodes.pop()
    return Norm(x, square, reduction, tuple(factors), guard, root, tuple(nodes))


class _Walk:
    """Goes back from a tensor, one node at a time."""

    def __init__(self, graph: Graph, tensor: Tensor) -> None:
        self.graph, self.tensor = graph, tensor
        self.passed: list[Node] = []

    def past(self, is_wanted: Callable[[Node], bool]) -> Node | None:
        """The next node that is no reshape, if it is wanted. Otherwise the walk stays where it is."""
        node, reshapes = self.graph.producers.get(self.tensor), []
        while node is not None and node.operator.family is Family.RESHAPE:
            reshapes.append(node)
            node = self.graph.producers.get(node.inputs[0])
        if node is None or not is_wanted(node) or not activations_of(node):
            return None
        self.passed += [*reshapes, node]
        self.tensor = activations_of(node)[0]
        return node


def _has_number(node: Node, zero: bool) -> bool:
    """Whether it combines its operand with one positive number, or with 0 if `zero` allows that."""
    constant = constant_of(node)
    if constant is None or constant.size > 1 or node.attrs.get("activation", "NONE") != "NONE":
        return False
    return constant.data.item() > 0 or (zero and constant.data.item() == 0)


def _is_square(node: Node) -> bool:
    if node.op == "MUL":
        return node.inputs[0] is node.inputs[1] and node.attrs["activation"] == "NONE"
    return node.op in ("SQUARE", "SQUARED_DIFFERENCE")


def _uncentred(graph: Graph, square: Node) -> tuple[Tensor, list[Node]]:
    """What a norm reads, and the nodes that subtract its mean if any do."""
    back = _Walk(graph, square.inputs[0])
    difference = square if square.op == "SQUARED_DIFFERENCE" else back.past(lambda node: node.op == "SUB")
    if difference is not None:
        mean = _Walk(graph, difference.inputs[1])
        if mean.past(lambda node: node.op == "MEAN") and mean.tensor.size == difference.inputs[0].size:
            return difference.inputs[0], [*back.passed, *mean.passed]
    return square.inputs[0], []


def _after(graph: Graph, root: Node, statistics: set[Node], x: Tensor, order: dict[Node, int]) -> list[Node]:
    """The nodes that apply a norm's statistics to `x`, and then scale and shift each channel."""
    known = {x, *(node.output for node in statistics)}
    found, waiting = [], set(graph.consumers[root.output])
    while waiting:
        node = min(waiting, key=order.__getitem__)
        waiting.remove(node)
        if not (moves(node) or is_channelwise(node)) or _is_square(node):
            continue
        # The input or its mean may be read again, in another shape or centred anew.
        beside = [graph.producers.get(tensor) for tensor in activations_of(node) if tensor not in known]
        rereads = [n for n in beside if n and (moves(n) or n.op == "SUB") and known >= {*activations_of(n)}]
        if rereads == beside:
            found += [*rereads, node]
            known.update(new.output for new in (*rereads, node))
            waiting.update(graph.consumers[node.output])
    return found
