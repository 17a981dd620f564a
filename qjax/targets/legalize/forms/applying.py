"""Puts the forms into a float graph, where its types ask for them."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ....core.operator import Family
from ....graph import Graph, Node, Tensor
from ....graph.builder import swapped
from ....graph.names import Names
from ...definition import Target
from ...report import Rewrite
from ..search import runs_in
from . import gelu, norms, softmax
from .builder import INT16, FormBuilder, Notes
from .finding import Norm, find_norms


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the formats say of a graph's nodes."""

    is_wide: Callable[[Node], bool]
    """It runs in int16."""
    is_named: Callable[[Node], bool]
    """A pattern gives it its type."""
    is_decided: Callable[[Node], bool]
    """Calibration gave it its type."""
    is_smoothed: Callable[[Tensor], bool]
    """The dense layers that read it do so through a factor for each channel."""
    rewrite: bool


def with_forms(graph: Graph, target: Target, choices: Choices) -> tuple[Graph, list[Rewrite], Notes]:
    """A float graph with the same meaning, what was changed, and what the planner must know of the new nodes."""
    forms = _Forms(graph, target, choices)
    forms.replace_norms()
    for node in graph.nodes:
        if node not in forms.replaced and choices.is_wide(node):
            forms.replace_function(node)
    for tensor in filter(choices.is_smoothed, graph.tensors):
        forms.smooth(tensor)
    if not forms.replaced:
        return graph, [], forms.notes
    nodes = [new for node in graph.nodes for new in forms.replaced.get(node, [node])]
    return graph.replace(nodes=nodes).without_unused(), forms.rewrites, forms.notes


def has_int16_form(node: Node, graph: Graph, target: Target) -> bool:
    """Whether the target runs a node in int16: as it is, rewritten, or in one of these forms."""
    if node.op == "GELU":
        # The rewrite of the approximate one has the operators that the form of the exact one needs.
        node = dataclasses.replace(node, attrs={"approximate": True})
    return runs_in(node, INT16, target, graph.producers)


def dense_readers(graph: Graph, tensor: Tensor) -> list[Node]:
    """The dense layers that read a tensor's rows, with weights that no other node has."""
    readers = (node for node in graph.consumers[tensor] if node.op == "FULLY_CONNECTED")
    return [
        node
        for node in readers
        if (weights := node.inputs[1]).data is not None
        and weights.shape[-1:] == tensor.shape[-1:]
        and len(graph.consumers[weights]) == 1
    ]


class _Forms:
    def __init__(self, graph: Graph, target: Target, choices: Choices) -> None:
        self.graph, self.target, self.choices = graph, target, choices
        self.names = Names(
            taken=[tensor.name for tensor in graph.tensors] + [node.name for node in graph.nodes]
        )
        self.notes = Notes()
        self.replaced: dict[Node, list[Node]] = {}
        self.rewrites: list[Rewrite] = []

    def replace_norms(self) -> None:
        for norm in filter(self._is_widened, find_norms(self.graph)):
            if norm.row_shape is not None:
                b = self._builder(
                    norm.root, "each row is divided by its largest magnitude before it is squared"
                )
                self.replaced |= norms.scaled_rows(b, self.graph, norm)
            elif self._is_inexact(norm.root):
                self._replace(norm.root, norms.refined_root, "it became two int8 tables, joined in int16")

    def replace_function(self, node: Node) -> None:
        if node.op == "SOFTMAX":
            # One that ends the model keeps its fixed format, and the logits that `trace` can stop at.
            if self.choices.is_decided(node) and self._is_inexact(node) and not self._ends_model(node):
                self._replace(node, softmax.from_squares, "it became an int8 table and int16 arithmetic")
        elif node.op == "GELU" and (self.choices.rewrite or self.choices.is_decided(node)):
            graph, target = self.graph, self.target
            if not runs_in(node, INT16, target, graph.producers) and has_int16_form(node, graph, target):
                self._replace(node, gelu.from_sigmoid, "it became x times the sigmoid of a polynomial")

    def smooth(self, tensor: Tensor) -> None:
        readers = dense_readers(self.graph, tensor)
        if not readers:
            return
        b = self._builder(
            readers[0], "the channels that it reads are evened out, and its weights make up for it"
        )
        b.layer = tensor.name
        even = b.step("MUL", tensor, b.constant(np.ones(tensor.shape[-1])))
        self.notes.smoothed.append(even.name)
        self.replaced |= {node: [swapped(node, {tensor: even})] for node in readers}
        self.replaced[readers[0]][:0] = b.nodes

    def _replace(self, node: Node, form: Callable[[FormBuilder, Node], None], message: str) -> None:
        b = self._builder(node, message)
        form(b, node)
        self.replaced[node] = b.nodes

    def _builder(self, node: Node, message: str) -> FormBuilder:
        self.rewrites.append(Rewrite(node.op, "int16", f"in int16, {message}", node.source, node.name))
        return FormBuilder(node, self.names, self.notes)

    def _is_widened(self, norm: Norm) -> bool:
        """By calibration, or by a pattern for all of it. A pattern for the root alone asks for that operator."""
        choices, statistics = self.choices, norm.nodes[: norm.nodes.index(norm.root) + 1]
        named = list(filter(choices.is_named, statistics))
        is_asked = choices.is_decided(norm.root) or {norm.square, norm.root} <= set(named)
        return is_asked and all(map(choices.is_wide, (norm.root, *named)))

    def _is_inexact(self, node: Node) -> bool:
        return (node.op, INT16.name) in self.target.toolchain.inexact_types

    def _ends_model(self, node: Node) -> bool:
        reshapes = (n for n in self.graph.consumers[node.output] if n.operator.family is Family.RESHAPE)
        return node.output in self.graph.outputs or any(map(self._ends_model, reshapes))
