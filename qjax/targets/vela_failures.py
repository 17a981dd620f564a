"""Forms that Vela 5.2 does not leave to the CPU: it stops, and compiles no part of the model."""

import math
from collections.abc import Callable, Collection

import numpy as np

from ..graph import Node
from . import operands as on
from .definition import Predicate, Rule
from .operands import CLAMPS, POOLS, RESHAPES, RESIZES, WEIGHTED, at_most, by

_WAY_OUT = " (Vela fails on a model that has this)"


def failure(
    id: str,
    ops: Collection[str] | None,
    sentence: str,
    fix: str,
    needs_scales: bool | Callable[[Node], bool] = False,
) -> Callable[[Predicate], Rule]:
    return lambda predicate: Rule(
        id, ops, f"{sentence} Otherwise Vela fails.", predicate, fix + _WAY_OUT, needs_scales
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


@failure("vela.depth", WEIGHTED | {"MEAN"}, "The input is at most 65536 deep.", "split the channels in two")
def depth(node: Node) -> str | None:
    dense = node.op == "FULLY_CONNECTED"
    return at_most("the input's depth", (on.weights(node) if dense else on.main_input(node)).shape[-1], 2**16)


@failure("vela.mean-rank", "MEAN", "The rank is at most 4.", "merge axes with a reshape")
def mean_rank(node: Node) -> str | None:
    return at_most("the rank", len(node.inputs[0].shape), 4)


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
    "CONV_2D TRANSPOSE_CONV",
    "The weights of a grouped or transposed convolution are constants.",
    "use weights that are parameters",
)
def grouped_weights(node: Node) -> str | None:
    plain = node.op == "CONV_2D" and node.inputs[0].shape[-1] == on.weights(node).shape[-1]
    return None if plain else on.all_constant([on.weights(node)])


_NARROW = (
    POOLS
    | RESIZES
    | CLAMPS
    | WEIGHTED
    | {"BATCH_MATMUL", "LEAKY_RELU", "PRELU", "LOGISTIC", "TANH", "SOFTMAX"}
)


@failure(
    "vela.wide",
    None,
    "Pools, resizes, products of matrices and activations, fused ones too, take 8 or 16 bits.",
    "give this layer int8 or int16 activations",
)
def wide(node: Node) -> str | None:
    fused = node.attrs.get("activation", "NONE") != "NONE"
    candidates = on.feature_inputs(node) * (node.op in _NARROW) + [*node.outputs] * fused
    return on.type_among((t for t in candidates if t.dtype.kind != "f"), "int8 uint8 int16")


@failure("vela.quantize", "QUANTIZE", "An int32 input has a scale.", "give it a scale")
def quantize(node: Node) -> str | None:
    x = node.inputs[0]
    return f"{x.name} has no scale, and must have one" if x.dtype == np.int32 and x.scale is None else None


@failure("vela.arg-max", "ARG_MAX", "An int64 result needs an axis of at most 32768.", "ask for int32")
def long_arg_max(node: Node) -> str | None:
    shape, (axis,) = node.inputs[0].shape, on.reduced_axes(node)
    if node.output.dtype == np.int64 and shape[axis] > 2**15:
        return f"the input is {by(shape)}, and axis {axis} must have at most 32768 elements"
    return None


COMMON = (eight_bits, reshape_scale, depth, mean_rank, prelu)
U55 = (constant_weights, batch)
U85 = (grouped_weights, wide, quantize, long_arg_max)
