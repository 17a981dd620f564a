"""Forms that Vela 5.2 does not leave to the CPU: it stops, and compiles no part of the model."""

import dataclasses
import math
from collections.abc import Callable, Collection

import numpy as np

from ...core.operator import Family
from ...graph import Node
from ...ops.registry import names_in
from ..rules import operands as on
from ..rules.operands import CLAMPS, POOLS, RESHAPES, RESIZES, WEIGHTED, at_most, by
from ..rules.rule import Predicate, Producers, Rule, names, rule


def failure(
    id: str,
    ops: Collection[str] | None,
    fix: str,
    needs_scales: bool | Callable[[Node], bool] = False,
    needs_producers: bool = False,
) -> Callable[[Predicate], Rule]:
    """As `rule`, for one that is fatal."""

    def decorate(predicate: Predicate) -> Rule:
        way_out = f"{fix} (Vela fails on a model that has this)"
        plain = rule(id, ops, None, way_out, needs_scales, needs_producers)(predicate)
        return dataclasses.replace(plain, sentence=f"{plain.sentence} Otherwise Vela fails.", fatal=True)

    return decorate


@failure("vela.8-bit", "ARG_MAX HARD_SWISH", fix="give this layer int8 activations")
def eight_bits(node: Node) -> str | None:
    """The input is int8 or uint8."""
    return on.type_among(node.inputs[:1], "int8 uint8")


@failure("vela.reshape-scale", RESHAPES, fix="requantize in a step of its own")
def reshape_scale(node: Node) -> str | None:
    """The output has the input's scale."""
    before, after = node.inputs[0].scale, node.output.scale
    if isinstance(before, float) and isinstance(after, float) and before != after:
        return f"the output has scale {after:.9g}, and must have the input's, {before:.9g}"
    return None


@failure("vela.depth", WEIGHTED | {"MEAN", "SOFTMAX"}, fix="split the channels in two")
def depth(node: Node) -> str | None:
    """The input is at most 65536 deep."""
    dense = node.op == "FULLY_CONNECTED"
    if dense and on.weights(node).data is None:
        return None
    return at_most("the input's depth", (on.weights(node) if dense else on.main_input(node)).shape[-1], 2**16)


@failure("vela.mean-rank", "MEAN", fix="merge axes with a reshape")
def mean_rank(node: Node) -> str | None:
    """With 5 or more axes, those between the first and the last three have size 1."""
    shape = list(node.inputs[0].shape)
    if len(shape) > 4 and len(shape) - 1 in on.reduced_axes(node) and shape[-1] > 1:
        # For a mean over depth, Vela shifts the axes as if there were four.
        del shape[2 if shape[-2] == 1 else 1]
        shape.insert(3, 1)
    return at_most("the product of the axes between the first and the last three", math.prod(shape[1:-3]), 1)


def _is_uint8(node: Node) -> bool:
    return node.output.dtype == np.uint8


@failure("vela.prelu", "PRELU", fix="give this layer int8 activations", needs_scales=_is_uint8)
def prelu(node: Node) -> str | None:
    """With uint8 and unequal constant slopes of at most 1, the output has the input's scale and zero point."""
    x, slopes = node.inputs
    if not _is_uint8(node) or slopes.data is None or np.ptp(slopes.data) == 0:
        return None
    if on.same_format(x, node.output) or np.max(slopes.dequantize(slopes.data)) > 1:
        return None
    return f"the output has {on.format_of(node.output)}, and must have {on.format_of(x)}"


@failure("vela.constant-weights", on.CONVOLUTIONS, fix="use weights that are parameters")
def constant_weights(node: Node) -> str | None:
    """The weights are constants."""
    return on.all_constant([on.weights(node)])


@failure("vela.batch", RESIZES | {"ARG_MAX"}, fix="merge the first axes")
def batch(node: Node) -> str | None:
    """Axes before the last three have size 1."""
    shape = node.inputs[0].shape
    if node.op in RESIZES and shape[1:3] in ((1, 1), node.output.shape[1:3]):
        return None
    return at_most("the batch", math.prod(shape[:-3]), 1)


@failure("vela.computed-weights", on.CONVOLUTIONS, fix="use weights that are parameters")
def grouped_weights(node: Node) -> str | None:
    """Weights are constants in a grouped or transposed convolution, and with a dilation above 2."""
    plain = node.op != "TRANSPOSE_CONV" and not on.is_grouped(node) and max(on.dilation(node)) <= 2
    return None if plain else on.all_constant([on.weights(node)])


_NARROW = POOLS | RESIZES | CLAMPS | WEIGHTED
_NARROW |= {"BATCH_MATMUL", "EXP", "LEAKY_RELU", "PRELU", "QUANTIZE", "LOGISTIC", "TANH", "SOFTMAX"}


@failure("vela.wide", None, fix="give this layer int8 or int16 activations")
def wide(node: Node) -> str | None:
    """Pools, resizes, products of matrices, QUANTIZE and activations take 8 or 16 bits. So does a fused
    activation on an axis longer than 65536.
    """
    if node.op in RESIZES and node.inputs[0].shape == node.output.shape:
        return None
    fused = node.attrs.get("activation", "NONE") != "NONE" and max(node.output.shape, default=1) > 2**16
    candidates = on.feature_inputs(node) if node.op in _NARROW else []
    if fused:
        candidates += node.outputs
    return on.type_among((t for t in candidates if t.dtype.kind != "f"), "int8 uint8 int16")


_COMPUTING = on.BINARY | names_in(Family.COMPARISON) | names("CAST SELECT SELECT_V2 ABS NEG REDUCE_MAX SUM")


@failure("vela.int64", _COMPUTING, fix="use int32, as in an arg max with that output type")
def int64(node: Node) -> str | None:
    """Arithmetic, comparisons and casts take no int64."""
    wide = [x for x in on.feature_inputs(node) if x.dtype == np.int64]
    return on.type_among(wide, "int8 uint8 int16 int32 bool")


@failure("vela.arg-max", "ARG_MAX", fix="merge axes with a reshape")
def long_arg_max(node: Node) -> str | None:
    """With more than 4 axes, the axis has at most 32768 elements."""
    shape, (axis,) = node.inputs[0].shape, on.reduced_axes(node)
    if len(shape) > 4 and shape[axis] > 2**15:
        return f"the input is {by(shape)}, and axis {axis} must have at most 32768 elements"
    return None


@failure("vela.prelu-slopes", "PRELU", fix="give this layer int8 activations")
def prelu_slopes(node: Node) -> str | None:
    """The slopes have the input's type, or are all equal."""
    x, slopes = node.inputs
    if slopes.data is not None and np.ptp(slopes.data) == 0:
        return None
    return on.type_among([slopes], x.dtype.name)


@failure("vela.grouped-stride", "CONV_2D", fix="use a smaller stride")
def grouped_stride(node: Node) -> str | None:
    """A grouped convolution has a stride of at most 3x3."""
    if on.is_grouped(node) and on.strides_beyond(node, 3):
        return f"stride is {by(node.attrs['stride'])}, and must be at most 3x3 with groups"
    return None


@failure("vela.sum", "SUM", fix="take the mean instead")
def long_sum(node: Node) -> str | None:
    """Unless it is the last, the axis has at most 65536 elements, as have all before it and all after it."""
    shape = node.inputs[0].shape
    axis = on.integers(node.inputs[1])[0] % len(shape)
    sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if axis < len(shape) - 1 and max(sizes) > 2**16:
        return f"the sizes before, along and after the axis are {by(sizes)}, and must be at most 65536"
    return None


def _absorbed_padding(node: Node, producers: Producers) -> list[int]:
    """What Vela makes part of a convolution, of a PAD before it."""
    before = producers.get(node.inputs[0])
    for _ in range(len(producers)):
        if not before or before.op not in RESHAPES:
            break
        before = producers.get(before.inputs[0])
    if not before or before.op != "PAD" or on.is_padded(node) or before.inputs[1].data is None:
        return []
    pads: list[list[int]] = [[0, 0], [0, 0], *before.inputs[1].data.tolist()]
    *outer, down, across, deep = pads
    if np.any([*outer, deep]) or on.as_4d(before.output.shape)[-3:-1] != node.inputs[0].shape[1:3]:
        return []
    absorbed = []
    for side, (first, last) in enumerate((down, across)):
        stride, size = node.attrs["stride"][side], on.as_4d(before.inputs[0].shape)[side - 3]
        extent = on.extent(node)[side]
        # The part of the last padding that no window covers is dropped.
        spare = last % stride - int(math.fmod(max(extent - (size % stride or stride), 0) - first, stride))
        last = max(last - (spare + stride if spare < 0 else spare), 0)
        if max(first, last) >= extent:
            return []
        absorbed += [first, last]
    return absorbed


@failure("vela.stride-after-pad", "CONV_2D", fix="use a smaller stride, or no padding", needs_producers=True)
def stride_after_pad(node: Node, producers: Producers) -> str | None:
    """After a PAD of height or width by less than the kernel, the stride is at most 3x3."""
    if on.strides_beyond(node, 3) and any(_absorbed_padding(node, producers)):
        return f"stride is {by(node.attrs['stride'])}, and must be at most 3x3 after a PAD"
    return None


@failure(
    "vela.dropped-axis",
    "REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY",
    fix="keep the reduced axes, and reshape afterwards",
)
def long_dropped_axis(node: Node) -> str | None:
    """If it drops the last axis, or one of more than four, the others have at most 65536 elements."""
    rank = len(node.inputs[0].shape)
    if len(node.output.shape) == rank or (rank <= 4 and rank - 1 not in on.reduced_axes(node)):
        return None
    return at_most("the longest axis that is kept", max(node.output.shape, default=1), 2**16)


@failure("vela.resize", RESIZES, fix="slice first, and then resize")
def shrinking_side(node: Node) -> str | None:
    """With aligned corners, no side shrinks to 1."""
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    if node.attrs["align_corners"] and any(old > new == 1 for old, new in zip(before, after, strict=True)):
        return f"it resizes {by(before)} to {by(after)}, and must shrink no side to 1"
    return None


@failure("vela.select", "SELECT SELECT_V2", fix="give this layer int8 activations")
def select(node: Node) -> str | None:
    """The values are not uint8."""
    return "the values are uint8, and must be signed or bool" if _is_uint8(node) else None


@failure("vela.prelu-slope", "PRELU", fix="use LEAKY_RELU")
def equal_slopes(node: Node) -> str | None:
    """Equal slopes have the input's type too, or are 0."""
    x, slopes = node.inputs
    equal = slopes.data is not None and np.ptp(slopes.data) == 0 and np.any(slopes.data != slopes.zero_point)
    return on.type_among([slopes], x.dtype.name) if equal else None


@failure("vela.lstm", on.LSTM, fix="quantize the model with its converter, or trace the cell")
def lstm_type(node: Node) -> str | None:
    """The data is int8 or int16."""
    return on.type_among(on.feature_maps(node), "int8 int16")


COMMON = (lstm_type, eight_bits, reshape_scale, depth, mean_rank, prelu, prelu_slopes, long_dropped_axis)
U55 = (constant_weights, batch, grouped_stride, stride_after_pad, long_sum, shrinking_side)
U85 = (grouped_weights, wide, int64, long_arg_max, select, equal_slopes)
