"""The formats with which adding a constant changes only the zero point."""

from typing import NamedTuple

import numpy as np

from ...fixedpoint.scales import namespace, quantize_real, single
from ...graph import Node
from ...typing import Array
from ..plan.plan import Plan


class Offset(NamedTuple):
    """The constant and the sum both have the scale of the other operand."""

    constant_zero_point: int
    steps: Array
    """The constant, rounded to that scale."""
    zero_point: Array
    """The sum's."""
    fits: Array
    """Whether the type has that zero point. If not, the sum keeps a format of its own, and is computed."""


def offset_of(plan: Plan, node: Node, scale: Array, zero_point: Array) -> Offset:
    """For one of `plan.offsets`, given the format of its computed operand."""
    value, (low, high) = np.float32(plan.sources[node.inputs[1]].data.item()), node.output.spec.limits
    xp, reach = namespace(scale, zero_point), high - low + 1
    steps = quantize_real(value, single(scale), np.zeros((), np.int32), -reach, reach)
    moved = zero_point - steps
    return Offset(low if value > 0 else high, steps, moved, xp.logical_and(low <= moved, moved <= high))
