"""The rules that Vela 5.2 applies to every Ethos-U."""

import math

import numpy as np

from ...graph import Node
from ..rules import general
from ..rules import operands as on
from ..rules.general import QUANTIZE_IT, types_rule
from ..rules.operands import LSTM, PADS, WEIGHTED, at_most, by
from ..rules.rule import Rule, names, rule
from . import vela_failures
from .deviations import DEVIATIONS

OPERATORS = names(
    """ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D ELU EXP
    EXPAND_DIMS FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM
    MIRROR_PAD MUL NEG PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RSQRT SLICE SOFTMAX SPLIT
    SPLIT_V SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK ethos-u"""
)

_NEED_NO_SCALE = PADS | {
    *("ARG_MAX", "QUANTIZE", "TRANSPOSE", "GATHER", "SELECT", "SELECT_V2", "SCATTER_ND", "EXPAND_DIMS"),
    *("REDUCE_ALL", "REDUCE_ANY", "READ_VARIABLE", "ASSIGN_VARIABLE", "ethos-u"),
}
_STEERED = PADS | {"SLICE", "STRIDED_SLICE", "MEAN", "TRANSPOSE"}
_MEAN_ELEMENTS = {"int8": 2**24, "uint8": 2**23, "int16": 2**16}


@rule("shape.scalar", None, fix="give it shape (1,)")
def no_scalars(node: Node) -> str | None:
    """Only a constant is a scalar."""
    inferred = node.op in on.BINARY | {"ABS", "NEG", "LEAKY_RELU", "QUANTIZE"}
    for tensor in on.feature_inputs(node) if inferred else on.feature_maps(node):
        if not tensor.shape and tensor.data is None:
            return f"{tensor.name} has rank 0, and must have rank 1 or more"
    return None


@rule("scale.present", None, fix=QUANTIZE_IT)
def has_scales(node: Node) -> str | None:
    """8- and 16-bit feature maps and weights have a scale."""
    if node.op in _NEED_NO_SCALE:
        return None
    for tensor in on.with_weights(node):
        if tensor.scale is None and tensor.dtype.name in ("int8", "uint8", "int16"):
            return f"{tensor.name} has no scale, and must have a scale and a zero point"
    return None


@rule("scale.range", None, fix="calibrate on data of a realistic range", needs_scales=True)
def scale_range(node: Node) -> str | None:
    """Scales are finite and below 2^31, and input scale / output scale fits a float32."""
    limit = math.inf if node.op in _NEED_NO_SCALE else 2**31
    for tensor in on.tensors(node):
        if tensor.scale is not None and not (largest := np.max(np.abs(tensor.scale), initial=0)) < limit:
            return f"{tensor.name} has scale {largest:g}, and must have a finite scale below 2^31"
    if (inputs := on.feature_inputs(node)) and node.outputs:
        scales = inputs[0].scale, node.output.scale
        if all(isinstance(s, float) for s in scales) and not abs(scales[0]) < 3.4028235e38 * abs(scales[1]):
            return f"input scale / output scale is {scales[0]:g} / {scales[1]:g}, and must be finite"
    return None


@rule("weights.type", WEIGHTED, fix="store the weights as int8")
def weight_type(node: Node) -> str | None:
    """Weights have 8 bits."""
    return on.type_among([on.weights(node)], "int8 uint8") if on.main_input(node).dtype.kind != "f" else None


def weight_sum(limit_8: int, limit_16: int) -> Rule:
    def limit(node: Node) -> int:
        return limit_8 if on.main_input(node).dtype.itemsize == 1 else limit_16

    def could_exceed(node: Node) -> bool:
        weights = on.weights(node)
        fan_in = weights.size // weights.shape[-1 if node.op == "DEPTHWISE_CONV_2D" else 0]
        return weights.data is not None and weights.scale is not None and 255 * fan_in > limit(node)

    def predicate(node: Node) -> str | None:
        if not could_exceed(node):
            return None
        weights = on.weights(node)
        rows = np.moveaxis(np.asarray(weights.data), -1 if node.op == "DEPTHWISE_CONV_2D" else 0, 0)
        centred = rows.reshape(len(rows), -1).astype(np.int16) - np.int16(weights.zero_point).reshape(-1, 1)
        largest = int(np.abs(centred).sum(1).max())
        return at_most("the sum of a channel's absolute weights", largest, limit(node))

    wider = f" ({limit_16} for int16)" if limit_16 != limit_8 else ""
    sentence = f"A channel's absolute integer weights sum to at most {limit_8}{wider}."
    return Rule("weights.sum", WEIGHTED, sentence, predicate, "split the layer's inputs in two", could_exceed)


@rule("bias.form", WEIGHTED, fix="add the bias separately")
def bias_form(node: Node) -> str | None:
    """The bias is a constant vector of int32 or int64."""
    bias = on.bias(node)
    if bias is None or on.main_input(node).dtype.kind == "f":
        return None
    if bias.size > on.as_4d(bias.shape)[-1]:
        return f"the bias has shape {by(bias.shape)}, and must be a vector"
    return on.all_constant([bias]) or on.type_among([bias], "int32 int64")


def bias_range(bits: int) -> Rule:
    def is_wide(node: Node) -> bool:
        return (bias := on.bias(node)) is not None and bias.data is not None and bias.dtype == np.int64

    def predicate(node: Node) -> str | None:
        bias = on.bias(node)
        if bias is None or not is_wide(node):
            return None
        return at_most("the largest bias", max(on.integers(bias)), 2**bits - 1)

    sentence = f"A bias is below 2^{bits}."
    return Rule("bias.range", WEIGHTED, sentence, predicate, "widen the weights' scale", is_wide)


@rule("dense.weights", "FULLY_CONNECTED", fix="reshape the weights")
def dense_weights(node: Node) -> str | None:
    """The weights are a matrix."""
    shape = on.weights(node).shape
    if len(shape) < 2 or math.prod(shape[1:-1]) != 1:
        return f"the weights have shape {by(shape)}, and must be outputs x inputs"
    return None


@rule("parameters.constant", _STEERED, fix="use values that do not depend on the input")
def constant_parameters(node: Node) -> str | None:
    """Axes, bounds and paddings are constants."""
    return on.all_constant(node.inputs[1:])


@rule("pool.window", on.POOLS, fix="pool in two steps")
def pool_window(node: Node) -> str | None:
    """The window is at most 256 high, and has at most 65536 elements."""
    height, width = on.kernel(node)
    return at_most("the window's height", height, 256) or at_most("the window's size", height * width, 2**16)


@rule("pool.padded-window", "AVERAGE_POOL_2D", fix="use VALID padding, or a smaller window")
def padded_window(node: Node) -> str | None:
    """With padding, the window is at most 8x8."""
    if on.is_padded(node) and max(on.kernel(node)) > 8:
        return f"the window is {by(on.kernel(node))}, and must be at most 8x8 with padding"
    return None


@rule("transpose-conv.shape", "TRANSPOSE_CONV", fix="use SAME or VALID padding without extra output padding")
def transposed_shape(node: Node) -> str | None:
    """Each side grows by the stride, and with VALID padding also by kernel - stride."""
    same = node.attrs["padding"] == "SAME"
    sides = zip(on.main_input(node).shape[1:3], on.kernel(node), node.attrs["stride"], strict=True)
    wanted = tuple(size * stride + (0 if same else max(k - stride, 0)) for size, k, stride in sides)
    found = node.output.shape[1:3]
    return None if found == wanted else f"the output is {by(found)}, and must be {by(wanted)}"


@rule("softmax.size", "SOFTMAX", fix="take the softmax of the rows in several pieces")
def softmax_size(node: Node) -> str | None:
    """Height times width is at most 65536."""
    return at_most("height times width", math.prod(node.inputs[0].shape[-3:-1]), 2**16)


@rule("transpose.rank", "TRANSPOSE", fix="merge axes that stay together")
def transpose_rank(node: Node) -> str | None:
    """The rank is at most 8."""
    return at_most("the rank", len(node.inputs[0].shape), 8)


@rule("mean.batch", "MEAN", fix="merge the axes that are kept")
def mean_batch(node: Node) -> str | None:
    """With 4 or more axes, the first has size 1."""
    return at_most("the batch", on.as_4d(node.inputs[0].shape)[-4], 1)


@rule("mean.depth", "MEAN", fix="reshape to rows by channels first")
def mean_depth(node: Node) -> str | None:
    """A mean over the last axis needs a height, width or depth of 1."""
    shape = node.inputs[0].shape
    if len(shape) - 1 in on.reduced_axes(node) and 1 not in on.as_4d(shape)[1:4]:
        return f"the input is {by(shape)}, and must have a height, width or depth of 1 for a mean over depth"
    return None


@rule("mean.size", "MEAN", fix="take the mean in two steps")
def mean_size(node: Node) -> str | None:
    """A reduced axis has at most 4096 elements, and all have 2^24 (int8), 2^23 (uint8) or 2^16 (int16)."""
    x = node.inputs[0]
    sizes = [x.shape[axis] for axis in on.reduced_axes(node)]
    return at_most("the longest reduced axis", max(sizes, default=1), 4096) or at_most(
        "the number of reduced elements", math.prod(sizes), _MEAN_ELEMENTS.get(x.dtype.name, math.inf)
    )


@rule("slice.operands", "STRIDED_SLICE", fix="give it data, begin, end and strides")
def slice_operands(node: Node) -> str | None:
    """It has 4 inputs."""
    return None if len(node.inputs) == 4 else f"it has {len(node.inputs)} inputs, and must have 4"


@rule(
    "slice.strides",
    "STRIDED_SLICE",
    fix="slice with stride 1, or reshape so that the strided axis is the width",
)
def slice_strides(node: Node) -> str | None:
    """Strides are positive, and 1 but on height and width."""
    given, strides = on.integers(node.inputs[3]), on.as_4d(tuple(s for *_, s in on.slice_bounds(node)))
    if min(strides) < 1 or math.prod(strides[:-3]) * strides[-1] != 1:
        return f"the strides are {by(given)}, and must be positive, and 1 but on height and width"
    return None


@rule("lstm.variant", LSTM, fix="use a plain LSTM cell")
def lstm_variant(node: Node) -> str | None:
    """It has all four gates, and no peephole, projection or layer normalisation."""
    if not all(node.inputs[1:9]):
        return f"it has {sum(map(bool, node.inputs[1:9]))} gate matrices, and must have 8"
    extras = {"peephole": slice(9, 12), "projection": slice(16, 18), "layer normalisation": slice(20, 24)}
    found = [name for name, positions in extras.items() if any(node.inputs[positions])]
    return f"it has {' and '.join(found)} weights, and must have none" if found else None


@rule("inexact", "SUM NEG PRELU LEAKY_RELU")
def inexact(node: Node) -> str | None:
    """Vela computes other integers than TFLM for some forms."""
    if (node.op == "PRELU" and node.output.dtype == np.int8) or node.attrs.get("alpha", -1) >= 0:
        return None
    return "Vela computes other integers for it than TFLM"


@rule("inexact.mean", "MEAN")
def mean_of_high_rank(node: Node) -> str | None:
    """Vela reads the axes of a mean as those of four."""
    return at_most("the rank", len(node.inputs[0].shape), 4)


_MISREAD = ("differs.dropped-axis", "differs.mirror-axis", "differs.matmul-rank", "differs.depth-multiplier")
INEXACT = (inexact, mean_of_high_rank, *(entry for entry in DEVIATIONS if entry.id in _MISREAD))
RULES = (
    general.static_shapes,
    general.consistent,
    general.activation_rule("TANH"),
    no_scalars,
    has_scales,
    scale_range,
    general.per_tensor,
    general.same_format_rule("MAXIMUM MINIMUM"),
    weight_type,
    bias_form,
    dense_weights,
    constant_parameters,
    pool_window,
    padded_window,
    transposed_shape,
    softmax_size,
    transpose_rank,
    types_rule("type.int8", "ELU", "int8"),
    types_rule("type.8-bit", "GELU", "int8 uint8"),
    types_rule("type.signed", {"LOG", "RSQRT", LSTM}, "int8 int16"),
    types_rule("mean.type", "MEAN", "int8 uint8 int16"),
    mean_batch,
    mean_depth,
    mean_size,
    slice_operands,
    slice_strides,
    general.non_empty_slice,
    lstm_variant,
    *vela_failures.COMMON,
)
