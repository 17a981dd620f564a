"""Forms that Vela 5.2 does not leave to the CPU: it stops, and compiles no part of the model."""

import dataclasses
import math
from collections.abc import Callable, Collection

import numpy as np

from ...graph import Node
from ..rules import operands as on
from ..rules.operands import CLAMPS, POOLS, RESHAPES, RESIZES, WEIGHTED, at_most, by
from ..rules.rule import Predicate, Producers, Rule

_WAY_OUT = " (Vela fails on a model that has this)"


def failure(
    id: str,
    ops: Collection[str] | None,
    sentence: str,
    fix: str,
    needs_scales: bool | Callable[[Node], bool] = False,
) -> Callable[[Predicate], Rule]:
    return lambda predicate: Rule(
        id, ops, f"{sentence} Otherwise Vela fails.", predicate, fix + _WAY_OUT, needs_scales, fatal=True
    )


@failure(
    "vela.8-bit", "ARG_MAX HARD_SWISH", "The input is int8 or uint8.", "give this layer int8 activations"
)
def eight_bits(node: Node) -> str | None:
    return on.type_among(node.inputs[:1], "int8 uint8")


@failure(
    "vela.reshape-scale", RESHAPES, "The output has the input's scale.", "requantize in a step of its own"
)
def reshape_scale(node: Node) -> str | None:
    before, after = node.inputs[0].scale, node.output.scale
    if isinstance(before, float) and isinstance(after, float) and before != after:
        return f"the output has scale {after:.9g}, and must have the input's, {before:.9g}"
    return None


@failure(
    "vela.depth",
    WEIGHTED | {"MEAN", "SOFTMAX"},
    "The input is at most 65536 deep.",
    "split the channels in two",
)
def depth(node: Node) -> str | None:
    dense = node.op == "FULLY_CONNECTED"
    if dense and on.weights(node).data is None:
        return None
    return at_most("the input's depth", (on.weights(node) if dense else on.main_input(node)).shape[-1], 2**16)


@failure(
    "vela.mean-rank",
    "MEAN",
    "With 5 or more axes, those between the first and the last three have size 1.",
    "merge axes with a reshape",
)
def mean_rank(node: Node) -> str | None:
    shape = list(node.inputs[0].shape)
    if len(shape) > 4 and len(shape) - 1 in on.reduced_axes(node) and shape[-1] > 1:
        # For a mean over depth, Vela shifts the axes as if there were four.
        del shape[2 if shape[-2] == 1 else 1]
        shape.insert(3, 1)
    return at_most("the product of the axes between the first and the last three", math.prod(shape[1:-3]), 1)


def _is_uint8(node: Node) -> bool:
    return node.output.dtype == np.uint8


@failure(
    "vela.prelu",
    "PRELU",
    "With uint8 and unequal constant slopes of at most 1, the output has the input's scale and zero point.",
    "give this layer int8 activations",
    _is_uint8,
)
def prelu(node: Node) -> str | None:
    x, slopes = node.inputs
    if (
        not _is_uint8(node)
        or slopes.data is None
        or np.ptp(slopes.data) == 0
        or on.same_format(x, node.output)
    ):
        return None
    if np.max(slopes.dequantize(slopes.data)) > 1:
        return None
    return f"the output has {on.format_of(node.output)}, and must have {on.format_of(x)}"


@failure(
    "vela.constant-weights", on.CONVOLUTIONS, "The weights are constants.", "use weights that are parameters"
)
def constant_weights(node: Node) -> str | None:
    return on.all_constant([on.weights(node)])


@failure(
    "vela.batch", RESIZES | {"ARG_MAX"}, "Axes before the last three have size 1.", "merge the first axes"
)
def batch(node: Node) -> str | None:
    shape = node.inputs[0].shape
    if node.op in RESIZES and shape[1:3] in ((1, 1), node.output.shape[1:3]):
        return None
    return at_most("the batch", math.prod(shape[:-3]), 1)


@failure(
    "vela.computed-weights",
    on.CONVOLUTIONS,
    "Weights are constants in a grouped or transposed convolution, and with a dilation above 2.",
    "use weights that are parameters",
)
def grouped_weights(node: Node) -> str | None:
    grouped = node.op == "CONV_2D" and node.inputs[0].shape[-1] != on.weights(node).shape[-1]
    plain = node.op != "TRANSPOSE_CONV" and not grouped and max(on.dilation(node)) <= 2
    return None if plain else on.all_constant([on.weights(node)])


_NARROW = (
    POOLS
    | RESIZES
    | CLAMPS
    | WEIGHTED
    | {"BATCH_MATMUL", "EXP", "LEAKY_RELU", "PRELU", "QUANTIZE", "LOGISTIC", "TANH", "SOFTMAX"}
)


@failure(
    "vela.wide",
    None,
    "Pools, resizes, products of matrices, QUANTIZE and activations take 8 or 16 bits. "
    "So does a fused activation on an axis longer than 65536.",
    "give this layer int8 or int16 activations",
)
def wide(node: Node) -> str | None:
    if node.op in RESIZES and node.inputs[0].shape == node.output.shape:
        return None
    fused = node.attrs.get("activation", "NONE") != "NONE" and max(node.output.shape, default=1) > 2**16
    candidates = on.feature_inputs(node) * (node.op in _NARROW) + [*node.outputs] * fused
    return on.type_among((t for t in candidates if t.dtype.kind != "f"), "int8 uint8 int16")


@failure(
    "vela.arg-max",
    "ARG_MAX",
    "With more than 4 axes, the axis has at most 32768 elements.",
    "merge axes with a reshape",
)
def long_arg_max(node: Node) -> str | None:
    shape, (axis,) = node.inputs[0].shape, on.reduced_axes(node)
    if len(shape) > 4 and shape[axis] > 2**15:
        return f"the input is {by(shape)}, and axis {axis} must have at most 32768 elements"
    return None


@failure(
    "vela.prelu-slopes",
    "PRELU",
    "The slopes have the input's type, or are all equal.",
    "give this layer int8 activations",
)
def prelu_slopes(node: Node) -> str | None:
    x, slopes = node.inputs
    return (
        None
        if slopes.data is not None and np.ptp(slopes.data) == 0
        else on.type_among([slopes], x.dtype.name)
    )


@failure(
    "vela.grouped-stride",
    "CONV_2D",
    "A grouped convolution has a stride of at most 3x3.",
    "use a smaller stride",
)
def grouped_stride(node: Node) -> str | None:
    stride, grouped = node.attrs["stride"], node.inputs[0].shape[-1] != on.weights(node).shape[-1]
    if grouped and on.strides_beyond(node, 3):
        return f"stride is {by(stride)}, and must be at most 3x3 with groups"
    return None


@failure(
    "vela.sum",
    "SUM",
    "Unless it is the last, the axis has at most 65536 elements, as have all before it and all after it.",
    "take the mean instead",
)
def long_sum(node: Node) -> str | None:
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
    *outer, down, across, deep = [[0, 0]] * 2 + before.inputs[1].data.tolist()
    if np.any([*outer, deep]) or on.as_4d(before.output.shape)[-3:-1] != node.inputs[0].shape[1:3]:
        return []
    absorbed = []
    for side, (first, last) in enumerate((down, across)):
        stride, size = node.attrs["stride"][side], on.as_4d(before.inputs[0].shape)[side - 3]
        reach = (on.kernel(node)[side] - 1) * on.dilation(node)[side] + 1
        # The part of the last padding that no window reaches is dropped.
        spare = last % stride - int(math.fmod(max(reach - (size % stride or stride), 0) - first, stride))
        last = max(last - spare - stride * (spare < 0), 0)
        if max(first, last) >= reach:
            return []
        absorbed += [first, last]
    return absorbed


def _stride_after_pad(node: Node, producers: Producers) -> str | None:
    if on.strides_beyond(node, 3) and any(_absorbed_padding(node, producers)):
        return f"stride is {by(node.attrs['stride'])}, and must be at most 3x3 after a PAD"
    return None


stride_after_pad = dataclasses.replace(
    failure(
        "vela.stride-after-pad",
        "CONV_2D",
        "After a PAD of height or width by less than the kernel, the stride is at most 3x3.",
        "use a smaller stride, or no padding",
    )(_stride_after_pad),
    needs_producers=True,
)


@failure(
    "vela.dropped-axis",
    "REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY",
    "If it drops the last axis, or one of more than four, the others have at most 65536 elements.",
    "keep the reduced axes, and reshape afterwards",
)
def long_dropped_axis(node: Node) -> str | None:
    rank = len(node.inputs[0].shape)
    if len(node.output.shape) == rank or (rank <= 4 and rank - 1 not in on.reduced_axes(node)):
        return None
    return at_most("the longest axis that is kept", max(node.output.shape, default=1), 2**16)


@failure(
    "vela.resize", RESIZES, "With aligned corners, no side shrinks to 1.", "slice first, and then resize"
)
def shrinking_side(node: Node) -> str | None:
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    if node.attrs["align_corners"] and any(old > new == 1 for old, new in zip(before, after, strict=True)):
        return f"it resizes {by(before)} to {by(after)}, and must shrink no side to 1"
    return None


@failure("vela.select", "SELECT SELECT_V2", "The values are not uint8.", "give this layer int8 activations")
def select(node: Node) -> str | None:
    return "the values are uint8, and must be signed or bool" if _is_uint8(node) else None


@failure("vela.prelu-slope", "PRELU", "Equal slopes have the input's type too, or are 0.", "use LEAKY_RELU")
def equal_slopes(node: Node) -> str | None:
    x, slopes = node.inputs
    equal = slopes.data is not None and np.ptp(slopes.data) == 0 and np.any(slopes.data != slopes.zero_point)
    return on.type_among([slopes], x.dtype.name) if equal else None


@failure(
    "vela.lstm",
    on.LSTM,
    "The data is int8 or int16.",
    "quantize the model with its converter, or trace the cell",
)
def lstm_type(node: Node) -> str | None:
    return on.type_among(on.feature_maps(node), "int8 int16")


COMMON = (lstm_type, eight_bits, reshape_scale, depth, mean_rank, prelu, prelu_slopes, long_dropped_axis)
U55 = (constant_weights, batch, grouped_stride, stride_after_pad, long_sum, shrinking_side)
U85 = (grouped_weights, wide, long_arg_max, select, equal_slopes)
