"""A norm whose rows may differ in size by a factor of thousands.

Squares in int16 span only 180 to 1 in magnitude, so beside one outlier token all others would round to zero.
Each row is therefore divided by a rough estimate of its largest magnitude first. A norm gives the same for any
multiple of a row, so the error of that estimate cancels.
"""

import dataclasses
import math

import numpy as np

from ....core.operator import Family
from ....graph import Graph, Node, Tensor
from ....graph.builder import swapped
from ....typing import Array
from .builder import INT16, FormBuilder, Span
from .finding import Norm, activations_of, before_reshapes, constants_of, is_channelwise
from .rows import HALF_STEPS, OVERSHOOT, as_rows, inverse_root, rough_inverse_root, row_maxima, row_sums

_SCALED, _SQUARED = Span(-OVERSHOOT, OVERSHOOT), Span(0, OVERSHOOT**2)
_WIDEST_SPREAD = 1024
"""From the largest element to the least deviation of a row, for a root that the model uses in some other way."""


def refined_root(b: FormBuilder, root: Node) -> None:
    """For a norm over other axes than the last."""
    x = root.inputs[0]
    b.finish(root, inverse_root(b, x, Span(0, 1, x.name, 1))[1])


def scaled_rows(b: FormBuilder, graph: Graph, norm: Norm) -> dict[Node, list[Node]]:
    """What replaces the norm's root, and each node that multiplies the rows by that root."""
    assert norm.row_shape is not None
    square, length = norm.square, norm.row_shape[-1]
    rows = b.step("SUB", *square.inputs) if square.op == "SQUARED_DIFFERENCE" else square.inputs[0]
    x, count = as_rows(b, b.reshape(rows, norm.row_shape)), length if norm.sums else 1

    def gain_of(*factors: Array) -> Array:
        return (count * math.prod(factor.reshape(1) for factor in factors)) ** -0.5

    def floor_of(epsilon: Array, *factors: Array) -> Array:
        return epsilon.reshape(1) ** 0.5 * gain_of(*factors)

    # Epsilon counts as the square of one more element, so that a row of zeros has a size too.
    floor = None
    if norm.guard is not None:
        floor = Tensor.derived(b.name("floor"), floor_of, *constants_of(norm.guard), *norm.factors)
    peak = row_maxima(b, b.step("ABS", x))
    peak = peak if floor is None else b.step("ADD", peak, floor)
    size = Span(0, 1, peak.name, 1)
    half, _ = rough_inverse_root(b, peak, size)
    shrink = b.step("MUL", half, half, span=size.power(-1, HALF_STEPS))
    scaled = b.step("MUL", x, shrink, span=_SCALED)
    variance = row_sums(b, b.step("MUL", scaled, scaled, span=_SQUARED), 1 / length, _SQUARED)
    if norm.guard is not None and floor is not None:
        least = b.step("MUL", shrink, floor, span=_SCALED)
        variance = b.step(norm.guard.op, variance, b.step("MUL", least, least, span=_SQUARED), span=_SQUARED)
    factor, span = inverse_root(b, variance, _SQUARED)
    gain = np.asarray(gain_of(*(tensor.data for tensor in norm.factors))).item()
    if norm.factors or norm.sums:
        gains = Tensor.derived(b.name("gain"), gain_of, *norm.factors) if norm.factors else gain
        factor = b.step("MUL", factor, gains, span=span.power(1, gain))

    # The root itself has the rows' whole spread of sizes, so it is kept only for readers that need it.
    root = b.step("MUL", shrink, factor, span=size.power(-1, _WIDEST_SPREAD * gain))
    b.reshape(root, norm.root.output.shape)
    b.finish(norm.root, b.notes.spans[root.name])
    replaced = {norm.root: b.nodes}
    for node in norm.nodes:
        if (steps := _steps_before(graph, node, norm, rows)) is not None:
            b.nodes = []
            _repeat(b, [*steps, node], b.step("MUL", scaled, factor))
            replaced[node] = b.nodes
    return replaced


def _steps_before(graph: Graph, product: Node, norm: Norm, rows: Tensor) -> list[Node] | None:
    """If a node multiplies the rows by the root: those that scale their channels first, as in `g * x / s`."""
    root, rows = norm.root.output, before_reshapes(graph, rows)
    if product.op != "MUL" or product.attrs["activation"] != "NONE" or len(activations_of(product)) < 2:
        return None
    x, factor = sorted(product.inputs, key=lambda tensor: before_reshapes(graph, tensor) is root)
    if before_reshapes(graph, factor) is not root or factor.shape != (*x.shape[:-1], 1):
        return None
    steps: list[Node] = []
    while x is not rows:
        node = graph.producers.get(x)
        if node is None or not (node.operator.family is Family.RESHAPE or _only_scales(node)):
            return None
        steps += [] if node.operator.family is Family.RESHAPE else [node]
        x = activations_of(node)[0]
    return steps[::-1]


def _only_scales(node: Node) -> bool:
    is_product = is_channelwise(node) and node.operator.is_product and node.attrs["activation"] == "NONE"
    has_one_each = len(constants_of(node)) == len(activations_of(node)) == 1
    return is_product and has_one_each and activations_of(node)[0].shape == node.output.shape


def _repeat(b: FormBuilder, nodes: list[Node], x: Tensor) -> None:
    """Takes `x` through all of `nodes` but the last, whose result it then is."""
    for node in nodes[:-1]:
        (operand,), result = activations_of(node), dataclasses.replace(node.output, name=b.name(node.op))
        operands = {operand: b.reshape(x, operand.shape), node.output: result}
        b.nodes.append(swapped(node, operands))
        x = b.noted(result, INT16)
    b.reshape(x, nodes[-1].output.shape)
    b.finish(nodes[-1])
