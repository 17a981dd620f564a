"""Elementwise operators on two arrays, which broadcast."""

import numpy as np

from ..definition import Call
from ..fixedpoint.rounding import rescale
from ..fixedpoint.scales import Array, divide, double, namespace, quantize_multiplier
from .conversion import centred
from .registry import define


def _add(call: Call, a: Array, b: Array) -> Array:
    """Both operands move to half the larger scale, with spare low bits, and their sum is rescaled."""
    spare_bits = 15 if call.output.dtype == np.int16 else 20
    scales = [spec.scale for spec in call.inputs]
    common = 2 * double(namespace(*scales).maximum(*scales))
    a, b = (
        rescale(centred(call, x, index) << spare_bits, *quantize_multiplier(divide(scales[index], common)))
        for index, x in enumerate((a, b))
    )
    to_output = divide(common, 2**spare_bits * double(call.output.scale))
    return rescale(a + b, *quantize_multiplier(to_output)) + call.output.zero_point


define("ADD", lambda call, a, b: a + b, _add, attrs={"activation": "NONE"})
