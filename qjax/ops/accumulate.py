"""Sums of products and their rescaling: what convolutions and dense layers share."""

import numpy as np
from jax import lax

from ..core.operator import Call, Spec
from ..fixedpoint.floats import rescale_as_float64
from ..fixedpoint.rounding import narrow, rescale, rescale_wide, wide
from ..fixedpoint.scales import divide, double, multiplier_of_product
from ..typing import Array

INT32_CODE = 2
"""How the attribute `quantized_bias_type` spells int32."""


def _signed(values: Array, zero_point: Array) -> tuple[Array, Array]:
    if values.dtype == np.uint8:
        return (values ^ np.uint8(128)).view(np.int8), zero_point - 128
    return values, zero_point


def _dot(x: Array, weights: Array) -> Array:
    return lax.dot_general(x, weights.T, (((x.ndim - 1,), (0,)), ((), ())), preferred_element_type=np.int32)


def dot_with_zero_points(x: Array, weights: Array, x_spec: Spec, weight_spec: Spec) -> Array:
    """`(x - its zero point) @ (weights - theirs).T`, from int8 products. It is int64 for an int16 `x`."""
    asymmetric = weights.dtype == np.uint8 or (
        isinstance(weight_spec.zero_point, np.ndarray) and weight_spec.zero_point.any()
    )
    x, x_zero = _signed(x, x_spec.zero_point)
    weights, weight_zero = _signed(weights, weight_spec.zero_point)
    weight_sums = narrow(narrow(weights).sum(axis=1))
    if x.dtype == np.int16:
        high, low = (x >> 8).astype(np.int8), ((x & 255) - 128).astype(np.int8)
        return wide(_dot(high, weights)) * 256 + _dot(low, weights) + (128 - wide(x_zero)) * weight_sums
    total = _dot(x, weights) - x_zero * weight_sums
    if asymmetric:
        total -= weight_zero * narrow((narrow(x) - x_zero).sum(axis=-1, keepdims=True))
    return total


def output_multiplier(call: Call, x: Spec, weights: Spec) -> tuple[Array, Array]:
    """The multiplier and shift from accumulator to result."""
    return multiplier_of_product(x.scale, weights.scale, call.output.scale)


def has_wide_accumulator(x: Spec, bias: Spec | None, stated_type: int = 0) -> bool:
    """int16 inputs accumulate in 48 bits, unless their bias is int32 or, if absent, is stated to be."""
    return x.dtype == np.int16 and (stated_type != INT32_CODE if bias is None else bias.dtype == np.int64)


def requantize(call: Call, total: Array, bias: Array | None, *, round_once: bool = False) -> Array:
    """The result of an operator on `(x, weights, bias)`, from its sums of products. Channels come last."""
    x, weights = call.inputs[:2]
    stated_type = call.attrs.get("quantized_bias_type", 0)
    is_wide = has_wide_accumulator(x, None if bias is None else call.inputs[2], stated_type)
    accumulator = wide if is_wide else narrow
    total = accumulator(total) if bias is None else accumulator(total) + accumulator(bias)
    if round_once:
        factor = divide(double(x.scale) * double(weights.scale), call.output.scale)
        return rescale_as_float64(total, factor) + call.output.zero_point
    rounding = rescale_wide if is_wide else rescale
    return rounding(total, *output_multiplier(call, x, weights)) + call.output.zero_point
