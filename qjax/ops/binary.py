"""Elementwise operators on two arrays, which broadcast."""

import numpy as np

from ..definition import Call
from ..fixedpoint.rounding import rescale
from ..fixedpoint.scales import Array, divide, double, namespace, quantize_multiplier
from .conversion import centred
from .registry import define


def add_multipliers(call: Call, spare_bits: int) -> list[tuple[Array, Array]]:
    """The multiplier and shift of each operand, to half the larger scale, and then of their sum."""
    scales = [spec.scale for spec in call.inputs]
    common = 2 * double(namespace(*scales).maximum(*scales))
    to_output = divide(common, 2**spare_bits * double(call.output.scale))
    return [*(quantize_multiplier(divide(scale, common)) for scale in scales), quantize_multiplier(to_output)]


def _add(call: Call, a: Array, b: Array) -> Array:
    """Both operands move to a common scale, with spare low bits, and their sum is rescaled."""
    spare_bits = 15 if call.output.dtype == np.int16 else 20
    *to_common, to_output = add_multipliers(call, spare_bits)
    a, b = (rescale(centred(call, x, index) << spare_bits, *to_common[index]) for index, x in enumerate((a, b)))
    return rescale(a + b, *to_output) + call.output.zero_point


define("ADD", lambda call, a, b: a + b, _add, attrs={"activation": "NONE"})
