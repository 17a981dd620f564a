"""The exact form. An operator is its own code, replayed, unless ONNX has a more direct way."""

import dataclasses
from typing import Any

import numpy as np

from qjax.core.operator import Call
from qjax.ops.accumulate import requantize
from qjax.ops.registry import lookup
from qjax.ops.windows import Window

from ..lowering import Operand, Rule, Value, from_definition, replay, table_of
from ..lowering.nodes import FUNCTIONS_OF_ONE
from .builder import OnnxBuilder

_LONGEST_SUM = 2**16
"""Products of bytes that int32 holds."""


def geometry_of(window: Window) -> dict[str, Any]:
    return {"stride": window.stride, "dilation": window.dilation, "padding": window.padding}


def _convolution(
    builder: OnnxBuilder, op: str, call: Call, x: Operand, weights: Operand, bias: Any = None
) -> Any:
    if isinstance(weights, Value) or weights[0].size > _LONGEST_SUM:
        return from_definition(builder, op, call, x, weights, bias)
    filters = weights.transpose(3, 1, 2, 0) if op == "DEPTHWISE_CONV_2D" else weights
    geometry = geometry_of(Window.of(call, x, weights.shape[1:3]))
    if x.dtype.kind == "f":
        total = builder.convolve(x, filters, x.dtype, **geometry)
        plus_bias = dataclasses.replace(
            lookup(op), real=lambda _, y, b: y if b is None else y + b, integer=None
        )
        return replay(builder, lambda *operands: plus_bias.evaluate(call, *operands), total, bias)
    x_zero, weight_zeros = int(call.input.zero_point), np.unique(call.inputs[1].zero_point)
    if weight_zeros.size > 1 or (x.dtype == np.int16 and x_zero):
        return from_definition(builder, op, call, x, weights, bias)
    parts = [x]
    if x.dtype == np.int16:
        parts = replay(builder, lambda x: ((x >> 8).astype(np.int8), x.astype(np.uint8)), x)
    zero_points = (x_zero, int(weight_zeros[0]))
    sums = [builder.convolve(part, filters, np.dtype(np.int32), zero_points, **geometry) for part in parts]

    def rescaled(call: Call, bias: Any, first: Any, low: Any = None) -> Any:
        total = first if low is None else first.astype(np.int64) * 256 + low
        return requantize(call, total, bias)

    ending = dataclasses.replace(lookup(op), integer=rescaled)
    return replay(builder, lambda *operands: ending.evaluate(call, *operands), bias, *sums)


def _function_of_one(builder: OnnxBuilder, op: str, call: Call, x: Operand) -> Any:
    if x.dtype not in (np.int8, np.uint8) or np.size(call.input.scale) > 1 or np.size(call.output.scale) > 1:
        return from_definition(builder, op, call, x)
    # Gather counts a negative index from the end, which is where a negative byte's entry lies.
    table = table_of(op, call, np.arange(256, dtype=np.uint8).view(x.dtype))
    return builder.look_up(table, builder.cast(x, np.int32))


def _max_pool(builder: OnnxBuilder, op: str, call: Call, x: Operand) -> Any:
    if x.dtype not in (np.int8, np.uint8, np.float32) or call["activation"] != "NONE":
        return from_definition(builder, op, call, x)
    return pool(builder, "MaxPool", call, x)


def pool(builder: OnnxBuilder, op: str, call: Call, x: Operand) -> Operand:
    window = Window.of(call, x, call["window"])
    pads = np.transpose(window.padding).ravel().tolist()
    name = builder.node(
        op, builder.images(x), kernel_shape=list(window.size), pads=pads, strides=list(window.stride)
    )
    return builder.from_images(name, call.output.shape, x.dtype, x)


RULES: dict[str, Rule] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "MAX_POOL_2D": _max_pool,
    **dict.fromkeys(FUNCTIONS_OF_ONE, _function_of_one),
}
