"""The exact form. An operator is its own code, replayed, unless ONNX has a more direct way."""

import dataclasses

import jax
import numpy as np

from qjax.core.operator import Call
from qjax.ops.accumulate import requantize
from qjax.ops.registry import lookup, names_where
from qjax.ops.windows import Window
from qjax.typing import Array

from ..lowering.builder import Geometry, Operand, Results, Value
from ..lowering.equations import replay
from ..lowering.nodes import Rule, from_definition, table_of
from .builder import OnnxBuilder

_LONGEST_SUM = 2**16
"""Products of bytes that int32 holds."""


def _convolution(
    builder: OnnxBuilder, op: str, call: Call, x: Operand, weights: Operand, bias: Operand | None = None
) -> Results:
    if isinstance(weights, Value) or weights[0].size > _LONGEST_SUM:
        return from_definition(builder, op, call, x, weights, bias)
    filters = weights.transpose(3, 1, 2, 0) if op == "DEPTHWISE_CONV_2D" else weights
    window = Window.of(call, call.input, call.inputs[1].shape[1:3])
    geometry = Geometry(window.stride, window.dilation, window.padding)
    if x.dtype.kind == "f":
        total = builder.convolve(x, filters, x.dtype, geometry)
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
    sums = [builder.convolve(part, filters, np.dtype(np.int32), geometry, zero_points) for part in parts]

    def rescaled(call: Call, bias: Array | None, first: jax.Array, low: jax.Array | None = None) -> Array:
        total = first if low is None else first.astype(np.int64) * 256 + low
        return requantize(call, total, bias)

    ending = dataclasses.replace(lookup(op), integer=rescaled)
    return replay(builder, lambda *operands: ending.evaluate(call, *operands), bias, *sums)


def _lookup(builder: OnnxBuilder, op: str, call: Call, x: Operand) -> Results:
    if x.dtype not in (np.int8, np.uint8) or np.size(call.input.scale) > 1 or np.size(call.output.scale) > 1:
        return from_definition(builder, op, call, x)
    # Gather counts a negative index from the end, which is where a negative byte's entry lies.
    table = table_of(op, call, np.arange(256, dtype=np.uint8).view(x.dtype))
    return builder.look_up(table, builder.cast(x, np.int32))


def _max_pool(builder: OnnxBuilder, op: str, call: Call, x: Operand) -> Results:
    if x.dtype not in (np.int8, np.uint8, np.float32) or call["activation"] != "NONE":
        return from_definition(builder, op, call, x)
    return pool(builder, op, call, x)


def pool(builder: OnnxBuilder, op: str, call: Call, x: Operand) -> Operand:
    window = Window.of(call, call.input, call["window"])
    pads = np.transpose(window.padding).ravel().tolist()
    kind = "MaxPool" if op == "MAX_POOL_2D" else "AveragePool"
    size, stride = list(window.size), list(window.stride)
    name = builder.node(kind, builder.images(x), kernel_shape=size, pads=pads, strides=stride)
    return builder.from_images(name, call.output.shape, x.dtype, x)


RULES: dict[str, Rule] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "MAX_POOL_2D": _max_pool,
    **dict.fromkeys(names_where(lambda operator: operator.is_lookup), _lookup),
}
