"""Forms that a Cortex-M refuses or computes wrongly: TFLM with CMSIS-NN's kernels, as of August 2026."""

import numpy as np

from ...core.operator import ACTIVATIONS
from ...graph import Node
from ..rules import operands as on
from ..rules.operands import by
from ..rules.rule import rule

RETRACE = "quantize the float model with `qjax.trace`, which writes another form"
REVERSED_ABOVE = 16
"""With more input channels, and a stride of at most 2, a transposed convolution runs as an ordinary one."""
_MOST_CLASSES = 511


def _is(node: Node, dtype: str) -> bool:
    return on.main_input(node).dtype.name == dtype


def is_per_channel(node: Node) -> bool:
    return np.size(on.weights(node).scale) > 1


@rule("cmsis.dense-scales", "FULLY_CONNECTED", fix=RETRACE)
def dense_scales(node: Node) -> str | None:
    """With int16 data or int4 weights, the weights have one scale."""
    if is_per_channel(node) and (_is(node, "int16") or on.weights(node).file_type == "INT4"):
        kind = "int16 data" if _is(node, "int16") else "packed int4 weights"
        return f"CMSIS-NN refuses a dense layer with {kind} and a scale per channel: AllocateTensors fails"
    return None


@rule("cmsis.dense-bias", "FULLY_CONNECTED", fix=RETRACE)
def dense_bias(node: Node) -> str | None:
    """With int16 data, the bias is int64."""
    bias = on.bias(node)
    if _is(node, "int16") and bias is not None and bias.dtype != np.int64:
        return f"CMSIS-NN reads the {bias.dtype} bias of an int16 dense layer as int64, and gives garbage"
    return None


@rule("cmsis.dense-rank", "FULLY_CONNECTED", fix=RETRACE)
def dense_rank(node: Node) -> str | None:
    """The result has 2 to 4 axes; only 2 if int8 weights have one scale and a depth that is a multiple of 4."""
    rank, depth = len(node.output.shape), on.weights(node).shape[-1]
    if not 2 <= rank <= 4:
        return f"CMSIS-NN aborts on a dense layer whose result has rank {rank}"
    if _is(node, "int8") and rank > 2 and depth % 4 == 0 and not is_per_channel(node):
        return (
            f"CMSIS-NN aborts on an int8 dense layer of rank {rank} with one weight scale and depth {depth}"
        )
    return None


@rule("cmsis.groups", "CONV_2D", fix=RETRACE)
def int16_groups(node: Node) -> str | None:
    """An int16 convolution has one group."""
    if _is(node, "int16") and on.is_grouped(node):
        return "CMSIS-NN ignores the groups of an int16 convolution, and gives wrong values"
    return None


@rule("cmsis.transpose-conv-activation", "TRANSPOSE_CONV", fix=RETRACE)
def transposed_activation(node: Node) -> str | None:
    """It has no fused activation that clamps."""
    activation, y = node.attrs["activation"], node.output
    if y.scale is None or activation == "NONE":
        return None
    lowest, highest = y.spec.limits
    low, high = (np.round(end / y.scale) + y.zero_point for end in ACTIVATIONS[activation])
    if low > lowest or high < highest:
        return f"CMSIS-NN drops the fused {activation} of a transposed convolution"
    return None


@rule("cmsis.transpose-conv-bias", "TRANSPOSE_CONV", fix=RETRACE)
def transposed_bias(node: Node) -> str | None:
    """With int16 data, it has a bias."""
    if _is(node, "int16") and on.bias(node) is None:
        return "CMSIS-NN crashes on an int16 transposed convolution without a bias"
    return None


def runs_reversed(stride: tuple[int, ...], channels: int) -> bool:
    return max(stride) <= 2 and channels > REVERSED_ABOVE


@rule("cmsis.transpose-conv-shape", "TRANSPOSE_CONV", fix=RETRACE)
def transposed_shape(node: Node) -> str | None:
    """In int8, the rows cropped at the top are a multiple of the stride, and the result is no larger than the
    kernels cover; unless there are over 16 input channels and the stride is at most 2.
    """
    x, stride, kernel = on.main_input(node), tuple(node.attrs["stride"]), on.kernel(node)
    if not _is(node, "int8") or runs_reversed(stride, x.shape[3]):
        return None
    top, left = on.cropping(node)
    sides = zip(x.shape[1:3], stride, kernel, strict=True)
    height, width = ((size - 1) * step + max(k, step) for size, step, k in sides)
    rows_match = top % stride[0] == 0 and x.shape[1] * stride[0] <= top + node.output.shape[1] <= height
    # The row buffer is sized with the vertical stride in place of the horizontal one.
    fits_buffer = left + node.output.shape[2] <= width and stride[1] <= max(kernel[1], stride[0])
    if rows_match and fits_buffer:
        return None
    return (
        f"CMSIS-NN gives wrong values for an int8 transposed convolution with a {by(kernel)} kernel, "
        f"stride {by(stride)} and {node.attrs['padding']} padding"
    )


@rule("cmsis.rank", "BATCH_MATMUL MAXIMUM MINIMUM PAD PADV2 TRANSPOSE", fix=RETRACE)
def rank(node: Node) -> str | None:
    """A matrix product, and the others in int8, have at most 4 axes."""
    found = max(len(tensor.shape) for tensor in on.feature_maps(node))
    if found > 4 and (node.op == "BATCH_MATMUL" or _is(node, "int8")):
        return f"CMSIS-NN's {node.op} refuses or misreads rank {found}; it takes 4 axes at most"
    return None


@rule("cmsis.broadcast", "MAXIMUM MINIMUM", fix=RETRACE)
def broadcast(node: Node) -> str | None:
    """In int8, no operand with one value for each row is broadcast along the width."""
    if not _is(node, "int8") or len(node.output.shape) > 4:
        return None
    width = on.as_4d(node.output.shape)[2]
    for operand in node.inputs:
        _, own_height, own_width, own_depth = on.as_4d(operand.shape)
        if own_height > 1 and own_width == own_depth == 1 < width:
            shapes = " and ".join(by(tensor.shape) for tensor in node.inputs)
            return f"CMSIS-NN gives wrong values for an int8 {node.op} of {shapes}"
    return None


@rule("cmsis.lstm", on.LSTM, fix="trace the cell with qjax, which unrolls it into dense layers")
def lstm(node: Node) -> str | None:
    """It is not quantized."""
    if on.main_input(node).scale is not None:
        return "CMSIS-NN's LSTM rounds in its own way, and is a few steps from TFLM's reference kernel"
    return None


@rule(
    "softmax.classes",
    "SOFTMAX",
    f"From int8 to int8, it has at most {_MOST_CLASSES} classes.",
    "give this layer int16 activations, or end the model at the logits",
)
def softmax_classes(node: Node) -> str | None:
    classes = node.inputs[0].shape[-1]
    if node.output.dtype == np.int8 and classes > _MOST_CLASSES:
        return (
            f"it has {classes} classes, and must have at most {_MOST_CLASSES} in int8: "
            "TFLM aborts when more than that are nearly equal"
        )
    return None


@rule("cmsis.softmax", "SOFTMAX", fix="leave it out: its result is always 1")
def single_class(node: Node) -> str | None:
    """In int16, it has more than one class."""
    if _is(node, "int16") and node.inputs[0].shape[-1] == 1:
        return "CMSIS-NN gives -1 for an int16 softmax over one class"
    return None


RULES = (
    dense_scales,
    dense_bias,
    dense_rank,
    int16_groups,
    transposed_activation,
    transposed_bias,
    transposed_shape,
    rank,
    broadcast,
    lstm,
    softmax_classes,
    single_class,
)
