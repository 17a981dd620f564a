"""Between real numbers and integers, and from one integer format to another."""

import functools

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..core.qarray import QArray, along
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow, rescale
from ..fixedpoint.scales import divide, quantize_multiplier, quantize_real
from ..typing import Array
from .registry import define


def _conversion_real(call: Call, x: Array) -> Array:
    is_between_floats = all(jnp.issubdtype(spec.dtype, jnp.floating) for spec in (call.input, call.output))
    if not call.quantized and not is_between_floats:
        raise QjaxError(
            f"it converts {call.input.dtype} to {call.output.dtype}, and the integer must have a scale"
        )
    return x


def centred(call: Call, x: Array, operand: int = 0) -> Array:
    """An operand less its zero point, as int32."""
    return narrow(x) - call.inputs[operand].zero_point


def requantized(call: Call, steps: Array) -> Array:
    """Steps of the input, as steps of the result."""
    return rescale(steps, *quantize_multiplier(divide(call.input.scale, call.output.scale)))


def _quantize(call: Call, x: Array) -> Array:
    out = call.output
    if out.scale is None or not jnp.issubdtype(out.dtype, jnp.integer):
        raise QjaxError(
            f"the result is {out.dtype} with scale {out.scale}, and must be an integer with a scale"
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        if call.input.scale is None or np.size(call.input.scale) != 1 or np.size(out.scale) != 1:
            raise QjaxError("from integers to integers, the input and the result must each have one scale")
        return requantized(call, centred(call, x)) + out.zero_point
    scale, zero_point = (along(part, out.axis, x.ndim) for part in (out.scale, out.zero_point))
    return quantize_real(x, scale, zero_point, *(call["levels"] or out.limits))


def _dequantize(call: Call, x: Array) -> Array:
    if not jnp.issubdtype(call.output.dtype, jnp.floating):
        raise QjaxError(
            f"the result is {call.output.dtype}, and must be a float: use QUANTIZE between integers"
        )
    return QArray(x, call.input.scale, call.input.zero_point, axis=call.input.axis).to_float()


_define = functools.partial(define, family=Family.CONVERSION, channel_scales=True)

# `levels` narrows the type's range, for weights: (-7, 7) is int4. It never reaches a file.
_define(
    "QUANTIZE",
    _conversion_real,
    _quantize,
    attrs={"levels": None},
    result_kinds=("iu",),
    rounds_operand=True,
    homogeneous=True,
    max_gain=16384,
)
_define("DEQUANTIZE", _conversion_real, _dequantize, result_kinds=("f",))
