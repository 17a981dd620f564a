"""Takes apart a node that works both along time and across it."""

import dataclasses
import math

from ..core.operator import Family
from ..graph import Node, Tensor
from ..graph.builder import Builder, replaced, swapped
from ..graph.names import Names
from ..targets.rules import operands as on
from .moves import boxes_of, copies, paddings
from .rows import along, box, with_length


def parts_of(node: Node, axis: int, names: Names) -> list[Node]:
    """Nodes that write the same integers to the same tensors, or the node itself. Time runs along `axis`."""
    b = Builder(node.name, node.source, names=names)
    results = _results(b, node, axis)
    if results is None:
        return [node]
    renamed = {}
    for result, y in zip(results, node.outputs, strict=True):
        if any(result in part.outputs for part in b.nodes):
            renamed[result] = y
        else:
            b.add("RESHAPE", (result, b.integers(y.shape)), [y])
    return [dataclasses.replace(swapped(part, renamed), name=node.name) for part in b.nodes]


def _results(b: Builder, node: Node, axis: int) -> list[Tensor] | None:
    family = node.operator.family
    if family is Family.MATMUL and node.operator.weights is not None:
        return _dense(b, node, axis)
    if not copies(node):
        return None
    if family in (Family.SLICE, Family.SPLIT):
        return _slices(b, node, axis)
    if node.op == "PACK":
        new = node.attrs["axis"] % len(node.output.shape)
        return [b.concat([b.reshape(part, with_length(node.output, new, 1)) for part in node.inputs], new)]
    if on.all_constant(node.inputs[1:]):
        return None
    if family is Family.PAD:
        return _paddings(b, node, axis)
    return _maximum(b, node, axis) if node.op in ("REDUCE_MAX", "MAX_POOL_2D") else None


def _on(b: Builder, node: Node, x: Tensor) -> list[Tensor]:
    b.nodes.append(dataclasses.replace(node, inputs=(x, *node.inputs[1:])))
    return [node.output]


def _dense(b: Builder, node: Node, axis: int) -> list[Tensor] | None:
    """One that makes a matrix of its input by itself gets a reshape for that."""
    x, weights = node.inputs[:2]
    shape = x.size // weights.shape[-1], weights.shape[-1]
    if node.attrs["keep_num_dims"] or x.shape == shape or shape[0] == 1:
        return None
    if x.shape[-1] != shape[1] or math.prod(x.shape[:axis]) == 1:
        return _on(b, node, b.reshape(x, shape))
    # In the matrix, the frames would lie between one another.
    y = dataclasses.replace(node.output, name=b.name(node.op), shape=(*x.shape[:-1], node.output.shape[-1]))
    b.nodes.append(dataclasses.replace(node, outputs=(y,), attrs={**node.attrs, "keep_num_dims": True}))
    return [b.reshape(y, node.output.shape)]


def _slices(b: Builder, node: Node, axis: int) -> list[Tensor] | None:
    if not (boxes := boxes_of(node)):
        return None
    results = []
    for y, ranges in zip(node.outputs, boxes, strict=True):
        rows = along(b, on.main_input(node), axis, ranges[axis])
        part = box(b, rows, [*ranges[:axis], range(rows.shape[axis]), *ranges[axis + 1 :]])
        results.append(b.reshape(part, y.shape))
    return results


def _paddings(b: Builder, node: Node, axis: int) -> list[Tensor] | None:
    x, across = node.inputs[0], paddings(node).copy()
    across[axis] = 0
    if not across.any() or not paddings(node)[axis].any():
        return None
    for pads in (paddings(node) - across, across):
        x = b.op(node.op, (x, b.integers(pads), *node.inputs[2:]), x.shape + pads.sum(1), **node.attrs)
    return [x]


def _maximum(b: Builder, node: Node, axis: int) -> list[Tensor] | None:
    """Over a whole image, the maximum of each row comes first, and leaves less to keep."""
    x, across = node.inputs[0], 3 - axis
    if len(x.shape) != 4 or axis not in (1, 2) or x.shape[across] == 1:
        return None
    shape = with_length(x, across, 1)
    if node.operator.family is Family.REDUCTION:
        if on.reduced_axes(node) != [1, 2]:
            return None
        return _on(b, node, b.op(node.op, (x, b.integers([across])), shape, keep_dims=True))
    if on.kernel(node) != x.shape[1:3] or on.is_padded(node):
        return None
    one_row = replaced(x.shape[1:3], axis - 1, 1)
    rows = b.op(node.op, [x], shape, window=one_row, stride=(1, 1), padding="VALID")
    return [b.op(node.op, [rows], node.output.shape, window=shape[1:3], stride=(1, 1), padding="VALID")]
