"""A norm whose rows may differ in size by a factor of thousands.

Squares in int16 span only 180 to 1 in magnitude, so beside one outlier token all others would round to zero.
Each row is therefore divided by a rough estimate of its largest magnitude first. A norm gives the same for any
multiple of a row, so the error of that estimate cancels.
"""

import math

from ....graph import Graph, Node, Tensor
from ....typing import Array
from ...rules import operands as on
from .builder import FormBuilder, Span
from .finding import Norm, constant_of
from .rows import HALF_STEPS, OVERSHOOT, as_rows, inverse_root, rough_inverse_root, row_maxima, row_sums

_SCALED, _SQUARED = Span(-OVERSHOOT, OVERSHOOT), Span(0, OVERSHOOT**2)


def is_over_rows(norm: Norm) -> bool:
    """Whether it normalises along the last axis alone."""
    x = norm.reduction.inputs[0]
    return on.reduced_axes(norm.reduction) == [len(x.shape) - 1]


def refined_root(b: FormBuilder, root: Node) -> None:
    """An inverse square root of anything in int16."""
    x = root.inputs[0]
    b.finish(root, inverse_root(b, x, Span(0, 1, x.name, 1))[1])


def scaled_rows(b: FormBuilder, graph: Graph, norm: Norm) -> dict[Node, list[Node]]:
    """What replaces the norm's root, and each node that multiplies the rows by that root."""
    square = norm.square
    rows = b.step("SUB", *square.inputs) if square.op == "SQUARED_DIFFERENCE" else square.inputs[0]
    x = as_rows(b, b.reshape(rows, norm.reduction.inputs[0].shape))
    count = x.shape[-1] if norm.reduction.op == "SUM" else 1
    epsilon = None if norm.guard is None else constant_of(norm.guard)

    def gain_of(*factors: Array) -> Array:
        return math.prod(factor.reshape(1) for factor in factors) ** -0.5 / math.sqrt(count)

    def floor_of(epsilon: Array, *factors: Array) -> Array:
        return epsilon.reshape(1) ** 0.5 * gain_of(*factors)

    # Epsilon counts as the square of one more element, so that a row of zeros has a size too.
    floor = None if epsilon is None else Tensor.derived(b.name("floor"), floor_of, epsilon, *norm.factors)
    peak = row_maxima(b, b.step("ABS", x))
    peak = peak if floor is None else b.step("ADD", peak, floor)
    size = Span(0, 1, peak.name, 1)
    half, _ = rough_inverse_root(b, peak, size)
    shrink = b.step("MUL", half, half, span=size.power(-1, HALF_STEPS))
    scaled = b.step("MUL", x, shrink, span=_SCALED)
    variance = row_sums(b, b.step("MUL", scaled, scaled, span=_SQUARED), 1 / x.shape[-1], _SQUARED)
    if norm.guard is not None and floor is not None:
        least = b.step("MUL", shrink, floor, span=_SCALED)
        variance = b.step(norm.guard.op, variance, b.step("MUL", least, least, span=_SQUARED), span=_SQUARED)
    factor, span = inverse_root(b, variance, _SQUARED)
    gain = 1.0
    if norm.factors or count > 1:
        gains = (
            Tensor.derived(b.name("gain"), gain_of, *norm.factors)
            if norm.factors
            else b.constant([gain_of()])
        )
        gain = gains.data.item()
        factor = b.step("MUL", factor, gains, span=span.power(1, gain))

    # The root itself is kept only for other readers, since it has the rows' whole spread of sizes.
    root = norm.root.output
    factor, shrink = (b.reshape(part, root.shape) for part in (factor, shrink))
    scaled = b.reshape(scaled, rows.shape)
    b.step("MUL", shrink, factor)
    b.finish(norm.root, size.power(-1, HALF_STEPS * gain))
    replaced = {norm.root: b.nodes}
    for node in graph.consumers[root]:
        if node.op == "MUL" and rows in node.inputs and node in norm.nodes:
            b.nodes = []
            b.step("MUL", scaled, factor, **node.attrs)
            b.finish(node)
            replaced[node] = b.nodes
    return replaced
