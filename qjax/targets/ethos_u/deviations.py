"""Warnings about arithmetic that the emulator assumes, or that the command stream does otherwise than TFLM.

They follow how Vela 5.2 lowers each operator. `docs/emulator.md` has the causes.
"""

import math

import numpy as np

from ...graph import Node, Tensor
from ..report import Finding
from ..rules import operands as on
from ..rules.rule import names, rule
from . import rounding_differences as rounding


@rule(
    "assumed.built-in",
    {"LOGISTIC", "TANH", on.LSTM},
    fix="confirm the results on a board, or use int8 activations",
)
def built_in(node: Node) -> str | None:
    """int16 tanh and sigmoid, and so LSTM, use functions that are built into the silicon."""
    if node.op != on.LSTM and node.inputs[0].dtype != np.int16:
        return None
    return "it uses the NPU's built-in tanh or sigmoid, which the emulator assumes to equal TFLM's"


@rule(
    "assumed.division",
    "AVERAGE_POOL_2D RESIZE_BILINEAR",
    fix="confirm the results on a board, or use VALID padding or half-pixel centres",
)
def division(node: Node) -> str | None:
    """A padded average pool, and so most bilinear resizing, leaves its division to the silicon."""
    if node.op == "RESIZE_BILINEAR":
        before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
        exempt = node.attrs.get("half_pixel_centers") or node.attrs.get("align_corners")
        padded = not exempt and before not in ((1, 1), after)
    else:
        padded = on.is_padded(node)
    if not padded:
        return None
    return "the NPU divides a padded average itself; the emulator assumes that it rounds as TFLM does"


@rule(
    "differs.int16",
    "SOFTMAX RSQRT PRELU",
    fix="give this layer int8 activations, or take a final softmax in the application",
)
def int16(node: Node) -> str | None:
    """Vela approximates int16 softmax, inverse square root and PReLU in ways of its own."""
    causes = {
        "SOFTMAX": f"Vela fills its two tables in float64 and TFLM in float32, so {rounding.RARELY}",
        "RSQRT": "Vela interpolates a table of 512 points, which is thousands of steps off for small inputs",
        "PRELU": "Vela multiplies it by int8 slopes as if they were int16, so its results can be far off",
    }
    return causes[node.op] if node.inputs[0].dtype == np.int16 else None


@rule("differs.sum-axes", "SUM", fix="sum over one axis at a time")
def sum_axes(node: Node) -> str | None:
    """Vela sums over only the first axis of several."""
    shape = node.inputs[0].shape
    first, *others = (axis % len(shape) for axis in on.integers(node.inputs[1]) or [0])
    dropped = sorted({axis for axis in others if axis != first and shape[axis] > 1})
    message = f"Vela sums over axis {first} and not over {dropped}, so the results are wrong"
    return message if dropped else None


@rule(
    "differs.dropped-axis",
    "REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY SUM",
    fix="keep the reduced axes, and reshape afterwards",
)
def dropped_axis(node: Node) -> str | None:
    """Vela mistakes the result's shape where a reduction drops an axis that follows one of some size."""
    x, shape = node.inputs[0], node.output.shape
    axes = [axis % len(x.shape) for axis in on.integers(node.inputs[1])]
    if len(shape) == len(x.shape):
        return None
    if axes[0 if node.op == "SUM" else -1] == len(x.shape) - 1:
        reshaped_first = node.op == "SUM" and (len(x.shape) > 3 or x.zero_point)
        wrong = not reshaped_first and math.prod(shape[-1:]) > 1
    else:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        wrong = node.op != "SUM" and (1,) * (len(kept) - len(shape)) + shape != kept
    if not wrong:
        return None
    return f"Vela lays {on.by(shape)} over the wrong axes of {on.by(x.shape)}, so the results are wrong"


@rule(
    "differs.mirror-axis",
    "MIRROR_PAD",
    fix="transpose or reshape so that the padded axis is the height or the width",
)
def mirror_axis(node: Node) -> str | None:
    """Vela mirrors only the height and the width."""
    amounts = np.reshape(on.integers(node.inputs[1]), (-1, 2))
    ignored = [axis for axis, pair in enumerate(amounts) if pair.any() and len(amounts) - axis not in (2, 3)]
    return f"Vela does not pad axes {ignored}, so the results are wrong" if ignored else None


@rule("differs.transpose", "TRANSPOSE", fix="quantize to int8 before the transpose, and back after it")
def transpose(node: Node) -> str | None:
    """Vela transposes uint8 as int8, and clamps the result at 0."""
    x = node.inputs[0]
    moved = [axis % len(x.shape) for axis in on.integers(node.inputs[1]) if x.shape[axis] > 1]
    if x.dtype == np.uint8 and moved != sorted(moved):
        return "Vela's stream turns every uint8 value from 128 up into 0, so the results are wrong"
    return None


@rule(
    "differs.depth-multiplier",
    "DEPTHWISE_CONV_2D",
    fix="use int8 activations, or repeat the channels and use a depth multiplier of 1",
)
def depth_multiplier(node: Node) -> str | None:
    """Vela applies a depth multiplier by transposing, and then clamps a uint8 result as if it were int8."""
    x = node.inputs[0]
    multiplies = 1 < x.shape[-1] < node.output.shape[-1]
    wrong = x.dtype == np.uint8 and multiplies and node.attrs["activation"] != "NONE"
    return "Vela's stream clamps its uint8 results as int8, so those from 128 up are wrong" if wrong else None


@rule("differs.bias", "FULLY_CONNECTED", fix="add the bias in an operator of its own")
def lost_bias(node: Node) -> str | None:
    """Vela leaves out the bias of a dense layer whose weights are computed."""
    bias = on.bias(node)
    lost = on.weights(node).data is None and bias is not None and (bias.data is None or bias.data.any())
    return "its weights are computed, and Vela then leaves out the bias" if lost else None


@rule(
    "differs.bias-range",
    on.WEIGHTED,
    fix="widen the weights' scale",
    needs_scales=lambda node: getattr(on.bias(node), "dtype", None) == np.int64,
)
def wide_bias(node: Node) -> str | None:
    """The NPU's bias has 40 bits with its sign, and Vela accepts one more."""
    bias = on.bias(node)
    wraps = bias is not None and bias.data is not None and np.any((bias.data.astype(np.int64) + 2**39) >> 40)
    return "a bias is beyond 2^39, and wraps around on the NPU" if wraps else None


@rule("differs.matmul-rank", "BATCH_MATMUL", fix="merge the batch axes with a reshape")
def matmul_rank(node: Node) -> str | None:
    """Vela multiplies only the matrices along the last two batch axes."""
    shape = node.output.shape
    if math.prod(shape[:-4]) <= 1:
        return None
    return f"Vela computes only the first {on.by(shape[-4:])} of {on.by(shape)}"


def is_misread(tensor: Tensor) -> bool:
    """Vela takes an open first axis to have size 1, whatever size is stored."""
    return (tensor.shape_signature or ())[:1] == (-1,) and tensor.shape[:1] != (1,)


@rule("differs.open-axis", None, fix="give the file a fixed first axis")
def open_axis(node: Node) -> str | None:
    """Vela takes an open first axis to have size 1, whatever size the file stores."""
    for tensor in filter(is_misread, on.tensors(node)):
        return f"Vela's own command line would compile {tensor.name} with 1 row, and it has {tensor.shape[0]}"
    return None


# The runtimes copy integers through these as they are. Vela converts what is listed.
_CONVERTED = {
    "AVERAGE_POOL_2D": ("scale",),
    **dict.fromkeys(names("CONCATENATION PACK STRIDED_SLICE MIRROR_PAD RELU6"), ("scale", "zero_point")),
    **dict.fromkeys(
        names("MAX_POOL_2D SLICE SPLIT SPLIT_V UNPACK TILE PAD PADV2 TRANSPOSE"), ("zero_point",)
    ),
}


@rule("differs.format", _CONVERTED.keys(), fix="give the result its input's scale and zero point")
def changed_format(node: Node) -> str | None:
    """Where an operator that only moves or clamps values changes their format, Vela converts them and TFLM
    does not.
    """
    if not rounding.is_scaled(node) or (node.op == "RELU6" and node.output.dtype == np.uint8):
        return None
    for x in on.feature_inputs(node):
        for result in node.outputs:
            if all(getattr(x, part) == getattr(result, part) for part in _CONVERTED[node.op]):
                continue
            if node.op != "CONCATENATION" or x.dtype != np.uint8:
                return f"Vela converts from {on.format_of(x)} to {on.format_of(result)}, and TFLM does not"
            if found := rounding.uint8_concatenation(node, x):
                return found
    return None


def is_rounding(finding: Finding) -> bool:
    """Whether a warning of this module is about one step at most."""
    kind = finding.rule.removeprefix("differs.")
    if kind in ("multiplier", "weight-scale", "table", "negative-slope", "sum-rounding"):
        return True
    return (kind, finding.op) in (("int16", "SOFTMAX"), ("format", "CONCATENATION"))


DEVIATIONS = (
    built_in,
    division,
    rounding.multiplier,
    rounding.weight_scale,
    rounding.table,
    rounding.negative_slope,
    int16,
    sum_axes,
    rounding.sum_rounding,
    dropped_axis,
    mirror_axis,
    transpose,
    depth_multiplier,
    lost_bias,
    wide_bias,
    matmul_rank,
    open_axis,
    changed_format,
)
"""For the operators that an Ethos-U55 or U65 runs."""
