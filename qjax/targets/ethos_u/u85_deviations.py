"""The warnings for an Ethos-U85: those of `deviations` that its stream shares with the U55's, and its own."""

import numpy as np

from ...graph import Node
from ...ops.accumulate import has_wide_accumulator
from ...ops.layout import nearest_sources
from ..rules import operands as on
from ..rules.rule import Rule, rule
from . import deviations

_ON_A_BOARD = "confirm the results on a board"


@rule("assumed.division", "AVERAGE_POOL_2D DIV", fix=_ON_A_BOARD)
def division(node: Node) -> str | None:
    """An average pool up to 8x8, and a division of int32, leave their rounding to the silicon."""
    if node.op == "DIV":
        divides = node.output.scale is None
    else:
        divides = 1 < max(on.kernel(node)) <= 8 and not on.strides_beyond(node, 3)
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
    ignored_centres,
)


def deviations_of(accelerator: str | None) -> tuple[Rule, ...]:
    """Those of any NPU that Vela compiles for."""
    return DEVIATIONS if accelerator and accelerator.startswith("ethos-u85") else deviations.DEVIATIONS
