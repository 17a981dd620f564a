"""Works out the shape arithmetic that converters leave in a graph, since XLA needs shapes as constants."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ..core.operator import Family
from ..core.promotion import standard_promotion
from ..ops.registry import OPERATORS
from .abstract import verify_result_shapes
from .blame import blaming
from .ir import Node, Tensor

LARGEST_FOLDED = 1024
"""Elements. Shapes, axes and paddings have a handful."""

Folded = Mapping[Tensor, Tensor]
"""From a computed tensor to the constant that it always equals."""


def can_fold(node: Node, known: Mapping[Tensor, object]) -> bool:
    operands = [] if node.operator.family is Family.SHAPE else [t for t in node.inputs if t is not None]
    return (
        node.op in OPERATORS
        and all(t in known or t.data is not None for t in operands)
        and all(t.scale is None and t.size <= LARGEST_FOLDED for t in (*operands, *node.outputs))
    )


def fold(node: Node, arithmetic: str) -> dict[Tensor, Tensor]:
    """The results of a node whose operands are constants, or that reads only their shapes."""
    with blaming(node):
        # The stated shapes are small, but the operands may ask for anything.
        verify_result_shapes(node, arithmetic)
        return evaluated(node, arithmetic)


def evaluated(node: Node, arithmetic: str) -> dict[Tensor, Tensor]:
    """As `fold`, for a node whose results are known to have the stated shapes."""
    # Where only the shape is read, any array of that shape will do.
    known = {t: np.broadcast_to(False, t.shape) if t.data is None else t.data for t in node.inputs if t}
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), standard_promotion():
        results = node.operator.evaluate(node.call(arithmetic), *map(known.get, node.inputs))
    return {t: Tensor.constant(t.name, x) for t, x in zip(node.outputs, results, strict=True)}


def with_constants(node: Node, folded: Folded) -> Node:
    """The node, reading constants wherever that is possible."""
    inputs = [folded.get(tensor, tensor) for tensor in node.inputs]
    for index, tensor in enumerate(inputs):
        if index == node.operator.result_shape and tensor and tensor.data is None and node.outputs:
            inputs[index] = Tensor.constant(tensor.name, node.output.shape, np.int32)
    return node if tuple(inputs) == node.inputs else dataclasses.replace(node, inputs=tuple(inputs))


def after_folding(nodes: Sequence[Node], folded: Folded) -> list[Node]:
    """The nodes that are still to be computed, reading constants in place of the others' results."""
    return [with_constants(node, folded) for node in nodes if folded.keys().isdisjoint(node.outputs)]


def folded_tensors(nodes: Sequence[Node], arithmetic: str) -> dict[Tensor, Tensor]:
    """The plain integers that do not depend on the inputs' values, and what they are made from."""
    makers: dict[Tensor, Node] = {}
    for node in nodes:
        if can_fold(node, makers):
            makers.update(dict.fromkeys(node.outputs, node))
    needed = {tensor for tensor in makers if tensor.dtype.kind == "i"}
    for tensor, node in reversed(makers.items()):
        if tensor in needed and node.operator.family is not Family.SHAPE:
            needed.update(node.inputs)
    folded: dict[Tensor, Tensor] = {}
    for node in dict.fromkeys(node for tensor, node in makers.items() if tensor in needed):
        folded.update(fold(with_constants(node, folded), arithmetic))
    return folded
