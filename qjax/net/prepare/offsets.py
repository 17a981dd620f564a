"""The formats with which adding a constant changes only the zero point."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...core.portable import in_float64, stop_gradient
from ...fixedpoint.scales import namespace, quantize_real, single
from ...graph import Node, Tensor
from ...typing import Array
from ..plan.plan import Plan

_MOST_STEPS = 2**16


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


def with_fractions(
    plan: Plan, constants: Mapping[Tensor, Array], scale_of: Callable[[Tensor], Array]
) -> dict[Tensor, Array]:
    """`constants`, with the fraction of a step that a zero point cannot hold added by the next layer's bias.

    The layer then gives the model's results, but where it reads padding, which is off by that fraction.
    """
    results = dict(constants)
    for tensor, bias in plan.biases.items():
        if (offset := bias.offset) is not None:
            operands = np.float32(offset.value), stop_gradient(scale_of(offset.constant))
            (fraction,) = in_float64(_fraction, *operands, surrogate=_no_fraction)
            shifted = functools.partial(_shifted, offset.summed)
            (results[tensor],) = in_float64(shifted, constants[tensor], constants[bias.weights], fraction)
    return results


def _fraction(value: Array, scale: Array) -> list[Array]:
    return [value - scale * quantize_real(value, scale, np.zeros((), np.int32), -_MOST_STEPS, _MOST_STEPS)]


def _no_fraction(value: Array, scale: Array) -> list[Array]:
    return [0 * scale]


def _shifted(summed: tuple[int, ...], bias: Array, weights: Array, fraction: Array) -> list[Array]:
    return [bias + fraction * weights.sum(summed)]
