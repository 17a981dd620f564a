"""Ethos-U55 and U65, as Vela 5.2 compiles for them."""

import itertools
import math

from ...graph import Node
from ..definition import Target
from ..rules import general
from ..rules import operands as on
from ..rules.operands import LSTM, RESHAPES, RESIZES, at_most, by
from ..rules.rule import names, rule
from . import common, vela, vela_failures
from .deviations import DEVIATIONS

_TAKE_INT32 = RESHAPES | names(
    "ADD SUB MUL NEG SUM ARG_MAX TRANSPOSE MIRROR_PAD BATCH_MATMUL FULLY_CONNECTED"
)


@rule("type", None, fix=general.QUANTIZE_IT)
def types(node: Node) -> str | None:
    """Feature maps are int8, uint8 or int16. Arithmetic, sums, reshapes and transposes also take int32,
    without a fused activation.
    """
    allowed = "int8 uint8 int16"
    clamps_int32 = node.output.dtype.itemsize == 4 and node.attrs.get("activation", "NONE") != "NONE"
    if node.op in _TAKE_INT32 and not clamps_int32:
        allowed += " int32 int64" if node.op == "ARG_MAX" else " int32"
    return on.type_among(on.feature_maps(node), allowed)


@rule("zero-point", None, fix="use a zero point of 0")
def zero_points(node: Node) -> str | None:
    """A zero point is 0 for int32, and not negative for uint8."""
    if node.op in RESIZES | {"AVERAGE_POOL_2D", LSTM}:
        return None
    for tensor in on.feature_maps(node):
        if not isinstance(zero_point := tensor.zero_point, int):
            continue
        if (tensor.dtype.name == "int32" and zero_point) or (tensor.dtype.kind == "u" and zero_point < 0):
            wanted = "0" if tensor.dtype.kind == "i" else "at least 0"
            return f"{tensor.name} has zero point {zero_point}, and must have {wanted} as {tensor.dtype}"
    return None


@rule(
    "window.stride",
    on.POOLS | {"CONV_2D"},
    fix="pad explicitly and use VALID padding, or use a stride of at most 3",
)
def window_stride(node: Node) -> str | None:
    """A stride above 3 needs no padding and no dilation, unless the output has size 1 along it."""
    stride, large = node.attrs["stride"], on.strides_beyond(node, 3)
    if large and (on.is_padded(node) or on.dilation(node) != (1, 1)):
        cause = "padding" if on.is_padded(node) else "dilation"
        return f"stride is {by(stride)}, and must be at most 3x3 with {cause}"
    return None


@rule("transpose-conv.stride", "TRANSPOSE_CONV", fix="use stride 2, or resize and then convolve")
def transposed_stride(node: Node) -> str | None:
    """The stride is 1x1 or 2x2, or 2 along one side if input and kernel have size 1 along the other."""
    stride = tuple(node.attrs["stride"])
    flat = [size == k == 1 for size, k in zip(on.main_input(node).shape[1:3], on.kernel(node), strict=True)]
    allowed = [(1, 1), (2, 2), *itertools.compress([(1, 2), (2, 1)], flat)]
    return None if stride in allowed else f"stride is {by(stride)}, and must be {on.either(map(by, allowed))}"


@rule("matmul", "BATCH_MATMUL FULLY_CONNECTED", fix="give this layer int8 activations, or use an Ethos-U85")
def matmul(node: Node) -> str | None:
    """A product of two computed matrices is int8, and at most 65536 deep and wide."""
    if node.op == "FULLY_CONNECTED" and on.weights(node).data is not None:
        return None
    x = node.inputs[0]
    return (
        on.type_among([x], "int8")
        or at_most("the summed axis", x.shape[-2 if node.attrs.get("adj_x") else -1], 2**16)
        or at_most("the output's depth", node.output.shape[-1], 2**16)
    )


@rule("arg-max", "ARG_MAX", fix="take the arg max in the application")
def arg_max(node: Node) -> str | None:
    """It runs along the last axis, which has at most 127 elements."""
    shape, (axis,) = node.inputs[0].shape, on.reduced_axes(node)
    if axis != len(shape) - 1:
        return f"the axis is {axis}, and must be {len(shape) - 1}"
    return at_most("the depth", shape[-1], 127)


@rule("reverse.axis", "REVERSE_V2", fix="concatenate slices in reverse order")
def reverse_axis(node: Node) -> str | None:
    """No axis is reversed."""
    axes = on.reduced_axes(node)
    return f"it reverses axes {axes}, and must reverse none" if axes else None


@rule("transpose.size", "TRANSPOSE", fix="transpose in smaller pieces")
def transpose_size(node: Node) -> str | None:
    """Axes have at most 65536 elements; with more than three, so has the product of all but any two. int32
    has rank 4 at most, and only swaps the width with the height or the depth.
    """
    x, order = node.inputs[0], tuple(on.integers(node.inputs[1]))
    shape, extra = on.as_4d(x.shape), max(4 - len(order), 0)
    order = (*range(extra), *(axis + extra for axis in order))
    if x.dtype.itemsize == 4:
        depths = {(0, 1, 2, 3): 2**15, (0, 2, 1, 3): 2**14, (0, 1, 3, 2): 2**16}
        if order not in depths:
            return f"the permutation is {order}, and must be {on.either(depths)} for int32"
        return at_most("the depth", shape[-1], depths[order])
    if order == tuple(sorted(order)):
        return None
    if math.prod(shape[:-3]) == 1 and order[:-3] == tuple(range(len(order) - 3)):
        return at_most("the longest axis", max(shape), 2**16)
    products = (math.prod(sizes) for sizes in itertools.combinations(x.shape, len(x.shape) - 2))
    return at_most("the product of all axes but two", max(products), 2**16)


@rule("resize.factor", RESIZES, fix="resize by 2 several times")
def resize_factor(node: Node) -> str | None:
    """Both sides grow by 2, 4 or 8 (only 2 if bilinear with half-pixel centres), or the input is 1x1."""
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    centred = node.op == "RESIZE_BILINEAR" and node.attrs.get("half_pixel_centers", False)
    if before == (1, 1) or (before == after and not centred):
        return None
    ends = int(node.attrs.get("align_corners", False))
    sides = zip(before, after, strict=True)
    factors = [1.0 if ends and new == 1 else (new - ends) / (old - ends or math.nan) for old, new in sides]
    growing = {f for f, new in zip(factors, after, strict=True) if centred or (new, f) != (1, 1)}
    allowed = (2,) if centred else (2, 4, 8)
    if len(growing) == 1 and growing <= set(allowed):
        return None
    return f"it resizes {by(before)} to {by(after)}, and must grow both sides by {on.either(allowed)}"


RULES = (
    types,
    zero_points,
    *common.RULES,
    common.weight_sum(127 << 16, 127 << 16),
    common.bias_range(40),
    general.stride_rule(
        "depthwise.stride", "DEPTHWISE_CONV_2D", "use a smaller stride, and subsample afterwards"
    ),
    window_stride,
    transposed_stride,
    matmul,
    arg_max,
    reverse_axis,
    transpose_size,
    resize_factor,
    *vela_failures.U55,
)
TARGETS = tuple(
    Target(
        f"ethos-{model}",
        common.OPERATORS,
        RULES,
        warnings=vela.as_warnings(DEVIATIONS),
        avoid=common.INEXACT,
        toolchain=vela.toolchain(f"ethos-{model}", ("--debug-force-legacy-core",)),
    )
    for model in ("u55-32", "u55-64", "u55-128", "u55-256", "u65-256", "u65-512")
)
