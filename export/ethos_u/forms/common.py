"""Exact forms that are made of operators which every Ethos-U has."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from qjax.fixedpoint.scales import quantize_multiplier
from qjax.graph import Node, Tensor
from qjax.graph.builder import replaced
from qjax.ops.layout import nearest_sources
from qjax.targets.ethos_u import matching_scales, rounding_differences
from qjax.targets.legalize.rewrites import Rewriter, convolutions, movement, reductions
from qjax.targets.legalize.rewrites.builder import Result
from qjax.targets.rules import operands as on
from qjax.targets.rules.rule import names

from ..copies import can_be_copied, pooled_copy, relabelled, rescaled, unit_weights
from .registry import form

_MOST_BIAS_COLUMNS = 4096


def _in_format_of(b: Rewriter, x: Tensor, other: Tensor) -> Tensor:
    return relabelled(b, x, other.scale, other.zero_point)


def _bound(b: Rewriter, x: Tensor, value: int) -> Tensor:
    return b.constant([value], x.dtype, x.scale, x.zero_point)


def _floats_from(scale: float, steps: np.ndarray) -> np.ndarray:
    """The float32 numbers that lie so many steps from `scale`."""
    return (np.array([scale], np.float32).view(np.int32) + steps.astype(np.int32)).view(np.float32)


# Values that Vela puts in the wrong places

form("dropped-axis", "REDUCE_MAX REDUCE_ALL REDUCE_ANY", "the same with its axes kept")(reductions.keep_axes)


@form("dropped-axis", "REDUCE_MIN", "the same with its axes kept, and a copy")
def minimum_with_axes_kept(b: Rewriter, node: Node) -> Result:
    """Vela ends a minimum with a subtraction, and would merge the reshape into that."""
    kept = reductions.keep_axes(b, node)
    return pooled_copy(b, kept) if isinstance(kept, Tensor) and can_be_copied(kept) else kept


@form("sum-axes sum-rounding dropped-axis", "SUM", "a convolution with weights of 1")
def sum_by_convolution(b: Rewriter, node: Node) -> Result:
    x, axes = node.inputs[0], on.reduced_axes(node)
    if not rounding_differences.is_scaled(node):
        return None
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    count, rows = math.prod(x.shape[axis] for axis in axes), node.output.size
    image = b.reshape(b.transpose(x, [*kept, *axes]), (1, 1, rows, count))
    weights = unit_weights(b, x, (1, 1, 1, count), 1.0)
    return b.window("CONV_2D", (image, weights, b.constant([0], np.int32, x.scale)))


@form("sum-axes dropped-axis", "SUM", "a sum over one axis")
def sum_over_one_axis(b: Rewriter, node: Node) -> Result:
    x, axes = node.inputs[0], on.reduced_axes(node)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    rows = b.reshape(b.transpose(x, [*kept, *axes]), (1, 1, node.output.size, x.size // node.output.size))
    return b.again((rows, b.integers([3])), keep_dims=True)


def _picked(b: Rewriter, x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    if np.array_equal(indices, np.arange(x.shape[axis])):
        return x
    return b.reshape(movement.picked(b, x, axis, indices.tolist()), replaced(x.shape, axis, len(indices)))


@form("mirror-axis", "MIRROR_PAD", "a concatenation of slices")
def mirror_by_slices(b: Rewriter, node: Node) -> Result:
    y = _in_format_of(b, node.inputs[0], node.output)
    for axis, pads in enumerate(np.reshape(on.integers(node.inputs[1]), (-1, 2))):
        y = _picked(b, y, axis, np.pad(np.arange(y.shape[axis]), pads, node.attrs["mode"].lower()))
    return y


@form("nearest", "RESIZE_NEAREST_NEIGHBOR", "a concatenation of slices")
def resize_by_slices(b: Rewriter, node: Node) -> Result:
    y = _in_format_of(b, node.inputs[0], node.output)
    options = node.attrs["align_corners"], node.attrs["half_pixel_centers"]
    for axis in (2, 1):
        y = _picked(b, y, axis, nearest_sources(y.shape[axis], node.output.shape[axis], *options))
    return y


@form("matmul-rank", "BATCH_MATMUL", "the same with one batch axis")
def matmul_of_low_rank(b: Rewriter, node: Node) -> Result:
    outer = node.output.shape[:-2]
    operands = [
        x if math.prod(x.shape[:-2]) == 1 else movement.tiled(b, x, (*outer, *x.shape[-2:]))
        for x in node.inputs
    ]
    return convolutions.one_batch_axis(b, dataclasses.replace(node, inputs=tuple(operands)))


# Values that Vela converts, clamps or leaves out


@form("transpose", "TRANSPOSE", "the same in int8")
def signed_transpose(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    if x.scale is None:
        return None
    signed = Tensor("", (), np.dtype(np.int8), x.scale, x.zero_point - 128)
    y = b.again((b.op("QUANTIZE", [x], x.shape, like=signed), node.inputs[1]), node.output.shape)
    return _in_format_of(b, b.op("QUANTIZE", [y], y.shape, like=x), node.output)


@form("depth-multiplier", "DEPTHWISE_CONV_2D", "the same with its activation apart")
def activation_apart(b: Rewriter, node: Node) -> Result:
    y = b.again(node.inputs, node.output.shape, activation="NONE")
    return rescaled(b, y, y, activation=node.attrs["activation"])


@form("bias", "FULLY_CONNECTED", "the same with further columns, whose products are the bias")
def bias_as_columns(b: Rewriter, node: Node) -> Result:
    x, weights, bias = node.inputs
    if bias.data is None:
        return None
    # bias = large * quotient + small * remainder, where `large` and `small` are steps that `x` can hold.
    low, high = (limit - x.zero_point for limit in x.spec.limits)
    large = max(low, high, key=abs)
    small = np.sign(large)
    largest_weight = min(abs(limit - weights.zero_point) for limit in weights.spec.limits)
    needed = np.abs(bias.data.astype(np.int64)).max() // abs(large) + 1
    if needed > largest_weight * _MOST_BIAS_COLUMNS:
        return None
    quotient, remainder = np.divmod(bias.data.ravel().astype(np.int64), large)
    columns, factors = [], []
    for total, factor in ((quotient, large), (remainder * small, small)):
        while total.any():
            columns.append(total.clip(-largest_weight, largest_weight))
            factors.append(factor)
            total = total - columns[-1]
    rows = b.reshape(x, (x.size // weights.shape[1], weights.shape[1]))
    added = np.tile(factors, (rows.shape[0], 1)), np.stack(columns, 1)
    operands = [
        b.concat([old, b.constant(steps + old.zero_point, old.dtype, old.scale, old.zero_point)], 1)
        for old, steps in zip((rows, weights), added, strict=True)
    ]
    return b.again((*operands, None), (rows.shape[0], weights.shape[0]), keep_num_dims=False)


_CHANGING_FORMAT = (
    on.POOLS | on.PADS | names("CONCATENATION PACK SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK TILE TRANSPOSE")
)


@form("format", _CHANGING_FORMAT | {"RELU6"}, "the same in one format, and a copy of the integers")
def one_format(b: Rewriter, node: Node) -> Result:
    if node.op == "CONCATENATION" and node.output.dtype == np.uint8:
        return None  # the runtime does convert these
    # RELU6 clamps by its input's format. A fused activation and padding go by the result's.
    if node.op == "RELU6" or len(node.outputs) > 1:
        shapes = [output.shape for output in node.outputs]
        results = b.several(node.op, node.inputs, shapes, like=on.main_input(node), **node.attrs)
        return [_in_format_of(b, y, output) for y, output in zip(results, node.outputs, strict=True)]
    operands = [x if x.scale is None else _in_format_of(b, x, node.output) for x in node.inputs]
    return b.again(operands, node.output.shape)


# Tables


@form("table", "TANH", "the same with its usual scale, and a copy of the integers")
def usual_tanh(b: Rewriter, node: Node) -> Result:
    if node.output.dtype != np.int8 or not rounding_differences.ignores_output_format(node):
        return None
    usual = dataclasses.replace(node.output, scale=2**-7, zero_point=0)
    return _in_format_of(b, b.op("TANH", node.inputs, usual.shape, like=usual), node.output)


@form("table", "LOGISTIC TANH ELU GELU EXP LOG", "the same with TFLM's table", for_vela_only=True)
def agreeing_table(b: Rewriter, node: Node) -> Result:
    x, wanted = node.inputs[0], rounding_differences.runtime_table(node)
    if wanted is None:
        return None
    unrounded = rounding_differences.unrounded_table(node, x.scale)
    if unrounded.max() >= 2**31:
        # Vela's entries overflow from there on, so the input stops at the first result that saturates.
        last = int(np.argmax(unrounded > node.output.spec.limits[1]))
        x, wanted = b.binary("MINIMUM", x, _bound(b, x, x.spec.limits[0] + last)), wanted[: last + 1]
    # A slightly other scale moves an entry that lies near a tie to its other side.
    distances = np.unique(np.floor(1.3 ** np.arange(-1, 40)))
    for scale in _floats_from(x.scale, np.outer(distances, [1, -1]).ravel()).tolist():
        if np.array_equal(rounding_differences.vela_table(node, scale)[: len(wanted)], wanted):
            return b.again([relabelled(b, x, scale)], x.shape)
    return None


# Multipliers


@form("multiplier", on.CLAMPS, "a depthwise convolution that rescales, and then the same")
def rescale_then_clamp(b: Rewriter, node: Node) -> Result:
    x, y = node.inputs[0], node.output
    return b.again([rescaled(b, x, y)], y.shape) if x.dtype == y.dtype else None


@form("multiplier negative-slope int16", "LEAKY_RELU PRELU", "the sum of its positive and its negative side")
def two_sides(b: Rewriter, node: Node) -> Result:
    x, y = node.inputs[0], node.output
    above = rescaled(b, x, y, activation="RELU")
    if node.op == "LEAKY_RELU" and node.attrs["alpha"] == 0:
        return above
    below = b.binary("MINIMUM", x, _bound(b, x, x.zero_point))
    if node.op == "PRELU":
        return b.binary("ADD", above, b.binary("MUL", below, _in_type_of(b, node.inputs[1], x)))
    alpha = float(np.float32(node.attrs["alpha"]))
    if alpha > 0:
        return b.binary("ADD", above, rescaled(b, below, y, alpha))
    # TFLM rounds first and negates afterwards.
    negative = dataclasses.replace(y, zero_point=0 if y.dtype == np.int16 else y.spec.limits[1])
    return b.binary("SUB", above, rescaled(b, below, negative, -alpha))


def _in_type_of(b: Rewriter, slopes: Tensor, x: Tensor) -> Tensor:
    if slopes.dtype == x.dtype:
        return slopes
    if slopes.data is None:
        return b.op("QUANTIZE", [slopes], slopes.shape, like=Tensor("", (), x.dtype, slopes.scale))
    return b.constant(slopes.data.astype(x.dtype) - slopes.zero_point, x.dtype, slopes.scale)


@form("multiplier", "MUL", "the same with a multiplier that gives TFLM's integers", for_vela_only=True)
def agreeing_product(b: Rewriter, node: Node) -> Result:
    operands = list(node.inputs)
    index = _cheaper_to_copy(operands)
    scales = [x.scale for x in operands]
    for scale in _floats_from(scales[index], np.array([1, -1, 2, -2, 3, -3])).tolist():
        scales[index] = scale
        if not rounding_differences.product_differs(node, *scales):
            operands[index] = relabelled(b, operands[index], scale)
            return b.again(operands, node.output.shape)
    return None


def _cheaper_to_copy(operands: Sequence[Tensor]) -> int:
    return min((0, 1), key=lambda i: operands[i].size if operands[i].data is None else 0)


@form("weight-scale", "FULLY_CONNECTED", "a 1x1 convolution")
def pointwise(b: Rewriter, node: Node) -> Result:
    return None if node.inputs[0].dtype == np.uint8 else convolutions.pointwise(b, node)


@form("weight-scale", "BATCH_MATMUL FULLY_CONNECTED", "the same with TFLM's multiplier", for_vela_only=True)
def agreeing_matmul(b: Rewriter, node: Node) -> Result:
    operands, y = list(node.inputs), node.output
    if y.dtype == np.uint8:
        return None
    index = _cheaper_to_copy(operands)
    scale, other = operands[index].scale, np.asarray(operands[1 - index].scale)
    ratio = matching_scales.tflm_ratio(np.asarray(scale), other, np.asarray(y.scale))
    # Two float32 scales can give any Q31 multiplier. About one pair in a hundred gives this one.
    scales = _floats_from(scale, 997 * np.arange(4096))
    results = (matching_scales.vela_weighted_ratio(scales, other, np.ones(())) / ratio).astype(np.float32)
    multipliers, _ = quantize_multiplier(matching_scales.vela_weighted_ratio(scales, other, results))
    matches = np.flatnonzero(multipliers == quantize_multiplier(ratio)[0])
    if not matches.size or node.attrs.get("activation", "NONE") not in ("NONE", "RELU"):
        return None
    operands[index] = relabelled(b, operands[index], float(scales[matches[0]]))
    like = dataclasses.replace(y, scale=results[matches[0]])
    return _in_format_of(b, b.op(node.op, operands, y.shape, like=like, **node.attrs), y)
