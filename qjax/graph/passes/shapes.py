"""Passes on shapes: filling in those that a file leaves open, and folding the arithmetic on them."""

import dataclasses

from ...core.operator import Family
from ...errors import QjaxError
from ...ops.registry import OPERATORS
from ..abstract import result_shapes
from ..blame import blaming
from ..control import Control, control_of
from ..folding import after_folding, can_fold, fold, with_constants
from ..graph import Graph
from ..ir import Node, Tensor


def fold_shapes(graph: Graph) -> Graph:
    """The same function, with constants in place of its shape arithmetic."""
    outputs = [graph.folded.get(tensor, tensor) for tensor in graph.outputs]
    return graph.replace(nodes=after_folding(graph.nodes, graph.folded), outputs=outputs)


def open_axes(tensor: Tensor) -> list[int]:
    """The axes whose size its file leaves to the runtime."""
    return [axis for axis, size in enumerate(tensor.shape_signature or ()) if size == -1]


def unsized_axes(tensor: Tensor) -> list[int]:
    """The open axes, but for the batch, for which its file stores only the placeholder 1."""
    return [axis for axis in open_axes(tensor) if axis and tensor.shape[axis] == 1]


def require_sizes(graph: Graph) -> None:
    """Refuse to take the placeholders in the shapes of a file's inputs for sizes."""
    for tensor in filter(unsized_axes, graph.inputs):
        shape = ", ".join(
            "?" if axis in unsized_axes(tensor) else str(n) for axis, n in enumerate(tensor.shape)
        )
        raise QjaxError(
            f"the file leaves the shape of its input {tensor.name} open, as ({shape})\n"
            "  fix: give a size for each ?, with `export.load(path, input_shapes=...)` or --input-shape"
        )


def _may_be(result: Tensor, operand: Tensor) -> bool:
    """Whether they differ in shape, and only where the result's is open."""
    if len(result.shape) != len(operand.shape):
        return False
    differing = {axis for axis, size in enumerate(result.shape) if size != operand.shape[axis]}
    return bool(differing) and differing <= set(open_axes(result))


def _has_open_result(node: Node) -> bool:
    """Converters store an unknown size as 1 with -1 in the signature, and an unknown rank as no axes."""
    # A convolution passes axis 0 on, and is slow to trace.
    first = 1 if node.operator.family is Family.CONVOLUTION and not node.operator.is_transposed else 0
    return any(not tensor.shape or -1 in (tensor.shape_signature or ())[first:] for tensor in node.outputs)


def with_inferred_shapes(graph: Graph) -> Graph:
    """The graph, with the shapes that follow from its inputs' wherever it leaves them open."""
    if not any(map(_has_open_result, graph.nodes)):
        return graph
    changed: dict[Tensor, Tensor] = {}
    folded: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if control_of(node) is Control.WHILE:
            # A loop gives back what it carries, and a converter forgets the length of what it collects.
            carried = zip(node.outputs, (changed.get(t, t) for t in node.inputs), strict=False)
            changed.update(
                {t: dataclasses.replace(t, shape=x.shape) for t, x in carried if x and _may_be(t, x)}
            )
        if node.op not in OPERATORS:
            continue
        stale = _has_open_result(node) or not changed.keys().isdisjoint(node.inputs)
        node = dataclasses.replace(node, inputs=tuple(folded.get(t, changed.get(t, t)) for t in node.inputs))
        try:
            if stale:
                with blaming(node):
                    shapes = result_shapes(with_constants(node, {}), graph.arithmetic, stated=False)
                pairs = zip(node.outputs, shapes, strict=False)
                changed.update({t: dataclasses.replace(t, shape=s) for t, s in pairs if s != t.shape})
            settled = dataclasses.replace(node, outputs=tuple(changed.get(t, t) for t in node.outputs))
            if can_fold(settled, {}):
                folded.update(zip(node.outputs, fold(settled, graph.arithmetic).values(), strict=False))
        except QjaxError:
            continue  # The stated shapes stay, and `verify` reports the node if they are wrong.
    return graph.with_tensors(changed)
