"""Ethos-N78 under driver stack 25.03, and the Ethos-N toolchain of 2020."""

import math
from collections.abc import Sequence

import numpy as np

from ..graph import Node, Tensor
from .definition import Target
from .rules import general
from .rules import operands as on
from .rules.operands import CLAMPS, CONVOLUTIONS, POOLS, RESHAPES, RESIZES, WEIGHTED, at_most, by
from .rules.rule import Rule, names, rule
from .scale_policy import ScalePolicy
from .toolchain import Toolchain

OPERATORS_2020 = names("ADD CONCATENATION DEPTH_TO_SPACE LEAKY_RELU LOGISTIC QUANTIZE SPLIT SPLIT_V")
OPERATORS_2020 |= WEIGHTED | POOLS | CLAMPS | RESHAPES | RESIZES
OPERATORS = OPERATORS_2020 | names("MEAN MUL PAD TANH TRANSPOSE")
KERNEL_SIDES = (1, 2, 3, 5, 7, 9)
SRAM = 448 * 1024
"""That of the smallest configuration, by default."""

_FIXED = {
    "LOGISTIC": {"uint8": (1 / 256, 0), "int8": (1 / 256, -128)},
    "TANH": {"uint8": (1 / 128, 128), "int8": (1 / 128, 0)},
}
_RESCALE_ELSEWHERE = frozenset({"RELU", "MEAN"})
"""They keep their input's scale here, though the runtimes let them change it."""


def nhwc(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape as the driver sees it: behind a batch of 1, and filled up on the right."""
    shape = (1, *shape) if len(shape) < 4 and shape[:1] != (1,) else shape
    return shape + (1,) * (4 - len(shape))


@rule("shape.batch", None, fix="merge the first axis into another")
def batch(node: Node) -> str | None:
    """The batch is 1."""
    size = max(nhwc(tensor.shape)[0] for tensor in on.feature_maps(node))
    return f"the batch is {size}, and must be 1" if size != 1 else None


@rule("shape.depth", None, f"Unless the width is 1, the depth is at most {SRAM // 64}.", "use fewer channels")
def depth(node: Node) -> str | None:
    shapes = [nhwc(tensor.shape) for tensor in on.feature_maps(node)]
    return at_most("the depth", max((shape[3] for shape in shapes if shape[2] > 1), default=1), SRAM // 64)


@rule("scale.present", None, fix=general.QUANTIZE_IT)
def has_scales(node: Node) -> str | None:
    """Feature maps have a scale, and a zero point within their type."""
    for tensor in (tensor for tensor in on.feature_maps(node) if tensor.dtype.name in ("int8", "uint8")):
        low, high = tensor.spec.limits
        valid = tensor.scale is not None and np.all((tensor.scale > 0) & np.isfinite(tensor.scale))
        if not valid or not low <= np.min(tensor.zero_point) <= high:
            wanted = f"a finite, positive scale and a zero point from {low} to {high}"
            return f"{tensor.name} has {on.format_of(tensor)}, and must have {wanted}"
    return None


@rule("scale.fixed", _FIXED.keys(), fix="use that format, and requantize afterwards")
def fixed_scale(node: Node) -> str | None:
    """The output has scale 1/256 and the lowest zero point (sigmoid), or 1/128 and the middle one (tanh)."""
    y = node.output
    scale, zero_point = _FIXED[node.op].get(y.dtype.name, (None, None))
    if scale is None or (y.scale, y.zero_point) == (scale, zero_point):
        return None
    wanted = f"scale 1/{1 / scale:g} and zero point {zero_point}"
    return f"the output has {on.format_of(y)}, and must have {wanted}"


def overall_scale(limit: int) -> Rule:
    def predicate(node: Node) -> str | None:
        scales = on.main_input(node).scale, on.weights(node).scale, node.output.scale
        if any(scale is None for scale in scales):
            return None
        ratio = np.max(np.float32(scales[0]) * np.float32(scales[1]) / np.float32(scales[2]))
        found = f"input scale x weight scale / output scale is {ratio:.6g}"
        return None if ratio < limit else f"{found}, and must be below {limit}"

    sentence = f"Input scale x weight scale / output scale is below {limit}."
    return Rule("scale.ratio", WEIGHTED, sentence, predicate, "widen the output's range", needs_scales=True)


@rule("scale.requantize", "CONCATENATION QUANTIZE", fix="widen the output's range", needs_scales=True)
def requantize(node: Node) -> str | None:
    """The output scale is above input scale / 128."""
    scale, lowest = node.output.scale, max(tensor.scale or 0 for tensor in node.inputs) / 128
    if scale is None or scale > lowest:
        return None
    return f"the output scale is {scale:.6g}, and must be above input scale / 128, {lowest:.6g}"


@rule("weights.type", WEIGHTED, fix="use 8-bit activations and weights")
def weight_types(node: Node) -> str | None:
    """Weights have 8 bits, and the bias is int32."""
    if on.main_input(node).dtype.itemsize > 1:
        return None
    biases = filter(None, [on.bias(node)])
    return on.type_among([on.weights(node)], "int8 uint8") or on.type_among(biases, "int32")


@rule("conv.kernel", CONVOLUTIONS, fix="pad the kernel with zeros, or stack smaller convolutions")
def kernel(node: Node) -> str | None:
    """Each side of the kernel is 1, 2, 3, 5, 7 or 9. A depthwise kernel is square. A transposed one with a
    side of 9 has SAME padding.
    """
    sides = on.kernel(node)
    if not set(sides) <= set(KERNEL_SIDES):
        return f"kernel is {by(sides)}, and each side must be {on.either(KERNEL_SIDES)}"
    if node.op == "DEPTHWISE_CONV_2D" and sides[0] != sides[1]:
        return f"kernel is {by(sides)}, and must be square"
    if node.op == "TRANSPOSE_CONV" and 9 in sides and node.attrs["padding"] != "SAME":
        return f"kernel is {by(sides)}, and must be at most 7x7 with VALID padding"
    return None


@rule("conv.stride", "CONV_2D DEPTHWISE_CONV_2D", fix="use stride 2, or pool after a stride-1 convolution")
def stride(node: Node) -> str | None:
    """The stride is 1x1 or 2x2. It is 1x1 with a kernel side of 9, and for a 1x1 depthwise kernel."""
    found, sides = tuple(node.attrs["stride"]), on.kernel(node)
    if found not in ((1, 1), (2, 2)):
        return f"stride is {by(found)}, and must be 1x1 or 2x2"
    if found == (2, 2) and (max(sides) > 7 or (node.op == "DEPTHWISE_CONV_2D" and sides == (1, 1))):
        return f"stride is 2x2, and must be 1x1 with a {by(sides)} kernel"
    return None


@rule("conv.dilation", CONVOLUTIONS, fix="spread the kernel with zeros instead")
def dilation(node: Node) -> str | None:
    """There is no dilation."""
    return None if on.dilation(node) == (1, 1) else f"dilation is {by(on.dilation(node))}, and must be 1x1"


@rule("dense.input", "FULLY_CONNECTED", fix="flatten the input, or use a 1x1 convolution")
def dense_input(node: Node) -> str | None:
    """The input is 1x1xC."""
    shape, channels = node.inputs[0].shape, on.weights(node).shape[-1]
    if math.prod(shape) == shape[-1] == channels:
        return None
    return f"the input is {by(shape)}, and must be 1x{channels}"


@rule("binary.broadcast", "ADD MUL", fix="broadcast with a depthwise convolution")
def no_broadcast(node: Node) -> str | None:
    """Both inputs have the same shape."""
    a, b = (tensor.shape for tensor in node.inputs)
    alike = on.as_4d(a) == on.as_4d(b)
    return None if alike else f"the inputs are {by(a)} and {by(b)}, and must have one shape"


@rule("pool.average", "AVERAGE_POOL_2D", fix="use a depthwise convolution with equal weights")
def average_pool(node: Node) -> str | None:
    """It is 3x3 with stride 1 and SAME padding, or covers a whole 7x7 or 8x8 map."""
    window, sides = on.kernel(node), node.inputs[0].shape[1:3]
    if window == sides and window in ((7, 7), (8, 8)) and not on.is_padded(node):
        return None
    if (window, tuple(node.attrs["stride"]), node.attrs["padding"]) == ((3, 3), (1, 1), "SAME"):
        # Each of 8 banks holds a kernel of 4 KiB, and one or two planes of the input and of the output.
        room = (SRAM // 8 - 4096) // (4 if node.inputs[0].shape[3] > 8 else 2)
        return at_most("height times width", math.prod(-(-side // 8) * 8 for side in sides), room)
    found = f"{by(window)} with stride {by(node.attrs['stride'])} and {node.attrs['padding']} on {by(sides)}"
    return f"the window is {found}, and must be 3x3 with stride 1x1 and SAME, or a whole 7x7 or 8x8 map"


@rule("mean.map", "MEAN", fix="use a depthwise convolution")
def mean(node: Node) -> str | None:
    """It is over the height and width of a 7x7 or 8x8 map."""
    shape, axes = node.inputs[0].shape, on.reduced_axes(node)
    if len(shape) == 4 and axes == [1, 2] and shape[1:3] in ((7, 7), (8, 8)):
        return None
    return f"it is over axes {axes} of {by(shape)}, and must be over axes [1, 2] of a 7x7 or 8x8 map"


def max_pool(current: bool) -> Rule:
    windows, widest = ((1, 2, 3), 417) if current else ((2, 3), 481)
    choices = on.either(f"{side}x{side}" for side in windows)

    def predicate(node: Node) -> str | None:
        window, found, sides = on.kernel(node), tuple(node.attrs["stride"]), node.inputs[0].shape[1:3]
        if window[0] > sides[0] or window[1] > sides[1]:
            return f"the window is {by(window)}, and must be at most the input's {by(sides)}"
        if found == (1, 1) and current:
            return at_most("the window's longer side", max(window), 17 if on.is_padded(node) else 9)
        if found != (2, 2):
            return f"stride is {by(found)}, and must be {'1x1 or 2x2' if current else '2x2'}"
        if window[0] != window[1] or window[0] not in windows:
            return f"the window is {by(window)}, and must be {choices} with stride 2"
        padded = node.attrs["padding"] == "SAME"
        if window == (2, 2) and padded and sides[0] % 2 != sides[1] % 2:
            return f"the input is {by(sides)}, and its sides must be both even or both odd"
        parity = {(2, False): 0, (3, False): 1, (3, True): 0}.get((window[0], padded))
        if parity is not None and any(side % 2 != parity for side in sides):
            return f"the input is {by(sides)}, and its sides must be {'odd' if parity else 'even'} for this window"
        return at_most("the input's width", sides[1], widest) if window == (3, 3) else None

    rest = (
        "With stride 1 its sides are at most 9, or 17 with SAME." if current else "There is no other stride."
    )
    sentence = (
        f"With stride 2 the window is {choices}. 2x2 needs even sides, or two odd ones with SAME. "
        f"3x3 needs odd sides with VALID, even ones with SAME, and a width up to {widest}. {rest}"
    )
    return Rule("pool.max", "MAX_POOL_2D", sentence, predicate, "pool 2x2 with stride 2, on even sides")


@rule("leaky-relu.slope", "LEAKY_RELU", fix="use such a slope, or ReLU")
def slope(node: Node) -> str | None:
    """The slope is between 0 and 1, exclusive."""
    alpha = node.attrs["alpha"]
    return None if 0 < alpha < 1 else f"the slope is {alpha:g}, and must be above 0 and below 1"


@rule("pieces", "CONCATENATION SPLIT SPLIT_V", fix="use multiples of 16 channels")
def pieces(node: Node) -> str | None:
    """The axis is not the batch, and pieces of the channels are multiples of 16."""
    parts: Sequence[Tensor] = node.inputs if node.op == "CONCATENATION" else node.outputs
    whole = node.output if node.op == "CONCATENATION" else on.main_input(node)
    given = on.axis_of(node)
    axis = given % len(whole.shape)
    if len(whole.shape) < 4 and parts[0].shape[0] != 1:
        axis += 1  # The driver puts a batch of 1 in front.
    if axis == 0:
        return "the axis is 0, the batch, and must be 1, 2 or 3"
    sizes = [part.shape[given] for part in parts]
    if axis == 3 and any(size % 16 for size in sizes):
        return f"the pieces have {', '.join(map(str, sizes))} channels, and each must have a multiple of 16"
    return None


@rule("resize.factor", RESIZES, fix="resize by 2 several times")
def resize_factor(node: Node) -> str | None:
    """Each side grows from n to 2n or 2n-1."""
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    if all(new in (2 * old, 2 * old - 1) for old, new in zip(before, after, strict=True)):
        return None
    return f"it resizes {by(before)} to {by(after)}, and must take each side from n to 2n or 2n-1"


@rule("pad", "PAD", fix="pad in several steps")
def pad(node: Node) -> str | None:
    """Only height and width are padded, by up to 7 a side."""
    if complaint := on.all_constant(node.inputs[1:]):
        return complaint
    amounts = np.reshape(on.integers(node.inputs[1]), (-1, 2))
    if amounts[0].any() or amounts[3:].any():
        return f"the padding is {amounts.tolist()}, and must be 0 but on height and width"
    return at_most("the padding of a side", amounts.max(), 7)


@rule("depth-to-space.block", "DEPTH_TO_SPACE", fix="use a block size of 2 several times")
def block(node: Node) -> str | None:
    """The block size is 2."""
    size = node.attrs["block_size"]
    return None if size == 2 else f"the block size is {size}, and must be 2"


@rule("transpose", "TRANSPOSE", fix="keep the data in NHWC")
def transpose(node: Node) -> str | None:
    """The batch stays first, and the tensor fits the SRAM."""
    order, (_, height, width, channels) = on.integers(node.inputs[1]), nhwc(node.inputs[0].shape)[:4]
    if order[0] != 0:
        return f"the permutation is {order}, and must start with 0"
    stored = -(-height // 8) * -(-width // 8) * -(-channels // 16) * 1024
    if order == sorted(order):
        return None
    copies = 1 if order in ([0, 2, 3, 1], [0, 3, 1, 2]) else 2
    return at_most("the SRAM that it needs", copies * stored, SRAM)


@rule("reshape.dimensions", "RESHAPE", fix="spell out the new shape")
def reshape_dimensions(node: Node) -> str | None:
    """No dimension is below -1."""
    given = on.operand(node, 1)
    sizes = on.integers(given) if given and given.data is not None else node.attrs["new_shape"] or ()
    lowest = min((*sizes, *node.output.shape), default=1)
    return f"a dimension of the new shape is {lowest}, and must be at least -1" if lowest < -1 else None


_COMMON = (
    batch,
    general.rank_4,
    general.static_shapes,
    depth,
    general.consistent,
    general.activation_rule(),
    has_scales,
    general.per_tensor,
    general.same_format_rule(
        CLAMPS | POOLS | RESHAPES | names("MEAN PAD TRANSPOSE DEPTH_TO_SPACE SPLIT SPLIT_V"),
        needs_scales=lambda node: node.op in _RESCALE_ELSEWHERE,
    ),
    fixed_scale,
    requantize,
    general.constant_weights,
    weight_types,
    kernel,
    stride,
    dilation,
    general.one_group,
    general.depth_multiplier,
    general.transposed_by_two,
    dense_input,
    no_broadcast,
    average_pool,
    slope,
    pieces,
    resize_factor,
    block,
)


def _target(
    name: str, operators: frozenset[str], per_tensor: frozenset[str], ratio: int, types: Rule, *rules: Rule
) -> Target:
    limits = {**dict.fromkeys(WEIGHTED, float(ratio)), "QUANTIZE": 128.0}
    return Target(
        name,
        operators,
        (types, *_COMMON, overall_scale(ratio), general.one_weight_scale(per_tensor), *rules),
        scales=ScalePolicy(per_tensor, _FIXED, _RESCALE_ELSEWHERE, limits),
        toolchain=Toolchain(fusions=(general.float_islands,)),
    )


TARGETS = (
    _target(
        "ethos-n78",
        OPERATORS,
        frozenset({"FULLY_CONNECTED"}),
        65536,
        general.types_rule("type", None, "uint8 int8"),
        max_pool(current=True),
        mean,
        pad,
        transpose,
    ),
    _target(
        "ethos-n-2020",
        OPERATORS_2020,
        WEIGHTED,
        1,
        general.types_rule("type", None, "uint8 int32", 'trace with activations="uint8"'),
        max_pool(current=False),
        reshape_dimensions,
    ),
)
