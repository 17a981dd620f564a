"""Ethos-U85, as Vela 5.2 compiles for it."""

import dataclasses
from collections.abc import Iterator

from ...core.operator import Family
from ...graph import Graph, Node
from ...ops.registry import names_in
from ..definition import Target
from ..rules import general
from ..rules import operands as on
from ..rules.operands import LSTM, RESIZES, at_most, by
from ..rules.rule import rule
from . import common, deviations, u85_deviations, vela, vela_failures

OPERATORS = (
    common.OPERATORS
    | names_in(Family.COMPARISON)
    | {"CAST", "DIV", "GATHER", "SCATTER_ND", "SELECT", "SELECT_V2", "READ_VARIABLE", "ASSIGN_VARIABLE"}
    | {"LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "REDUCE_ALL", "REDUCE_ANY"}
)


@rule("zero-point", None, fix="quantize 16-bit activations symmetrically")
def zero_points(node: Node) -> str | None:
    """A zero point fits 8 bits, and is 0 for a wider input."""
    if node.op in RESIZES | {"AVERAGE_POOL_2D", "DIV", LSTM}:
        return None
    for tensor in on.feature_maps(node):
        low, high = (0, 255) if tensor.dtype.kind != "i" else (-128, 127)
        if tensor not in node.outputs and tensor.dtype.name not in ("int8", "uint8"):
            low = high = 0
        if isinstance(tensor.zero_point, int) and not low <= tensor.zero_point <= high:
            wanted = f"{low} to {high}" if high else "0"
            return f"{tensor.name} has zero point {tensor.zero_point}, and must have {wanted}"
    return None


@rule("resize.factor", RESIZES, fix="resize by a power of two")
def resize_factor(node: Node) -> str | None:
    """A side grows by at most 2048 (1024 with half-pixel centres), and by a power of two if bilinear. Corners
    are not aligned together with half-pixel centres.
    """
    before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
    bilinear, aligned = node.op == "RESIZE_BILINEAR", node.attrs.get("align_corners", False)
    centred = node.attrs.get("half_pixel_centers", False) or not (bilinear or aligned)
    if aligned and centred:
        return "align_corners and half_pixel_centers are both set, and at most one must be"
    for old, new in zip(before, after, strict=True):
        old, new = (old - 1, new - 1) if aligned and old > 1 else (old, new)
        if not new or (bilinear and before != (1, 1) and (new % old or (new // old).bit_count() != 1)):
            wanted = "a power of two" if bilinear else "more than 0"
            return f"it resizes {by(before)} to {by(after)}, and must scale each side by {wanted}"
        if complaint := at_most("the factor", new // old, 1024 if centred else 2048):
            return complaint
    return None


@rule("gather.axis", "GATHER", fix="move the gathered axis to the front")
def gather_axis(node: Node) -> str | None:
    """The axis equals `batch_dims`."""
    axis, batch_dims = node.attrs.get("axis", 0) % len(node.inputs[0].shape), node.attrs.get("batch_dims", 0)
    return None if axis == batch_dims else f"the axis is {axis}, and must equal batch_dims, {batch_dims}"


@rule("scatter.indices", "SCATTER_ND", fix="concatenate the pieces instead")
def scatter_indices(node: Node) -> str | None:
    """The shape and the indices are constants, and the indices are distinct and address one axis."""
    indices = node.inputs[0]
    return (
        on.all_constant(node.inputs[::2])
        or at_most("the depth of an index", indices.shape[-1], 1)
        or at_most("the number of repeated indices", indices.size - len(set(on.integers(indices))), 0)
    )


def variables(graph: Graph) -> Iterator[tuple[list[Node], list[Node]]]:
    """A variable's handle disappears if the NPU does all its reading and writing."""
    for node in graph.nodes:
        if node.op == "VAR_HANDLE":
            yield [node], graph.consumers[node.output]


RULES = (
    general.types_rule("type", None, "int8 uint8 int16 int32 int64 bool", general.QUANTIZE_IT),
    zero_points,
    *common.RULES,
    common.weight_sum(127 << 16, 127 << 24),
    common.bias_range(48),
    resize_factor,
    gather_axis,
    scatter_indices,
    *vela_failures.U85,
)
_AVOIDED = (
    *(each for each in common.INEXACT if each is not deviations.depth_multiplier),
    u85_deviations.quotient,
)


def _for_version_1(target: Target) -> Target:
    """It avoided what the U55 does, and no more."""
    avoided = [each for each in target.avoid if each.id != u85_deviations.quotient.id]
    return target.replace(avoid=(*avoided, deviations.depth_multiplier), inexact_types=vela.INEXACT_TYPES)


TARGETS = tuple(
    Target(
        f"ethos-u85-{macs}",
        OPERATORS,
        RULES,
        warnings=vela.as_warnings(u85_deviations.DEVIATIONS),
        avoid=_AVOIDED,
        toolchain=dataclasses.replace(
            vela.toolchain(f"ethos-u85-{macs}", ("--disable-chaining", "--disable-cascading"), variables),
            inexact_types=tuple(each for each in vela.INEXACT_TYPES if each != ("TRANSPOSE", "uint8")),
        ),
        for_version_1=_for_version_1,
    )
    for macs in (128, 256, 512, 1024, 2048)
)
