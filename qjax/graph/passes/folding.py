"""Works out the shape arithmetic that converters leave in a graph, since XLA needs shapes as constants."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from ...core.operator import Call
from ...ops.registry import OPERATORS
from ..abstract import verify_result_shapes
from ..blame import blaming
from ..ir import Node, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

LARGEST_FOLDED = 1024
"""Elements. Shapes, axes and paddings have a handful."""

READS_ONLY_SHAPE = ("SHAPE", "RANK")

RESULT_SHAPE_OPERAND = {"RESHAPE": 1, "TRANSPOSE_CONV": 0}
"""Where this operand is computed, TFLM ignores it and trusts the shape that the graph states."""

Folded = Mapping[Tensor, Tensor]
"""From a computed tensor to the constant that it always equals."""


def _is_small_and_plain(tensor: Tensor) -> bool:
    return tensor.scale is None and tensor.size <= LARGEST_FOLDED


def can_fold(node: Node, known: Mapping[Tensor, object]) -> bool:
    operands = [] if node.op in READS_ONLY_SHAPE else [t for t in node.inputs if t is not None]
    return (
        node.op in OPERATORS
        and all(t in known or t.data is not None for t in operands)
        and all(map(_is_small_and_plain, (*operands, *node.outputs)))
    )


def fold(node: Node, arithmetic: str) -> dict[Tensor, Tensor]:
    """The results of a node whose operands are constants, or that reads only their shapes."""
    with blaming(node):
        # The stated shapes are small, but the operands may ask for anything.
        verify_result_shapes(node, arithmetic)
    specs = tuple(t and t.spec for t in node.inputs), tuple(t.spec for t in node.outputs)
    operands = [t and (np.broadcast_to(False, t.shape) if t.data is None else t.data) for t in node.inputs]
    with (
        blaming(node),
        jax.ensure_compile_time_eval(),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        results = OPERATORS[node.op].evaluate(Call(node.attrs, *specs, arithmetic), *operands)
        return {t: Tensor.constant(t.name, x) for t, x in zip(node.outputs, results, strict=True)}


def with_constants(node: Node, folded: Folded) -> Node:
    """The node, reading constants wherever that is possible."""
    inputs = [folded.get(tensor, tensor) for tensor in node.inputs]
    index = RESULT_SHAPE_OPERAND.get(node.op, len(inputs))
    if index < len(inputs) and inputs[index] is not None and inputs[index].data is None and node.outputs:
        inputs[index] = Tensor.constant(inputs[index].name, node.output.shape, np.int32)
    return node if tuple(inputs) == node.inputs else dataclasses.replace(node, inputs=tuple(inputs))


def folded_tensors(graph: "Graph") -> dict[Tensor, Tensor]:
    """The plain integers that do not depend on the inputs' values, and what they are made from."""
    makers: dict[Tensor, Node] = {}
    for node in graph.nodes:
        if can_fold(node, makers):
            makers.update(dict.fromkeys(node.outputs, node))
    needed = {tensor for tensor in makers if tensor.dtype.kind == "i"}
    for tensor, node in reversed(makers.items()):
        if tensor in needed and node.op not in READS_ONLY_SHAPE:
            needed.update(node.inputs)
    folded: dict[Tensor, Tensor] = {}
    for node in dict.fromkeys(node for tensor, node in makers.items() if tensor in needed):
        folded.update(fold(with_constants(node, folded), graph.arithmetic))
    return folded


def fold_shapes(graph: "Graph") -> "Graph":
    """The same function, with constants in place of its shape arithmetic."""
    folded = graph.folded
    nodes = [with_constants(node, folded) for node in graph.nodes if folded.keys().isdisjoint(node.outputs)]
    return graph.replace(nodes=nodes, outputs=[folded.get(tensor, tensor) for tensor in graph.outputs])
