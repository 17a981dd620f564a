"""The steps that sum along axes: means, sums and softmax."""

import math

import numpy as np

from ..core.operator import Call, Operator
from ..ops.normalisation import SUM_BITS, exponentials, int16_softmax_multiplier, int16_softmax_tables
from ..ops.reductions import mean_multiplier, resolve_axes
from .operators import KINDS
from .steps import Constants, Kind, Plan, Step, plain_step


def plan_sum(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    """The axes must be adjacent."""
    shape, axes = call.input.shape, np.ravel(np.asarray(constants[1:2]))
    listed = sorted({int(axis) % max(len(shape), 1) for axis in axes})
    if (
        call.input.dtype != call.output.dtype
        or not (shape and listed)
        or listed[-1] - listed[0] >= len(listed)
    ):
        return None

    def step() -> Step:
        over, kind = resolve_axes(axes, len(shape)), KINDS[operator.name]
        start, end = over[0], over[-1] + 1
        rows, count, channels = map(math.prod, (shape[:start], shape[start:end], shape[end:]))
        plain = plain_step(call, kind, (rows, count, channels), (rows, 1, channels), kernel=(1, count))
        return plain.rescaled(*mean_multiplier(call, count if kind is Kind.MEAN else 1))

    return step


def plan_softmax(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    of_int16 = call.input.dtype == np.int16
    # The sum of a longer row can overflow.
    if not call.input.shape or call.input.shape[-1] >= 2 ** (16 if of_int16 else SUM_BITS):
        return None
    *rows, depth = call.input.shape
    image = (math.prod(rows), 1, depth)

    def step() -> Step:
        if not of_int16:
            return plain_step(call, Kind.SOFTMAX, image, image, weights=exponentials(call).astype(np.int32))
        tables = np.concatenate(int16_softmax_tables(call.arithmetic))
        return plain_step(call, Kind.SOFTMAX, image, image, weights=tables).rescaled(
            *int16_softmax_multiplier(call)
        )

    return step
