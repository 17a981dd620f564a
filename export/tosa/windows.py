"""Convolutions, products of matrices and pooling in TOSA's own operators."""

import dataclasses
import math
from typing import SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from qjax.core.operator import Call, Spec
from qjax.ops.accumulate import has_wide_accumulator, output_multiplier
from qjax.ops.binary import product_multiplier
from qjax.ops.windows import Window

from ..lowering.builder import Inexpressible, Operand, Results, Shape, Value, transposed_crop
from ..lowering.nodes import from_definition
from .builder import INT16, INT32, INT48, Factor, TosaBuilder
from .flatbuffer import TYPE_CODES, Field


def finish(
    builder: TosaBuilder, call: Call, total: Operand, factor: Factor, before: SupportsInt = 0
) -> Operand:
    """An operator's result, from what is left to rescale."""
    out = call.output
    y = builder.rescale(total, factor, out.dtype, zero_points=(before, out.zero_point))
    return builder.clamp(y, *call.bounds())


def clamped_for_rescale(builder: TosaBuilder, x: Operand, factor: Factor, largest: ArrayLike) -> Operand:
    """int32 `x`, clamped to what RESCALE is defined for if it can be `largest`. Such a value saturates anyway."""
    multiplier, shift = map(np.asarray, factor)
    limit = 1 << np.clip(np.where(multiplier == 0, 31, 30 - shift), 0, 31).astype(np.int64)
    if np.all(np.minimum(largest, 2**31 - 1) < limit):
        return x
    x = builder.each("MAXIMUM", x, (-limit).astype(INT32))
    return builder.each("MINIMUM", x, (limit - 1).astype(INT32))


def window_attributes(pad: Shape, stride: Shape = (1, 1), dilation: Shape = (1, 1)) -> dict[str, Field]:
    return {"pad": pad, "stride": stride, "dilation": dilation}


def _fitted(builder: TosaBuilder, x: Operand, window: Window) -> tuple[Operand, tuple[int, ...]]:
    """`x` without the rows and columns that no window reaches, which TOSA forbids, and its padding."""
    for side, (before, _) in enumerate(window.padding):
        end = (window.output[side] - 1) * window.stride[side] + window.span[side] - before
        x = builder.along(x, 1 + side, 0, min(end, window.image[side]))
    return x, tuple(np.ravel(window.padding).tolist())


def _weighted(
    builder: TosaBuilder,
    op: str,
    call: Call,
    operands: tuple[Operand, Operand, Operand | None],
    shape: tuple[int, ...],
    attributes: dict[str, Field],
    channels: slice = slice(None),
) -> Operand:
    """A convolution and its rescaling, for some output channels. `call` has input, weights and bias."""
    (x, weights, bias), (x_spec, weight_spec) = operands, call.inputs[:2]
    if isinstance(weights, Value) or isinstance(bias, Value):
        raise Inexpressible("its weights or its bias are computed, which needs TOSA's dynamic extension")
    weight_zeros = np.unique(weight_spec.zero_point)
    if weight_zeros.size > 1 or (x.dtype == INT16 and x_spec.zero_point):
        raise Inexpressible("TOSA takes one zero point for the weights, and none for an int16 input")
    accumulator = INT48 if x.dtype == INT16 else INT32
    sums = np.zeros(shape[3], accumulator) if bias is None else bias.ravel()[channels].astype(accumulator)
    zeros = [np.array([x_spec.zero_point], x.dtype), weight_zeros.astype(weights.dtype)]
    attributes = {"acc_type": TYPE_CODES[accumulator.name], **attributes}
    total: Operand = builder.emit(op, [x, weights, sums, *zeros], shape, accumulator, **attributes)
    multiplier, shift = (
        part[channels] if np.ndim(part) else part for part in output_multiplier(call, x_spec, weight_spec)
    )
    factor = multiplier, shift
    bias_spec = None if bias is None else call.inputs[2]
    is_wide = has_wide_accumulator(x_spec, bias_spec, call.attrs.get("quantized_bias_type", 0))
    if not is_wide:
        total = builder.rescale(total) if accumulator == INT48 else total
        depthwise = op == "DEPTHWISE_CONV2D"
        by_channel = weights.reshape(-1, shape[3]).T if depthwise else weights.reshape(shape[3], -1)
        largest = np.abs(by_channel.astype(np.int64) - weight_zeros).sum(axis=1) << 8 * x.dtype.itemsize
        total = clamped_for_rescale(builder, total, factor, largest + np.abs(sums.astype(np.int64)))
    return finish(builder, call, total, factor)


def convolution(
    builder: TosaBuilder, op: str, call: Call, x: Operand, weights: Operand, bias: Operand | None = None
) -> Results:
    window = Window.of(call, call.input, call.inputs[1].shape[1:3])
    x, pad = _fitted(builder, x, window)
    options = window_attributes(pad, tuple(window.stride), tuple(window.dilation))
    shape, depth = call.output.shape, x.shape[3]
    if op == "CONV_2D" and weights.shape[3] == 1 < depth:
        op, weights = "DEPTHWISE_CONV_2D", builder.transpose(weights, (3, 1, 2, 0))
    if op == "DEPTHWISE_CONV_2D" and depth == 1:
        weights = builder.transpose(weights, (3, 1, 2, 0))
    elif op == "DEPTHWISE_CONV_2D":
        weights = builder.reshape(weights, (*window.size, depth, shape[3] // depth))
        return _weighted(builder, "DEPTHWISE_CONV2D", call, (x, weights, bias), shape, options)
    groups, parts = depth // weights.shape[3], []
    count = shape[3] // groups
    for group in range(groups):
        channels = slice(group * count, (group + 1) * count)
        part = builder.along(x, 3, group * weights.shape[3], (group + 1) * weights.shape[3])
        operands = (part, builder.along(weights, 0, channels.start, channels.stop), bias)
        parts.append(_weighted(builder, "CONV2D", call, operands, (*shape[:3], count), options, channels))
    return builder.concatenate(parts, 3)


def dense(
    builder: TosaBuilder, op: str, call: Call, x: Operand, weights: Operand, bias: Operand | None = None
) -> Results:
    if isinstance(weights, Value) or isinstance(bias, Value) or call.arithmetic == "litert":
        return from_definition(builder, op, call, x, weights, bias)
    units, depth = weights.shape
    rows = x.size // depth
    operands = builder.reshape(x, (rows, 1, 1, depth)), weights.reshape(units, 1, 1, depth), bias
    y = _weighted(builder, "CONV2D", call, operands, (rows, 1, 1, units), window_attributes((0, 0, 0, 0)))
    return builder.reshape(y, call.output.shape)


def transposed(
    builder: TosaBuilder,
    op: str,
    call: Call,
    _: np.ndarray,
    weights: Operand,
    x: Operand,
    bias: Operand | None = None,
) -> Results:
    image, size, stride = call.output.shape[1:3], weights.shape[1:3], tuple(call["stride"])
    before, _after = transposed_crop(call, x.shape[1:3], size)
    for side in range(2):
        used = math.ceil((image[side] + before[side]) / stride[side])
        x = builder.along(x, 1 + side, 0, min(x.shape[1 + side], used))
    before, after = transposed_crop(call, x.shape[1:3], size)
    # TFLM widens an int16 bias to 64 bits.
    bias_spec = None if bias is None else Spec(bias.shape, INT48 if bias.dtype == INT16 else bias.dtype)
    as_convolution = dataclasses.replace(call, inputs=(call.inputs[2], call.inputs[1], bias_spec))
    shape, out_pad = call.output.shape, -np.transpose([before, after])
    if x.dtype != INT16 and stride in ((1, 1), (2, 2)):
        # Vela miscompiles a negative padding before a concatenation, so the crop is an operator of its own.
        added, starts = np.maximum(out_pad, 0), np.maximum(-out_pad[:, 0], 0)
        whole = (shape[0], *(image + (added - out_pad).sum(axis=1)).tolist(), shape[3])
        attributes: dict[str, Field] = {"out_pad": tuple(added.ravel().tolist()), "stride": stride}
        y = _weighted(builder, "TRANSPOSE_CONV2D", as_convolution, (x, weights, bias), whole, attributes)
        corner = np.array([0, *starts, 0])
        return builder.slice(y, corner.tolist(), (corner + shape).tolist(), (1,) * 4)
    # Vela takes no other, so this is a convolution by the mirrored filters, with zeros between the pixels.
    (batch, height, width, depth), zero = x.shape, call.inputs[2].zero_point
    for axis, step in ((3, stride[1]), (2, stride[0])):
        widths = [(0, (step - 1) * x.shape[axis] if other == axis else 0) for other in range(4)]
        x = builder.pad(x, widths, np.asarray(zero)) if step > 1 else x
    x = builder.reshape(x, (batch, height * stride[0], width * stride[1], depth))
    for side in range(2):
        x = builder.along(x, 1 + side, 0, x.shape[1 + side] - stride[side] + 1)
    weights = weights if isinstance(weights, Value) else weights[:, ::-1, ::-1]  # computed ones are refused
    pad = tuple((out_pad + np.subtract(size, 1)[:, None]).ravel().tolist())
    return _weighted(builder, "CONV2D", as_convolution, (x, weights, bias), shape, window_attributes(pad))


def batch_matmul(builder: TosaBuilder, op: str, call: Call, a: Operand, b: Operand) -> Results:
    zero_points = [spec.zero_point for spec in call.inputs]
    if call.output.dtype == INT32 or (a.dtype == INT16 and any(zero_points)):
        return from_definition(builder, op, call, a, b)
    stack = call.output.shape[:-2]

    def as_stack(x: Operand, adjoint: bool) -> Operand:
        x = builder.broadcast(builder.with_rank(x, len(stack) + 2), stack + x.shape[-2:])
        x = builder.reshape(x, (math.prod(stack), *x.shape[-2:]))
        return builder.transpose(x, (0, 2, 1)) if adjoint else x

    a, b = as_stack(a, call["adj_x"]), builder.cast(as_stack(b, call["adj_y"]), a.dtype)
    total = builder.matmul(a, b, INT48 if a.dtype == INT16 else INT32, zero_points)
    y = finish(builder, call, total, product_multiplier(call))
    return builder.reshape(y, call.output.shape)


def pool(builder: TosaBuilder, op: str, call: Call, x: Operand) -> Results:
    window = Window.of(call, call.input, call["window"])
    # TOSA divides by a product with a 30-bit reciprocal, which rounds like a division below this sum.
    if op == "AVERAGE_POOL_2D" and math.prod(window.size) << 8 * x.dtype.itemsize >= 2**29:
        return from_definition(builder, op, call, x)
    x, pad = _fitted(builder, x, window)
    attributes: dict[str, Field] = {"kernel": tuple(window.size), "stride": tuple(window.stride), "pad": pad}
    if op == "MAX_POOL_2D":
        y = builder.emit("MAX_POOL2D", [x], call.output.shape, x.dtype, **attributes)
    else:
        zero, attributes["acc_type"] = np.zeros(1, x.dtype), TYPE_CODES["int32"]
        y = builder.emit("AVG_POOL2D", [x, zero, zero], call.output.shape, x.dtype, **attributes)
    return builder.clamp(y, *call.bounds())
