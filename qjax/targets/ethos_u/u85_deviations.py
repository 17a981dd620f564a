"""The warnings for an Ethos-U85: those of `deviations` that its stream shares with the U55's, and its own."""

import numpy as np

from ...core.operator import Family
from ...fixedpoint.rounding import rescale
from ...fixedpoint.scales import quantize_multiplier
from ...graph import Node
from ...ops.accumulate import has_wide_accumulator
from ...ops.layout import nearest_sources
from ...ops.registry import names_in
from ...typing import Array
from ..rules import operands as on
from ..rules.rule import Rule, rule
from . import deviations
from .rounding_differences import all_steps

COMPARISONS = names_in(Family.COMPARISON)
_ON_A_BOARD = "confirm the results on a board"


@rule("assumed.division", "AVERAGE_POOL_2D DIV", fix=_ON_A_BOARD)
def division(node: Node) -> str | None:
    """An average pool up to 8x8, and a division of int32, leave their rounding to the silicon."""
    if node.op == "DIV":
        divides = node.output.scale is None
    else:
        divides = 1 < max(on.kernel(node)) <= 8 and (on.is_padded(node) or not on.strides_beyond(node, 3))
    return "the NPU divides by itself; the emulator assumes that it rounds as TFLM does" if divides else None


@rule("assumed.ties", "ARG_MAX", fix=_ON_A_BOARD)
def ties(node: Node) -> str | None:
    """An arg max leaves the choice among equal values to the silicon."""
    return "of equal values, the emulator assumes that the NPU takes the first, as TFLM does"


@rule("differs.narrow-bias", on.WEIGHTED, fix="give this layer an int64 bias")
def narrow_bias(node: Node) -> str | None:
    """With int16 data the NPU takes a multiplier of 15 bits. Vela shortens it only beside an int64 bias."""
    x, bias = on.main_input(node), on.bias(node)
    stated_type = node.attrs.get("quantized_bias_type", 0)
    if x.dtype != np.int16 or has_wide_accumulator(x.spec, None if bias is None else bias.spec, stated_type):
        return None
    if on.weights(node).data is None:
        return None  # Vela makes a product of two matrices of it
    return "with int16 data and an int32 bias, Vela drops the multiplier's top 16 bits, so results are near 0"


@rule(
    "differs.quotient",
    "DIV",
    fix='trace the float model, which gives another form, or pass flags=["--ignore-ops=DIV"] for the CPU',
)
def quotient(node: Node) -> str | None:
    """Vela divides the stored integers, whatever their scales and zero points."""
    if node.output.dtype.itemsize == 4 and node.output.scale is None:
        return None
    return "Vela divides the stored integers and ignores their scales, so the results are wrong"


@rule("differs.wide-clamp", "ADD SUB MUL DIV", fix="take a maximum and a minimum afterwards")
def wide_clamp(node: Node) -> str | None:
    """The NPU's clamp has 16 bits, and Vela uses it for the fused activation of an int32 result too."""
    if node.output.dtype != np.int32 or node.attrs["activation"] == "NONE":
        return None
    return "Vela clamps its int32 results as if they had 16 bits, or fails"


@rule("differs.wide-scales", "ADD SUB MUL", fix="give int32 tensors no scale")
def wide_scales(node: Node) -> str | None:
    """The runtimes ignore the scales of int32 arithmetic. Vela applies a part of them."""
    if node.output.dtype != np.int32 or any(t.scale is None or t.dtype != np.int32 for t in on.tensors(node)):
        return None
    return "Vela scales int32 results down by thousands, where TFLM ignores their scales"


def orders_stored_integers(node: Node) -> bool:
    """LiteRT orders int16 values by their integers, whatever their scales."""
    return node.inputs[0].dtype == np.int16 and node.op not in ("EQUAL", "NOT_EQUAL")


def _outcomes(op: str, first: Array, second: Array) -> np.ndarray:
    """For each value of `first`, the places in the sorted `second` at which the comparison's result changes."""
    below, not_above = np.searchsorted(second, first, "left"), np.searchsorted(second, first, "right")
    if op in ("EQUAL", "NOT_EQUAL"):
        return np.where(below < not_above, [below, not_above], 0)
    return not_above if op in ("LESS", "GREATER_EQUAL") else below


@rule("differs.comparison", COMPARISONS, fix="give both operands a scale of 1/256", needs_scales=True)
def comparison(node: Node) -> str | None:
    """Vela rounds the operands of a comparison to 1/256 once, and the runtimes twice or, for int16, not at all."""
    if any(x.scale is None or x.dtype.itemsize > 2 for x in node.inputs):
        return None
    vela, runtime = [], []
    for x in node.inputs:
        steps, (multiplier, shift) = all_steps(x), quantize_multiplier(np.float64(x.scale))
        vela.append(rescale(steps, multiplier, shift + 8))
        runtime.append(steps if orders_stored_integers(node) else rescale(steps << 8, multiplier, shift))
    if np.array_equal(_outcomes(node.op, *vela), _outcomes(node.op, *runtime)):
        return None
    return "Vela rounds the operands otherwise than the runtime, so nearly equal values can compare otherwise"


@rule("differs.short-kernel", "TRANSPOSE_CONV", fix="use VALID padding, or pad the kernel to the stride")
def short_kernel(node: Node) -> str | None:
    """With SAME padding, Vela centres a kernel that is shorter than the stride, and TFLM does not."""
    gap = max(step - size for size, step in zip(on.kernel(node), node.attrs["stride"], strict=True))
    if node.attrs["padding"] != "SAME" or gap < 2:
        return None
    return f"the kernel is {gap} shorter than the stride, and Vela moves the results by {gap // 2}"


@rule("differs.nearest", "RESIZE_NEAREST_NEIGHBOR", fix="resize with half-pixel centres")
def ignored_centres(node: Node) -> str | None:
    """Unless corners are aligned, Vela resizes with half-pixel centres, whatever the operator says."""
    if node.attrs["align_corners"]:
        return None
    for old, new in zip(node.inputs[0].shape[1:3], node.output.shape[1:3], strict=True):
        centred = (2 * np.arange(new) + 1) * old // (2 * new)
        if not np.array_equal(centred, nearest_sources(old, new, False, node.attrs["half_pixel_centers"])):
            return f"from {old} to {new}, Vela copies other rows or columns than TFLM"
    return None


_ONLY_ON_U55 = (deviations.division, deviations.wide_bias, deviations.transpose, deviations.depth_multiplier)
DEVIATIONS = (
    division,
    ties,
    narrow_bias,
    *(entry for entry in deviations.DEVIATIONS if entry not in _ONLY_ON_U55),
    quotient,
    wide_scales,
    wide_clamp,
    comparison,
    short_kernel,
    ignored_centres,
)


def deviations_of(accelerator: str | None) -> tuple[Rule, ...]:
    """Those of any NPU that Vela compiles for."""
    return DEVIATIONS if accelerator and accelerator.startswith("ethos-u85") else deviations.DEVIATIONS
