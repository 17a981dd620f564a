"""The steps of layers with weights, and of pooling."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..core.operator import Call, Operator
from ..fixedpoint.scales import divide, double, namespace
from ..ops.accumulate import has_wide_accumulator
from ..ops.binary import product_multiplier
from ..ops.windows import Window
from ..typing import Array
from .operators import DEEPEST_SUM, KINDS, LARGEST_TENSOR, is_quantized, slides
from .steps import Constants, Kind, Pair, Plan, Step, plain_step

MOST_GROUPS = 16
"""A grouped convolution runs as a full one with zeros, which pays only while the groups are few."""

MOST_INT16_TAPS = 511
"""Of a depthwise filter. Its sum then fits 32 bits."""

LARGEST_INT16_WINDOW = 2**15
"""Of a pooling, for the same reason."""


def plan_pool(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    if call.input.dtype != call.output.dtype or _padded_size(call) > LARGEST_TENSOR:
        return None
    if call.input.dtype == np.int16 and math.prod(call["window"]) > LARGEST_INT16_WINDOW:
        return None
    return lambda: _sliding(call, KINDS[operator.name], call["window"], call.input.shape[3])


def plan_layer(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    if call.input.dtype != call.output.dtype or not _supports_weights(operator, call):
        return None
    if slides(operator) and _padded_size(call) > LARGEST_TENSOR:
        return None
    describe: Callable[..., Step] = _depthwise if operator.is_depthwise else _convolution
    if call.input.dtype != np.int16:
        return lambda: describe(operator, call, *constants[1:])
    shape = call.inputs[1].shape
    terms, most = (shape[1:3], MOST_INT16_TAPS) if operator.is_depthwise else (shape[1:], DEEPEST_SUM)
    if math.prod(terms) > most:
        return None
    return lambda: _of_int16(call, describe(operator, call, *constants[1:]))


def _of_int16(call: Call, step: Step) -> Step:
    bias = call.inputs[2] if len(call.inputs) > 2 else None
    wide_sums = has_wide_accumulator(call.input, bias, call.attrs.get("quantized_bias_type", 0))
    kind = Kind.DEPTHWISE16 if step.kind is Kind.DEPTHWISE else Kind.CONVOLUTION16
    return dataclasses.replace(step, kind=kind, wide_sums=wide_sums)


def _padded_size(call: Call) -> int:
    """At least the elements of the image, with the most padding that a window may need."""
    size = call["window"] if "window" in call.attrs else call.inputs[1].shape[1:3]
    steps = zip(call.input.shape[1:3], size, call.attrs.get("dilation", (1, 1)), call["stride"], strict=False)
    sides = (side + int(window) * int(dilation) + int(stride) for side, window, dilation, stride in steps)
    return math.prod((*sides, *call.input.shape[3:]))


def _supports_weights(operator: Operator, call: Call) -> bool:
    if len(call.inputs) < 2:
        return False
    x, weights = call.inputs[:2]
    if weights is None or not is_quantized(weights, [np.uint8 if x.dtype == np.uint8 else np.int8]):
        return False
    if slides(operator):
        if len(x.shape) != 4 or len(weights.shape) != 4:
            return False
        multiplies_channels = operator.is_depthwise and weights.shape[3] != x.shape[3]
        depth = 1 if multiplies_channels else weights.shape[3]
        if x.shape[3] > MOST_GROUPS * depth:
            return False
    if weights.dtype == np.uint8:
        return weights.zero_point.size == 1
    return isinstance(weights.zero_point, jax.Array) or not weights.zero_point.any()


def _sliding(call: Call, kind: Kind, size: Pair, channels: int, **fields: Any) -> Step:
    window = Window.of(call, call.input, tuple(size))
    if kind is Kind.CONVOLUTION and window.size == (1, 1) == tuple(window.stride):
        pixels = math.prod(window.image)
        return plain_step(call, kind, (pixels, 1, call.input.shape[3]), (pixels, 1, channels), **fields)
    fields.update(kernel=window.size, stride=window.stride, dilation=window.dilation)
    before = tuple(before for before, _ in window.padding)
    return plain_step(call, kind, call.input.shape[1:], (*window.output, channels), before=before, **fields)


def _weighted(call: Call, weights: Array, bias: Array | None) -> dict[str, Any]:
    multiplier, shift = product_multiplier(call)
    unsigned = weights.dtype == np.uint8
    return {
        "weights": weights,
        "unsigned_weights": unsigned,
        "second_zero": call.inputs[1].zero_point if unsigned else 0,
        "bias": 0 if bias is None else bias,
        "multiplier": multiplier,
        "shift": shift,
    }


def _convolution(operator: Operator, call: Call, weights: Array, bias: Array | None = None) -> Step:
    if not slides(operator):
        return _dense(call, weights, bias)
    filters, height, width, depth = weights.shape
    groups = call.input.shape[3] // depth
    if groups > 1:
        xp = namespace(weights, call.inputs[1].zero_point)
        group_of_filter = np.arange(filters) // (filters // groups)
        own = group_of_filter[:, None, None, None] == np.arange(groups * depth) // depth
        zero = call.inputs[1].zero_point.ravel()[0].astype(weights.dtype)
        weights = xp.where(own, xp.tile(weights, (1, 1, 1, groups)), zero)
    return _sliding(call, Kind.CONVOLUTION, (height, width), filters, **_weighted(call, weights, bias))


def _depthwise(operator: Operator, call: Call, weights: Array, bias: Array | None = None) -> Step:
    channels = weights.shape[3]
    if channels != call.input.shape[3]:
        return _convolution(operator, call, weights.transpose(3, 1, 2, 0), bias)
    return _sliding(call, Kind.DEPTHWISE, weights.shape[1:3], channels, **_weighted(call, weights, bias))


def _dense(call: Call, weights: Array, bias: Array | None) -> Step:
    units, depth = weights.shape
    rows = math.prod(call.input.shape) // depth
    fields = _weighted(call, weights, bias)
    if call.arithmetic == "litert":
        factor = divide(double(call.input.scale) * double(call.inputs[1].scale), call.output.scale)
        bits = double(factor).view(np.int64)
        fields.update(in_float64=True, multiplier=bits, shift=bits >> 32)
    return plain_step(call, Kind.CONVOLUTION, (rows, 1, depth), (rows, 1, units), **fields)
