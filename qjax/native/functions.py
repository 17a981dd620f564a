"""The steps of functions of one element."""

import dataclasses
import math

import jax
import numpy as np

from ..core.operator import Call, Operator
from ..core.promotion import standard_promotion
from ..fixedpoint.scales import divide, namespace, quantize_multiplier
from ..ops.sigmoids import CURVE, LOGISTIC_POWERS, TANH_POWERS, table_multiplier
from ..ops.unary import inverse_root_multiplier, inverse_roots
from ..typing import Array
from .operators import FUNCTIONS_OF_INT16
from .steps import Constants, Kind, Plan, Step, plain_step

KNOTS = np.concatenate([np.arange(-(2**15), 2**15 - 128, 128), np.arange(2**15 - 128, 2**15)]).astype(
    np.int16
)
"""The inputs whose results give an interpolated function: where each line starts, and all of the last line."""


def plan_function(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    wide = [spec.dtype == np.int16 for spec in (call.input, call.output)]
    kind = FUNCTIONS_OF_INT16.get(operator.name, Kind.TABLE16) if any(wide) else Kind.TABLE
    if kind is Kind.INVERSE_ROOT and call.arithmetic == "litert":
        kind = Kind.INTERPOLATE
    if any(wide) and not all(wide) and kind is not Kind.REQUANTIZE:
        return None
    return lambda: _step(kind, operator, call)


def _step(kind: Kind, operator: Operator, call: Call) -> Step:
    flat = (math.prod(call.input.shape), 1, 1)
    if kind is Kind.TABLE:
        return Step(kind, flat, flat, weights=_results_at(operator, call, _every_value(call.input.dtype)))
    step = plain_step(call, kind, flat, flat)
    if kind is Kind.REQUANTIZE:
        if operator.bounds[0] == 0:  # ReLU
            step = dataclasses.replace(step, bounds=(call.output.zero_point, step.bounds[1]))
        return step.rescaled(*quantize_multiplier(divide(call.input.scale, call.output.scale)))
    if kind in (Kind.LOGISTIC, Kind.TANH):
        powers = TANH_POWERS if kind is Kind.TANH else LOGISTIC_POWERS
        return dataclasses.replace(step, weights=CURVE).rescaled(*table_multiplier(call.input.scale, powers))
    if kind is Kind.INVERSE_ROOT:
        return dataclasses.replace(step, weights=inverse_roots(2**15)).rescaled(
            *inverse_root_multiplier(call)
        )
    inputs = KNOTS if kind is Kind.INTERPOLATE else _every_value(call.input.dtype)
    return dataclasses.replace(step, input_zero=0, output_zero=0, weights=_results_at(operator, call, inputs))


def _every_value(dtype: np.dtype) -> np.ndarray:
    """In the order of their bits."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def _results_at(operator: Operator, call: Call, inputs: np.ndarray) -> Array:
    """A NumPy array unless a scale is traced."""
    parts = (part for spec in (call.input, call.output) for part in (spec.scale, spec.zero_point))
    if namespace(*parts) is not np:
        return operator.evaluate(call, inputs)[0]
    eagerly = jax.ensure_compile_time_eval()
    with eagerly, jax.enable_x64(True), standard_promotion(), jax.transfer_guard("allow"):
        return np.asarray(operator.evaluate(call, inputs)[0])
