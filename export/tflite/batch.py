"""Leaves the batch size open in a file, so that LiteRT can resize it."""

import dataclasses
from collections.abc import Collection

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Graph, Node, Tensor
from qjax.graph.batches import is_batched
from qjax.ops.registry import OPERATORS

# These work on the later axes of their first operand.
_PER_ROW = {
    *("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "DEPTH_TO_SPACE", "FULLY_CONNECTED"),
    *("L2_NORMALIZATION", "L2_POOL_2D", "LOG_SOFTMAX", "MAX_POOL_2D", "RESIZE_BILINEAR"),
    *("RESIZE_NEAREST_NEIGHBOR", "SOFTMAX", "SPACE_TO_DEPTH"),
}


def _broadcasts(node: Node, batched: Collection[Tensor]) -> bool:
    rank, rows = len(node.output.shape), node.output.shape[:1]
    return all(
        len(t.shape) == rank and t.shape[:1] == rows
        if t in batched
        else len(t.shape) < rank or t.shape[0] == 1
        for t in node.inputs
    )


def _keeps_samples_apart(node: Node, batched: Collection[Tensor]) -> bool:
    """More samples along axis 0 of its `batched` operands give more along axis 0 of its results."""
    op, operator, attrs = node.op, node.operator, node.attrs
    if op not in OPERATORS or not all(tensor.shape for tensor in node.outputs):
        return False
    data = node.inputs[operator.data]
    rank = max(len(data.shape), len(node.output.shape)) if op in ("PACK", "EXPAND_DIMS") else len(data.shape)
    if operator.is_elementwise or op == "BATCH_MATMUL":
        return _broadcasts(node, batched) and (op != "BATCH_MATMUL" or len(node.output.shape) > 2)
    if operator.family is Family.JOIN:
        return all(tensor in batched for tensor in node.inputs) and attrs["axis"] % rank > 0
    if op == "GATHER" and data not in batched:
        return attrs["axis"] % rank == 0
    if any(t is not None and t is not data and t.data is None for t in node.inputs) or data not in batched:
        return False
    constant = np.ravel(node.inputs[1].data) if node.inputs[1:] and node.inputs[1] else np.zeros(0)
    if operator.axes is not None:
        return bool(np.all(node.inputs[operator.axes].data % rank))
    match op:
        case "RESHAPE" | "SQUEEZE":
            return data.size > 0
        case "UNPACK" | "GATHER":
            return attrs["axis"] % rank > 0 and not attrs.get("batch_dims")
        case "TRANSPOSE":
            return constant[0] % rank == 0
        case "PAD" | "PADV2" | "MIRROR_PAD":
            return not constant[:2].any()
        case "TILE":
            return constant[0] == 1
        case "SLICE":
            return node.output.shape[0] == data.shape[0]
        case "STRIDED_SLICE":
            plain = not (attrs["ellipsis_mask"] | attrs["new_axis_mask"] | attrs["shrink_axis_mask"]) & 1
            return plain and node.inputs[3].data[0] == 1 and node.output.shape[0] == data.shape[0]
    return op in _PER_ROW and rank > 1


def _opened(node: Node) -> Node:
    """The node, without the size of axis 0 in its constants."""
    open_shape = Tensor.constant(f"{node.name}/shape", (-1, *node.output.shape[1:]), np.int32)
    match node.op:
        case "RESHAPE" | "SQUEEZE":
            return dataclasses.replace(node, op="RESHAPE", inputs=(node.inputs[0], open_shape), attrs={})
        case "SLICE":
            size = Tensor.constant(f"{node.name}/size", open_shape.data, node.inputs[2].dtype)
            return dataclasses.replace(node, inputs=(*node.inputs[:2], size))
        case "STRIDED_SLICE":
            masks = {mask: node.attrs[mask] | 1 for mask in ("begin_mask", "end_mask")}
            return dataclasses.replace(node, attrs={**node.attrs, **masks})
    return node


def with_open_batch(graph: Graph) -> Graph:
    """A verified graph, with -1 for its batch size if every node allows that. A loaded one keeps its own."""
    if any(tensor.shape_signature is not None for tensor in graph.inputs) or graph.memory.tensors:
        return graph
    batched, nodes = set(filter(is_batched, graph.inputs)), []
    for node in graph.nodes:
        if batched.isdisjoint(node.inputs):
            nodes.append(node)
        elif _keeps_samples_apart(node, batched):
            nodes.append(_opened(node))
            batched.update(node.outputs)
        else:
            return graph
    opened = {t: dataclasses.replace(t, shape_signature=(-1, *t.shape[1:])) for t in batched}
    return graph.replace(nodes=nodes).with_tensors(opened)
