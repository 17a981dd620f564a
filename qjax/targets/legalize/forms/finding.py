"""Finds LayerNorm, RMSNorm and their kind in a float graph by their arithmetic, however they were written."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import numpy as np

from ....core.operator import Family
from ....graph import Graph, Node, Tensor
from ....graph.names import Names
from ...rules import operands as on


@dataclasses.dataclass(frozen=True)
class Norm:
    """Its `root` gives `rsqrt(factors * mean(square) + epsilon)`, where a maximum may stand for the addition."""

    square: Node
    factors: tuple[Tensor, ...]
    guard: Node | None
    """What adds epsilon, or takes the maximum with it."""
    root: Node
    row_shape: tuple[int, ...] | None
    """If it normalises rows: a shape of what is squared, with those as the last axis."""
    sums: bool
    """Whether it takes the sum of the squares, and not their mean."""
    nodes: tuple[Node, ...]
    """All from the mean that is subtracted to the learned scale and shift, in order."""

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output


def activations_of(node: Node) -> list[Tensor]:
    """Its real operands that depend on the input."""
    return [t for t in node.inputs if t is not None and t.data is None and t.dtype.kind == "f"]


def constants_of(node: Node) -> list[Tensor]:
    return [t for t in node.inputs if t is not None and t.data is not None and t.dtype.kind == "f"]


def moves(node: Node) -> bool:
    """Whether a node gives the elements of one tensor in another shape or order, or repeated."""
    if node.operator.family is Family.JOIN:
        return len(set(node.inputs)) == 1
    return node.operator.family in (Family.RESHAPE, Family.REARRANGE) or node.op == "RESIZE_NEAREST_NEIGHBOR"


def is_channelwise(node: Node) -> bool:
    """A sum or a product of elements, or a convolution that only scales and shifts each channel."""
    if node.operator.is_depthwise:
        return node.inputs[1].size == node.inputs[0].shape[-1] and node.inputs[0].shape == node.output.shape
    return node.operator.is_elementwise and node.operator.combines is not None


def before_reshapes(graph: Graph, tensor: Tensor) -> Tensor:
    while (node := graph.producers.get(tensor)) and node.operator.family is Family.RESHAPE:
        tensor = node.inputs[0]
    return tensor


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
        layers = [node for node in norm.nodes if any(constant.size > 1 for constant in constants_of(node))]
        layer = layers[0].name if layers else ""
        for node in norm.nodes if layers else ():
            # A second node with the same layer's parameters is numbered, as in `norm_1`.
            has_own_name = node in layers and not re.fullmatch(rf"{re.escape(layer)}_\d+", node.name)
            if not has_own_name and not node.name.startswith(f"{layer}/"):
                renamed[node] = dataclasses.replace(node, name=names.unique(f"{layer}/{node.op.lower()}"))
    return graph.replace(nodes=[renamed.get(node, node) for node in graph.nodes]) if renamed else graph


def _norm_of(graph: Graph, root: Node, order: Mapping[Node, int]) -> Norm | None:
    back = _Walk(graph, root.inputs[0])
    guard = back.past(lambda node: node.op in ("ADD", "MAXIMUM") and _has_epsilon(node))
    scalings = back.past_all(lambda node: node.op == "MUL" and _has_factor(node))
    reductions = back.past_all(_averages)
    square = back.past(_is_square if reductions else lambda node: _is_inner_product(graph, node))
    if square is None:
        return None
    row_shape = None
    has_one_epsilon = guard is None or constants_of(guard)[0].size == 1
    if has_one_epsilon and all(node.operator.family is Family.RESHAPE for node in back.passed if moves(node)):
        row_shape = _row_shape(reductions) if reductions else square.inputs[0].shape
    x, centring = _uncentred(graph, square)
    statistics = {*centring, *back.passed, root}
    nodes = sorted({*statistics, *_after(graph, root, statistics, x, order)}, key=order.__getitem__)
    while moves(nodes[-1]):
        nodes.pop()
    factors = tuple(constants_of(node)[0] for node in scalings)
    sums = not reductions or reductions[0].op == "SUM"
    return Norm(square, factors, guard, root, row_shape, sums, tuple(nodes))


class _Walk:
    """Goes back from a tensor, one node at a time."""

    def __init__(self, graph: Graph, tensor: Tensor) -> None:
        self.graph, self.tensor = graph, tensor
        self.passed: list[Node] = []

    def past(self, is_wanted: Callable[[Node], bool]) -> Node | None:
        """The next node that does more than move values, if it is wanted. Otherwise the walk stays put."""
        node, skipped = self.graph.producers.get(self.tensor), []
        while node is not None and moves(node):
            skipped.append(node)
            node = self.graph.producers.get(node.inputs[0])
        if node is None or not activations_of(node) or not is_wanted(node):
            return None
        self.passed += [*skipped, node]
        self.tensor = activations_of(node)[0]
        return node

    def past_all(self, is_wanted: Callable[[Node], bool]) -> list[Node]:
        found = []
        while node := self.past(is_wanted):
            found.append(node)
        return found


def _constant_of(node: Node) -> np.ndarray | None:
    """What a node without an activation combines its operand with."""
    constants = constants_of(node)
    return constants[0].data if constants and node.attrs.get("activation", "NONE") == "NONE" else None


def _has_epsilon(node: Node) -> bool:
    """There is one for each channel where calibration has scaled the channels of an input."""
    constant = _constant_of(node)
    return constant is not None and bool((constant >= 0).all())


def _has_factor(node: Node) -> bool:
    constant = _constant_of(node)
    return constant is not None and constant.size == 1 and constant.item() > 0


def _averages(node: Node) -> bool:
    return node.op in ("MEAN", "SUM", "AVERAGE_POOL_2D")


def _is_square(node: Node) -> bool:
    if node.op == "MUL":
        return node.inputs[0] is node.inputs[1] and node.attrs["activation"] == "NONE"
    return node.op in ("SQUARE", "SQUARED_DIFFERENCE")


def _is_inner_product(graph: Graph, node: Node) -> bool:
    """Of each row with itself, as `einsum` gives it."""
    if node.op != "BATCH_MATMUL" or node.output.shape[-2:] != (1, 1) or node.attrs["adj_x"]:
        return False
    return before_reshapes(graph, node.inputs[0]) is before_reshapes(graph, node.inputs[1])


def _row_shape(reductions: list[Node]) -> tuple[int, ...] | None:
    node, x = reductions[0], reductions[0].inputs[0]
    if len(reductions) > 1 or node.operator.axes is None or node.inputs[1].data is None:
        return None
    return x.shape if on.reduced_axes(node) == [len(x.shape) - 1] else None


def _uncentred(graph: Graph, square: Node) -> tuple[Tensor, list[Node]]:
    """What a norm reads, before any reshapes, and the nodes that subtract its mean if any do."""
    back = _Walk(graph, square.inputs[0])
    difference = square if square.op == "SQUARED_DIFFERENCE" else back.past(lambda node: node.op == "SUB")
    if difference is not None:
        x, mean = before_reshapes(graph, difference.inputs[0]), _Walk(graph, difference.inputs[1])
        if mean.past_all(_averages) and _computed_from(graph, mean.tensor, {x}) is not None:
            return x, [*back.passed, *mean.passed]
    return before_reshapes(graph, square.inputs[0]), []


def _after(
    graph: Graph, root: Node, statistics: set[Node], x: Tensor, order: Mapping[Node, int]
) -> list[Node]:
    """The nodes that apply a norm's statistics to `x`, and that scale and shift each channel."""
    known = {x, *(node.output for node in statistics)}
    found, waiting = [], set(graph.consumers[root.output])
    while waiting:
        node = min(waiting, key=order.__getitem__)
        waiting.remove(node)
        is_step = moves(node) or (is_channelwise(node) and not _is_square(node))
        nodes = _computed_from(graph, node.output, known) if is_step else None
        if nodes is not None:
            found += nodes
            known.update(new.output for new in nodes)
            waiting.update(graph.consumers[node.output])
    return found


def _computed_from(graph: Graph, tensor: Tensor, known: set[Tensor], depth: int = 6) -> list[Node] | None:
    """The few moves, sums and products that make a tensor of `known` ones alone, if there are such."""
    if tensor in known:
        return []
    node = graph.producers.get(tensor)
    if node is None or not depth or not (moves(node) or is_channelwise(node)):
        return None
    nodes = [node]
    for operand in dict.fromkeys(activations_of(node)):
        if (earlier := _computed_from(graph, operand, known, depth - 1)) is None:
            return None
        nodes += earlier
    return nodes
