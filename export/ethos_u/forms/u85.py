"""Exact forms for what Vela gets wrong only on an Ethos-U85."""

import dataclasses
import functools

import numpy as np

from qjax.fixedpoint.rounding import rescale
from qjax.fixedpoint.scales import quantize_multiplier
from qjax.graph import Node, Tensor
from qjax.targets.ethos_u import matching_scales
from qjax.targets.ethos_u.u85_deviations import COMPARISONS, orders_stored_integers
from qjax.targets.legalize.rewrites import Rewriter
from qjax.targets.legalize.rewrites.builder import Result
from qjax.targets.rules import operands as on

from ..copies import JUST_ABOVE_ONE, relabelled
from .registry import form

_INT32 = np.dtype(np.int32)
_COMPARED_AS_STORED = 2.0**-8
"""The scale at which a comparison leaves its operands as they are."""


def _times(b: Rewriter, x: Tensor, multipliers: np.ndarray, shift: int, like: Tensor) -> Tensor:
    """int32 values, rescaled by Q31 multipliers as TFLM rescales, in the format of `like`.

    The NPU only shifts a product of int32, by 30 bits more than its scales say. Vela's softmax relies on that.
    """
    scale = 2.0 ** (shift - 1) * like.scale / x.scale
    return b.binary("MUL", x, b.constant(multipliers, _INT32, scale), like=like)


@form("narrow-bias", on.WEIGHTED, "its sums in int32, and a product with its multiplier", for_vela_only=True)
def sums_then_product(b: Rewriter, node: Node) -> Result:
    x, weights, bias, y = on.main_input(node), on.weights(node), on.bias(node), node.output
    if y.zero_point:
        return None
    unscaled = dataclasses.replace(weights, scale=y.scale / x.scale * JUST_ABOVE_ONE)
    operands = [unscaled if t is weights else t for t in node.inputs if t and t is not bias]
    operands.append(b.constant(np.zeros(y.shape[-1]) if bias is None else bias.data, np.int64, y.scale))
    attrs = {
        name: value for name, value in node.attrs.items() if name not in ("activation", "quantized_bias_type")
    }
    sums = b.op(node.op, operands, y.shape, like=Tensor("", (), _INT32, y.scale), **attrs)
    ratios = matching_scales.tflm_ratio(np.asarray(x.scale), np.asarray(weights.scale), np.asarray(y.scale))
    multipliers, shifts = quantize_multiplier(np.broadcast_to(ratios, y.shape[-1:]))
    # A product has one shift for all channels, so each shift gets a product that is 0 in the other channels.
    first, *others = (
        _times(b, sums, np.where(shifts == shift, multipliers, 0), shift, y)
        for shift in np.unique(shifts).tolist()
    )
    total = functools.reduce(functools.partial(b.binary, "ADD"), others, first)
    last = b.nodes[-1]
    b.nodes[-1] = dataclasses.replace(last, attrs={**last.attrs, "activation": node.attrs["activation"]})
    return total


@form("comparison", COMPARISONS, "the same on operands that are rescaled first", for_vela_only=True)
def compare_rescaled(b: Rewriter, node: Node) -> Result:
    wide = Tensor("", (), _INT32, _COMPARED_AS_STORED)

    def compared(x: Tensor) -> Tensor:
        if orders_stored_integers(node):
            return relabelled(b, x, _COMPARED_AS_STORED)
        multiplier, shift = quantize_multiplier(np.float64(x.scale))
        if x.data is not None:
            return b.constant(
                rescale((x.data.astype(_INT32) - x.zero_point) << 8, multiplier, shift), _INT32, wide.scale
            )
        shifted = b.op("QUANTIZE", [relabelled(b, x, 1.0)], x.shape, like=wide)
        return _times(b, shifted, np.reshape(multiplier, 1), int(shift), wide)

    return b.again([compared(x) for x in node.inputs], node.output.shape)


@form("short-kernel", "TRANSPOSE_CONV", "the same with a kernel that is padded to the stride")
def kernel_of_a_stride(b: Rewriter, node: Node) -> Result:
    shape, weights, *others = node.inputs
    if weights.data is None:
        return None
    sides = zip(node.attrs["stride"], on.kernel(node), strict=True)
    pads = [(0, 0), *((0, max(step - size, 0)) for step, size in sides), (0, 0)]
    data = np.pad(weights.data, pads, constant_values=np.ravel(weights.zero_point)[0])
    padded = dataclasses.replace(weights, shape=data.shape, data=data, shape_signature=None)
    return b.again((shape, padded, *others), node.output.shape)


@form("wide-scales wide-clamp", "ADD SUB MUL DIV", "the same without a scale, and with its activation apart")
def plain_int32(b: Rewriter, node: Node) -> Result:
    """Vela scales nothing if one of the three tensors has no scale."""
    result, attrs = node.output, {**node.attrs, "activation": "NONE"}
    if node.op == "DIV" and result.scale is not None:
        return None
    y = b.op(node.op, node.inputs, result.shape, like=Tensor("", (), _INT32), **attrs)
    for op, bound in zip(("MAXIMUM", "MINIMUM"), node.call("tflm").activation, strict=True):
        if np.isfinite(bound):
            y = b.binary(op, y, b.integers([bound]), like=y)
    return y if result.scale is None else b.op("CAST", [y], y.shape)
