"""Scales for which Vela and TFLM arrive at the same multiplier.

Vela combines some scales in float32, and TFLM in float64. About one float32 scale in two hundred gives the same
Q31 multiplier both ways, so there is nearly always one just above the scale that is wanted.

Like those of `fixedpoint.scales`, these functions take NumPy values, or JAX values with 64-bit types on, and
give the same bits for both. They have no gradient.
"""

from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike

from ...fixedpoint.scales import divide, double, namespace, quantize_multiplier, single
from ...graph import Node
from ...typing import Array
from ..rules.operands import WEIGHTED
from ..toolchain import MovedScale, ScaleMatching

# Steps to the next float32, uneven so that no ratio of scales keeps time with them. The first 4,096 stay within
# 0.2%. The rest go up to a factor of two, for the one product in ten that float32 rounds too far for those.
_COUNT = np.arange(4096, dtype=np.int32)
_STEPS = np.concatenate([4 * _COUNT + _COUNT**2 // 3 % 4, 16384 + 2040 * _COUNT + _COUNT**2 % 251])


def vela_product_ratio(first: ArrayLike, second: ArrayLike, output: ArrayLike) -> Array:
    """`first * second / output`, as Vela works it out for MUL, RELU, LEAKY_RELU and PRELU."""
    return single(divide(single(double(first) * double(second)), output))


def vela_weighted_ratio(data: ArrayLike, weights: ArrayLike, output: ArrayLike) -> Array:
    """`data * weights / output`, as Vela works it out for uint8, and for a dense layer with one weight scale."""
    return divide(single(double(data) * double(weights)), output)


def tflm_ratio(first: ArrayLike, second: ArrayLike, output: ArrayLike) -> Array:
    return divide(double(first) * double(second), output)


def agreeing_output_scale(first: Array, second: Array, output: Array) -> Array:
    """The scale to use in place of `output` for a MUL. For a RELU, `second` is 1."""
    return _first_agreeing(
        output, lambda s: (vela_product_ratio(first, second, s), tflm_ratio(first, second, s))
    )


def agreeing_weight_scale(data: Array, weights: Array, output: Array) -> Array:
    """The scale to use in place of `weights`, for an operator whose weights have one scale."""
    return _first_agreeing(
        weights, lambda s: (vela_weighted_ratio(data, s, output), tflm_ratio(data, s, output))
    )


def _first_agreeing(scale: Array, ratios: Callable[[Array], tuple[Array, Array]]) -> Array:
    xp = namespace(scale)
    candidates = (xp.asarray(scale, np.float32).reshape(1).view(np.int32) + _STEPS).view(np.float32)
    (ours, our_shift), (theirs, their_shift) = map(quantize_multiplier, ratios(candidates))
    agree = (ours == theirs) & (our_shift == their_shift)
    # JAX lowers argmax after 64-bit types are off again, and then fails on its own int64 index.
    xp = namespace(agree)
    first = xp.where(agree, np.arange(len(_STEPS), dtype=np.int32), len(_STEPS)).min() % len(_STEPS)
    return xp.asarray(candidates)[first].reshape(np.shape(scale))


def _scale_to_move(node: Node, version: int) -> MovedScale | None:
    """Version 1 of `params` matched neither PRELU nor a product of two matrices."""
    dtype = node.outputs[0].dtype
    if node.op == "FULLY_CONNECTED" or (node.op in WEIGHTED and dtype == np.uint8):
        return "weights"
    if node.op == "MUL" or (node.op == "PRELU" and version >= 2):
        return "result"
    if node.op == "BATCH_MATMUL" and dtype == np.int8 and version >= 2:
        return "operand"
    return None


MATCHING = ScaleMatching(("RELU", "LEAKY_RELU"), _scale_to_move, agreeing_output_scale, agreeing_weight_scale)
