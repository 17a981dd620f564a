"""The steps of functions of one element whose input or result is int16. See kernels/functions16.h."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ..core.operator import Call, Operator
from ..fixedpoint.scales import divide, quantize_multiplier
from ..ops.sigmoids import CURVE, LOGISTIC_POWERS, TANH_POWERS, table_multiplier
from ..ops.unary import inverse_root_multiplier, inverse_roots
from .operators import FUNCTIONS_OF_INT16, plain_step, results_at
from .steps import Kind, Step

KNOTS = np.concatenate([np.arange(-(2**15), 2**15 - 128, 128), np.arange(2**15 - 128, 2**15)]).astype(
    np.int16
)
"""The inputs whose results give an interpolated function: where each line starts, and all of the last line."""


def plan(operator: Operator, call: Call) -> Callable[[], Step] | None:
    """A function that makes the step, or None if the kernels cannot compute the call."""
    kind = FUNCTIONS_OF_INT16.get(operator.name, Kind.TABLE16)
    if kind is Kind.INVERSE_ROOT and call.arithmetic == "litert":
        kind = Kind.INTERPOLATE
    if kind is not Kind.REQUANTIZE and not call.input.dtype == call.output.dtype == np.int16:
        return None
    return lambda: _step(kind, operator, call)


def _step(kind: Kind, operator: Operator, call: Call) -> Step:
    flat = (math.prod(call.input.shape), 1, 1)
    step = plain_step(call, kind, flat, flat)
    if kind is Kind.REQUANTIZE:
        if operator.bounds[0] == 0:
            step = dataclasses.replace(step, bounds=(call.output.zero_point, step.bounds[1]))
        return step.rescaled(*quantize_multiplier(divide(call.input.scale, call.output.scale)))
    if kind in (Kind.LOGISTIC, Kind.TANH):
        powers = TANH_POWERS if kind is Kind.TANH else LOGISTIC_POWERS
        return dataclasses.replace(step, weights=CURVE).rescaled(*table_multiplier(call.input.scale, powers))
    if kind is Kind.INVERSE_ROOT:
        return dataclasses.replace(step, weights=inverse_roots(2**15)).rescaled(
            *inverse_root_multiplier(call)
        )
    inputs = KNOTS if kind is Kind.INTERPOLATE else np.arange(2**16, dtype=np.uint16).view(np.int16)
    return dataclasses.replace(step, input_zero=0, output_zero=0, weights=results_at(operator, call, inputs))
