"""A constant that is added by changing the zero point alone.

Such an ADD gives the very integers that it reads. A file holds it as a RESHAPE, which costs nothing. While a net
trains it is an ADD, since only that says what happens to the real numbers.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ..graph import Graph
from ..ir import Node, Tensor


def as_reshapes(graph: Graph, sums: Iterable[Node]) -> Graph:
    """The graph with a RESHAPE for each ADD that has the constant of one of `sums`, if it changes no integer."""
    offsets = {node.inputs[1].name for node in sums}
    free = {node for node in graph.nodes if node.op == "ADD" and node.inputs[1].name in offsets}
    free = set(filter(_keeps_integers, free))
    if not free:
        return graph
    return graph.replace(nodes=[_reshape(node) if node in free else node for node in graph.nodes])


def as_sums(graph: Graph) -> tuple[Graph, tuple[Node, ...]]:
    """The graph with an ADD for each RESHAPE that changes only the zero point, and those ADDs."""
    sums = {node: _sum(node) for node in graph.nodes if node.op == "RESHAPE" and _moves_zero(node)}
    if not sums:
        return graph, ()
    return graph.replace(nodes=[sums.get(node, node) for node in graph.nodes]), tuple(sums.values())


def _moves_zero(node: Node) -> bool:
    x, y = node.inputs[0], node.output
    if not (isinstance(x.scale, float) and isinstance(y.scale, float) and x.dtype.itemsize == 1):
        return False
    is_alike = (x.shape, x.dtype, x.scale) == (y.shape, y.dtype, y.scale)
    return is_alike and x.data is None and x.zero_point != y.zero_point


def _keeps_integers(node: Node) -> bool:
    (x, offset), y = node.inputs, node.output
    steps = int(offset.data.item()) - offset.zero_point
    return x.scale == offset.scale == y.scale and x.zero_point - y.zero_point == steps


def _reshape(node: Node) -> Node:
    attrs = {"new_shape": node.output.shape}
    return Node("RESHAPE", node.inputs[:1], node.outputs, attrs, node.name, node.source, alias=node.alias)


def _sum(node: Node) -> Node:
    x, y = node.inputs[0], node.output
    offset = offset_in_steps(f"{y.name}/zero_point_offset", x, x.zero_point - y.zero_point)
    return dataclasses.replace(node, op="ADD", inputs=(x, offset), attrs={}, version=1)


def offset_in_steps(name: str, x: Tensor, steps: int) -> Tensor:
    """A constant with the scale of `x`. Its zero point lies at one end, so that it holds any difference of two."""
    zero_point = x.spec.limits[0 if steps > 0 else 1]
    values = np.full((1,) * len(x.shape), zero_point + steps)
    return Tensor.constant(name, values, x.dtype, scale=x.scale, zero_point=zero_point)
