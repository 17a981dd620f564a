"""Between real numbers and integers, and from one integer format to another."""

from ..definition import Call
from ..fixedpoint.rounding import narrow, rescale
from ..fixedpoint.scales import Array, divide, quantize_multiplier, quantize_real
from ..qarray import QArray, along
from .registry import define


def identity(call: Call, x: Array) -> Array:
    return x


def centred(call: Call, x: Array, operand: int = 0) -> Array:
    """An operand less its zero point, as int32."""
    return narrow(x) - call.inputs[operand].zero_point


def _quantize(call: Call, x: Array) -> Array:
    out = call.output
    if call.input.scale is not None:
        multiplier, shift = quantize_multiplier(divide(call.input.scale, out.scale))
        return rescale(centred(call, x), multiplier, shift) + out.zero_point
    scale, zero_point = (along(part, out.axis, x.ndim) for part in (out.scale, out.zero_point))
    return quantize_real(x, scale, zero_point, *(call["levels"] or out.limits))


def _dequantize(call: Call, x: Array) -> Array:
    return QArray(x, call.input.scale, call.input.zero_point, axis=call.input.axis).to_float()


# `levels` narrows the type's range, for weights: (-7, 7) is int4. It never reaches a file.
define("QUANTIZE", identity, _quantize, attrs={"levels": None}, rounds_operand=True)
define("DEQUANTIZE", identity, _dequantize)
