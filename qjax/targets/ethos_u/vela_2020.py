"""Ethos-U55 and U65, as Vela compiled for them in the autumn of 2020."""

import numpy as np

from ...graph import Node
from ..definition import Target
from ..rules import general
from ..rules import operands as on
from ..rules.operands import BINARY, CONVOLUTIONS, POOLS, at_most, by
from ..rules.rule import Rule, names, rule
from ..runtimes import cmsis_nn
from ..scale_policy import ScalePolicy
from ..toolchain import Toolchain
from . import common

OPERATORS = names(
    """ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU
    LOGISTIC MAXIMUM MAX_POOL_2D MINIMUM MUL PACK QUANTIZE RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    SLICE SOFTMAX SPLIT SPLIT_V SQUEEZE STRIDED_SLICE SUB TANH TRANSPOSE_CONV UNPACK"""
)
_ONE_SAMPLE = BINARY | CONVOLUTIONS | POOLS | {"ABS", "LEAKY_RELU"}


@rule("type", None, fix=general.QUANTIZE_IT)
def types(node: Node) -> str | None:
    """Feature maps are int8, uint8 or int16. ADD, SUB and MUL also take int32."""
    allowed = "int8 uint8 int16 int32" if node.op in ("ADD", "SUB", "MUL") else "int8 uint8 int16"
    return on.type_among(on.feature_maps(node), allowed)


@rule("shape.size", None, fix="reshape or split the tensor")
def dimensions(node: Node) -> str | None:
    """Every dimension is known, and from 1 to 65535."""
    for tensor in on.with_weights(node):
        if not all(1 <= size <= 65535 for size in tensor.shape):
            found = by("?" if size < 0 else size for size in tensor.shape)
            return f"{tensor.name} has shape {found}, and every dimension must be from 1 to 65535"
    return None


@rule("shape.scalar", None, fix="give it shape (1,)")
def scalars(node: Node) -> str | None:
    """Only an input of a binary operator is a scalar."""
    # Loading works out a shape that a file leaves empty. This Vela read it as a scalar.
    for tensor in node.outputs if node.op in BINARY else on.feature_maps(node):
        if not tensor.shape or tensor.shape_signature == ():
            return f"{tensor.name} has rank 0, and must have rank 1 or more"
    return None


@rule("shape.batch", _ONE_SAMPLE, fix="merge the first axis into another")
def batch(node: Node) -> str | None:
    """With 3 or more axes, an input's first has size 1."""
    batches = [tensor.shape[0] for tensor in on.feature_inputs(node) if len(tensor.shape) > 2]
    return at_most("the batch", max(batches, default=1), 1)


@rule("conv.dilation", CONVOLUTIONS, fix="spread the kernel with zeros instead")
def dilation(node: Node) -> str | None:
    """The dilation is at most 2x2."""
    found = on.dilation(node)
    return f"dilation is {by(found)}, and must be at most 2x2" if max(found) > 2 else None


@rule("conv.kernel", CONVOLUTIONS, fix="stack smaller convolutions")
def kernel(node: Node) -> str | None:
    """The dilated kernel is at most 64 high, and has at most 4096 elements."""
    height, width = on.extent(node)
    return at_most("the kernel's height", height, 64) or at_most("the kernel's size", height * width, 4096)


@rule("resize.factor", "RESIZE_BILINEAR", fix="resize by a power of two")
def resize_factor(node: Node) -> str | None:
    """Both sides grow by the same power of two, or the input is 1x1."""
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    ends = int(node.attrs["align_corners"])
    reachable = (tuple(((size - ends) << doublings) + ends for size in before) for doublings in range(17))
    if before == (1, 1) or after in reachable:
        return None
    return f"it resizes {by(before)} to {by(after)}, and must grow both sides by the same power of two"


@rule("binary.broadcast", BINARY, fix="broadcast one input first")
def broadcast(node: Node) -> str | None:
    """One input has the output's shape."""
    shapes = [tensor.shape for tensor in node.inputs]
    if node.output.shape in shapes:
        return None
    return f"the inputs are {' and '.join(map(by, shapes))}, and one must be {by(node.output.shape)}"


@rule("leaky-relu.slope", "LEAKY_RELU", fix="use a slope of 0 or more")
def slope(node: Node) -> str | None:
    """The slope is not negative."""
    alpha = node.attrs["alpha"]
    return f"the slope is {alpha:g}, and must be at least 0" if alpha < 0 else None


@rule("slice.form", "STRIDED_SLICE", fix="slice with stride 1, and reshape separately")
def slice_form(node: Node) -> str | None:
    """Strides are 1, there is no ellipsis, and axes are not both added and removed."""
    attrs = node.attrs
    if attrs["ellipsis_mask"]:
        return f"ellipsis_mask is {attrs['ellipsis_mask']}, and must be 0"
    if attrs["new_axis_mask"] and attrs["shrink_axis_mask"]:
        masks = f"{attrs['new_axis_mask']} and {attrs['shrink_axis_mask']}"
        return f"new_axis_mask and shrink_axis_mask are {masks}, and one must be 0"
    strides = on.integers(node.inputs[3])
    return f"the strides are {by(strides)}, and must all be 1" if np.any(np.not_equal(strides, 1)) else None


RULES: tuple[Rule, ...] = (
    types,
    dimensions,
    scalars,
    general.rank_4,
    batch,
    general.consistent,
    general.activation_rule("TANH"),
    common.has_scales,
    common.scale_range,
    general.per_tensor,
    general.same_format_rule("MAXIMUM MINIMUM"),
    general.constant_weights,
    general.one_weight_scale("FULLY_CONNECTED"),
    common.weight_type,
    common.weight_sum(127 << 16, 127 << 16),
    common.bias_form,
    common.bias_range(40),
    general.stride_rule("window.stride", POOLS | {"CONV_2D", "DEPTHWISE_CONV_2D"}, "use a smaller stride"),
    dilation,
    kernel,
    general.one_group,
    general.depth_multiplier,
    general.transposed_by_two,
    common.transposed_shape,
    common.pool_window,
    common.padded_window,
    resize_factor,
    broadcast,
    slope,
    common.constant_parameters,
    common.slice_operands,
    slice_form,
    general.non_empty_slice,
)
TARGETS = (
    Target(
        "ethos-u-2020",
        OPERATORS,
        RULES,
        scales=ScalePolicy(per_tensor_weights="FULLY_CONNECTED"),
        toolchain=Toolchain(cpu_rules=cmsis_nn.RULES),
    ),
)
