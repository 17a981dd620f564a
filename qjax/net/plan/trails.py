"""Follows the channels of a tensor of raw values, as far as nodes could as well work on standardised ones."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ...core.operator import Family
from ...graph import Graph, Node, Tensor
from ...graph.interpret import float_step
from ...targets.rules.operands import padding


@dataclasses.dataclass(frozen=True)
class Trail:
    """A tensor is `shifts * shift + scale ** degree * z`, where `z` is what it would be for standardised values."""

    channels: np.ndarray
    """For each element its channel, counted from 1; and 0 for one that comes from elsewhere."""
    shifts: int = 1
    """A difference of raw values has none."""
    degree: float = 1.0


def takes_units(node: Node) -> bool:
    """Whether a node is a linear layer whose weights and bias can take in a shift and a scale."""
    operator = node.operator
    if operator.weights is None or operator.is_transposed or operator.family is Family.RECURRENT:
        return False
    return all(tensor.data is not None for tensor in node.inputs[1:] if tensor is not None)


def is_padded(node: Node) -> bool:
    """Its zeros stand for zeros of the raw values, so these cannot be shifted."""
    return node.operator.family is Family.CONVOLUTION and bool(np.any(padding(node)))


def trails_of(graph: Graph, tensor: Tensor, axis: int, count: int) -> dict[Tensor, Trail]:
    """Those of all tensors that hold the `count` channels along `axis` unmixed."""
    numbers = np.arange(1, count + 1, dtype=np.float32).reshape(-1, *[1] * (len(tensor.shape) - 1 - axis))
    trails = {tensor: Trail(np.broadcast_to(numbers, tensor.shape))}
    for node in graph.nodes:
        if any(trails[t].degree for t in node.inputs if t in trails) and _is_unclamped(node):
            passed = _computed if node.operator.is_elementwise else _moved
            trails.update(zip(node.outputs, passed(node, trails), strict=False))
    return trails


def ends_of(graph: Graph, trails: Mapping[Tensor, Trail]) -> dict[Node, Trail]:
    """The nodes after which no units are left: linear layers, and quotients in which the units cancel.

    A linear layer's trail has the channels along its input's last axis.
    """
    ends = {}
    for node in graph.nodes:
        if takes_units(node) and node.inputs[0] in trails and trails[node.inputs[0]].degree:
            trail, is_dense = trails[node.inputs[0]], node.operator.family is Family.MATMUL
            rows = trail.channels.reshape(-1, node.inputs[1 if is_dense else 0].shape[-1])
            if rows.any() and (rows == rows[0]).all():
                ends[node] = dataclasses.replace(trail, channels=rows[0])
        elif node.output in trails and not trails[node.output].degree:
            ends[node] = trails[node.output]
    return ends


def offsets_of(node: Node) -> list[Tensor]:
    """The constants that a node adds to its other operand or compares it with, which are in that one's units."""
    is_offset = node.operator.is_elementwise and (
        node.operator.combines == "sum" or node.operator.keeps_scale
    )
    return [tensor for tensor in node.inputs if tensor.data is not None] if is_offset else []


def _is_unclamped(node: Node) -> bool:
    return node.attrs.get("activation", "NONE") == "NONE"


def _computed(node: Node, trails: Mapping[Tensor, Trail]) -> list[Trail]:
    """Through an elementwise node."""
    operator, operands = node.operator, [tensor for tensor in node.inputs if tensor.data is None]
    if not all(tensor in trails for tensor in operands) or node.output.dtype.kind != "f":
        return []
    first, last = trails[operands[0]], trails[operands[-1]]
    channels, others = (np.broadcast_to(trail.channels, node.output.shape) for trail in (first, last))
    if (channels != others).any():
        return []
    if node.op == "SUB" and len(operands) == 2 and first.degree == last.degree:
        return [Trail(channels, first.shifts - last.shifts, first.degree)]
    if first.shifts or last.shifts:
        return []
    degrees = [trails[tensor].degree if tensor in trails else 0 for tensor in node.inputs]
    if operator.combines == "product":
        return [Trail(channels, 0, sum(degrees))]
    if node.op == "DIV":
        return [Trail(channels, 0, degrees[0] - degrees[1])]
    # The degree of a function such as an exponential is only an estimate.
    is_power = operator.combines == "sum" or operator.degree not in (0, 1) or node.op == "ABS"
    is_power |= operator.keeps_scale and len(node.inputs) == 2
    return (
        [Trail(channels, 0, first.degree * operator.degree)]
        if is_power and first.degree == last.degree
        else []
    )


def _moved(node: Node, trails: Mapping[Tensor, Trail]) -> list[Trail]:
    """Through a node that moves values, or takes the mean or an extreme of some."""
    found = [trails[tensor] for tensor in node.inputs if tensor in trails]
    indices = [t for t in node.inputs if t is not None and t.dtype.kind != "f"]
    if not (node.operator.keeps_scale or node.op == "MEAN") or any(t.data is None for t in indices):
        return []
    if len({(trail.shifts, trail.degree) for trail in found}) > 1:
        return []

    def through(function: np.ufunc) -> np.ndarray:
        values = {t: t.data if t in indices else np.zeros(t.shape, np.float32) for t in node.tensors}
        values |= {t: function(trails[t].channels) for t in node.inputs if t in trails}
        return np.concatenate([np.ravel(y) for y in float_step(node, [values.get(t) for t in node.inputs])])

    channels = through(np.positive)
    # A window that takes in two channels gives an average that is no channel, or extremes that differ.
    if node.operator.family in (Family.POOL, Family.REDUCTION, Family.RESIZE):
        spread = np.abs(through(np.square) - np.square(channels)) + np.abs(through(np.negative) + channels)
        if (spread > 0.01 + 1e-5 * np.square(channels)).any():
            return []
    parts = np.split(np.rint(channels), np.cumsum([tensor.size for tensor in node.outputs])[:-1])
    pairs = zip(parts, node.outputs, strict=True)
    return [dataclasses.replace(found[0], channels=part.reshape(tensor.shape)) for part, tensor in pairs]
