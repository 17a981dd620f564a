"""Warnings about multipliers and tables that Vela 5.2 rounds otherwise than TFLM.

Each predicate restates Vela's arithmetic, and complains only where some input then gives another integer.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from ...core.operator import Call
from ...errors import QjaxError
from ...fixedpoint.scales import quantize_multiplier, round_half_away, single
from ...graph import Node, Tensor
from ...typing import Array
from ..rules import operands as on
from ..rules.rule import rule
from .matching_scales import tflm_ratio, vela_product_ratio, vela_weighted_ratio

RARELY = "a few results can differ from TFLM's by 1"
_MOVE_A_SCALE = "change the last bits of one scale, as `qjax.trace` does wherever a scale is free to move"
_TIE_MARGIN = 1e-3
"""In steps: several times the error of the runtimes' float32 and fixed-point functions."""


def _call(node: Node, **attrs: object) -> Call:
    inputs = tuple(None if tensor is None else tensor.spec for tensor in node.inputs)
    return Call({**node.attrs, **attrs}, inputs, tuple(tensor.spec for tensor in node.outputs))


def is_scaled(node: Node) -> bool:
    return all(t.scale is not None and t.dtype.itemsize < 4 for t in on.feature_maps(node))


def _values(tensor: Tensor) -> np.ndarray:
    """All that a tensor can hold."""
    if tensor.data is not None:
        return np.unique(tensor.data).astype(np.int64)
    return np.arange(tensor.spec.limits[0], tensor.spec.limits[1] + 1)


def all_steps(tensor: Tensor) -> np.ndarray:
    return _values(tensor) - tensor.zero_point


def _rescaled(node: Node, steps: np.ndarray, ratio: Array | float, twice: bool = True) -> np.ndarray:
    """The node's results for `steps * ratio`, rounded twice or once."""
    multiplier, shift = map(int, quantize_multiplier(ratio))
    product, shift = steps * multiplier, max(31 - shift, 1)
    if twice and shift > 31:
        product = product + np.where(product < 0, -(2**30), 2**30)
    rounded = (product + (1 << (shift - 1))) >> shift
    return np.clip(rounded + node.output.zero_point, *_call(node).bounds())


def _differ(
    node: Node, steps: np.ndarray, vela: Array | float, tflm: Array | float, twice: bool = True
) -> bool:
    return not np.array_equal(_rescaled(node, steps, vela, twice), _rescaled(node, steps, tflm))


def _critical(node: Node, ratio: Array | float, largest: float) -> np.ndarray:
    """The accumulators, up to `largest` in size, on either side of each step of the result."""
    multiplier, shift = map(int, quantize_multiplier(ratio))
    levels = np.arange(1, 2 ** (8 * node.output.dtype.itemsize))
    first_rounding = 2**30 if shift < 0 else 0
    edges = ((levels - 0.5) * 2.0 ** (31 - shift) - first_rounding) / max(multiplier, 1)
    near = (edges[edges <= min(largest, 2**31)].astype(np.int64)[:, None] + np.arange(-1, 3)).ravel()
    return np.concatenate([near, -near])


def _reference(node: Node, *operands: np.ndarray, **attrs: object) -> np.ndarray | None:
    """What the runtimes give, if they run the node at all."""
    try:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.asarray(node.operator.evaluate(_call(node, **attrs), *operands)[0], np.int64)
    except QjaxError:
        return None


def _largest_difference(vela: np.ndarray, reference: np.ndarray | None) -> str | None:
    if reference is None or np.array_equal(vela, reference):
        return None
    count, largest = np.count_nonzero(vela != reference), np.abs(vela - reference).max()
    return f"Vela's result differs from the runtime's for {count} of {vela.size} values, by up to {largest:g}"


def product_differs(node: Node, first_scale: float, second_scale: float) -> bool:
    """Whether a MUL or a PRELU can give other integers than TFLM's, if Vela is told these operands' scales."""
    first, second = node.inputs
    steps, factors = all_steps(first), all_steps(second)
    steps = steps[steps < 0] if node.op == "PRELU" else steps
    tflm = tflm_ratio(first.scale, second.scale, node.output.scale)
    if steps.size * factors.size <= 2**18:
        products = np.outer(steps, factors)
    else:
        products = _critical(node, tflm, np.abs(steps).max() * np.abs(factors).max())
    return _differ(node, products, vela_product_ratio(first_scale, second_scale, node.output.scale), tflm)


@rule("differs.multiplier", on.CLAMPS | {"MUL", "LEAKY_RELU", "PRELU"}, fix=_MOVE_A_SCALE, needs_scales=True)
def multiplier(node: Node) -> str | None:
    """Vela works out the multiplier of MUL, and of a ReLU that rescales, in float32."""
    if not is_scaled(node):
        return None
    x, scale = node.inputs[0], node.output.scale
    steps = all_steps(x)

    def differs(steps: np.ndarray, factor: float) -> bool:
        scales = x.scale, factor, scale
        return _differ(node, steps, vela_product_ratio(*scales), tflm_ratio(*scales))

    if node.op == "MUL":
        found = product_differs(node, x.scale, node.inputs[1].scale)
    elif node.op == "PRELU":
        found = differs(steps[steps > 0], 1.0) or product_differs(node, x.scale, node.inputs[1].scale)
    elif node.op == "LEAKY_RELU":
        alpha = float(np.float32(node.attrs["alpha"]))
        is_native = x.dtype == np.int16 and on.same_format(x, node.output)  # the NPU takes alpha itself
        found = differs(steps[steps > 0], 1.0) or (
            alpha > 0 and not is_native and differs(steps[steps < 0], alpha)
        )
    else:
        low, high = node.operator.bounds
        found = differs(steps[(steps * x.scale >= low) & (steps * x.scale <= high)], 1.0)
    return f"Vela rounds its multiplier to float32, so {RARELY}" if found else None


def _has_one_weight_scale(node: Node) -> bool:
    dtype = on.main_input(node).dtype
    if dtype == np.uint8:
        return True
    return node.op not in on.CONVOLUTIONS and np.size(on.weights(node).scale) == 1


@rule(
    "differs.weight-scale",
    on.WEIGHTED | {"BATCH_MATMUL"},
    fix=_MOVE_A_SCALE,
    needs_scales=_has_one_weight_scale,
)
def weight_scale(node: Node) -> str | None:
    """For uint8, and for a matrix with one scale, Vela multiplies the input's and the weights' scales in
    float32.
    """
    x, weights, bias = on.main_input(node), on.weights(node), on.bias(node)
    if not (is_scaled(node) and _has_one_weight_scale(node)) or np.ndim(weights.scale):
        return None
    scales = x.scale, weights.scale, node.output.scale
    vela, tflm = vela_weighted_ratio(*scales), tflm_ratio(*scales)
    if x.dtype == np.int16 and (bias is None or bias.dtype == np.int64):  # only 16 bits of it are used
        found = len({(int(quantize_multiplier(ratio)[0]) + 2**15) >> 16 for ratio in (vela, tflm)}) > 1
    else:
        found = _differ(node, _critical(node, tflm, _largest_accumulator(node)), vela, tflm)
    return f"Vela rounds input scale x weight scale to float32, so {RARELY}" if found else None


def _largest_accumulator(node: Node) -> float:
    weights, bias = on.weights(node), on.bias(node)
    if weights.data is None or node.op == "BATCH_MATMUL":
        return math.inf
    sizes = np.abs(weights.data.astype(np.int32) - weights.zero_point)
    channels = np.moveaxis(sizes, -1 if node.op == "DEPTHWISE_CONV_2D" else 0, 0)
    products = channels.reshape(len(channels), -1).sum(1) * np.abs(all_steps(on.main_input(node))).max()
    return float(np.max(products + (0 if bias is None or bias.data is None else np.abs(bias.data.ravel()))))


def _gelu(node: Node, x: np.ndarray) -> np.ndarray:
    if node.attrs["approximate"]:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (single(0.044715) * x**3 + x)))
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


_TABLES: dict[str, Callable[[Node, np.ndarray], Array]] = {
    "LOGISTIC": lambda node, x: np.where(np.abs(x) < 8, 1 / (1 + np.exp(-x)), x > 0),
    "TANH": lambda node, x: np.tanh(x),
    "ELU": lambda node, x: np.where(x > 0, x, np.exp(x) - 1),
    "GELU": _gelu,
    "EXP": lambda node, x: single(np.exp(single(x))),
    "LOG": lambda node, x: single(
        np.where(x > 0, np.log(single(x)), all_steps(node.output)[0] * node.output.scale)
    ),
}


def unrounded_table(node: Node, input_scale: float) -> np.ndarray:
    """The result for each 8-bit input as Vela works it out, in steps, if it is told this scale."""
    with np.errstate(all="ignore"):
        real = _TABLES[node.op](node, all_steps(node.inputs[0]) * input_scale)
        return node.output.zero_point + np.asarray(real) / node.output.scale


def vela_table(node: Node, input_scale: float) -> np.ndarray:
    exact = unrounded_table(node, input_scale)
    with np.errstate(all="ignore"):
        # Vela converts to int32 before it clamps.
        return np.clip(np.where(exact < 2**31, round_half_away(exact), -math.inf), *node.output.spec.limits)


def runtime_table(node: Node) -> np.ndarray | None:
    x = node.inputs[0]
    return _reference(node, _values(x).astype(x.dtype))


def ignores_output_format(node: Node) -> bool:
    """TFLM's tanh gives its usual integers, whatever the file says that they stand for."""
    result = node.output
    return node.op == "TANH" and (result.scale, result.zero_point) != (2**-7, result.spec.limits[0] + 128)


@rule(
    "differs.table",
    _TABLES.keys(),
    fix="change the input's scale a little",
    needs_scales=lambda node: node.inputs[0].dtype.itemsize == 1,
)
def table(node: Node) -> str | None:
    """Vela fills the table of an 8-bit function in float64, and the runtimes in float32 or fixed point."""
    x, result = node.inputs[0], node.output
    if not is_scaled(node) or x.dtype.itemsize > 1:
        return None
    exact = unrounded_table(node, x.scale)
    with np.errstate(all="ignore"):
        near_tie = np.abs(exact % 1 - 0.5) < _TIE_MARGIN
    low, high = result.spec.limits
    in_doubt = (exact >= 2**31) | (near_tie & (low < exact) & (exact < high))
    if not (ignores_output_format(node) or in_doubt.any()):
        return None  # which spares compiling the runtime's kernel
    return _largest_difference(vela_table(node, x.scale), runtime_table(node))


@rule(
    "differs.negative-slope",
    "LEAKY_RELU",
    fix="use a slope that is not negative",
    needs_scales=lambda node: node.attrs["alpha"] < 0,
)
def negative_slope(node: Node) -> str | None:
    """With a negative slope, Vela rounds ties up and the runtimes round them down."""
    x, alpha = node.inputs[0], float(np.float32(node.attrs["alpha"]))
    if alpha >= 0 or not is_scaled(node):
        return None
    below = _values(x)[all_steps(x) < 0]
    ratio = (tflm_ratio if alpha == -1 else vela_product_ratio)(x.scale, -alpha, node.output.scale)
    vela = _rescaled(node, x.zero_point - below, ratio)
    return _largest_difference(vela, _reference(node, below.astype(x.dtype)))


@rule("differs.sum-rounding", "SUM", fix="take the mean instead", needs_scales=True)
def sum_rounding(node: Node) -> str | None:
    """Where a sum is scaled down by more than 2, Vela rounds once and TFLM twice."""
    x = node.inputs[0]
    if not is_scaled(node):
        return None
    ratio, largest = x.scale / node.output.scale, np.abs(all_steps(x)).max() * x.size / node.output.size
    if not _differ(node, _critical(node, ratio, largest), ratio, ratio, twice=False):
        return None
    return "Vela rounds the scaled sum once and TFLM twice, so up to a quarter of the results differ by 1"


def uint8_concatenation(node: Node, x: Tensor) -> str | None:
    """LiteRT converts the pieces of this one type too, but in float32."""
    alone = Node(node.op, (x,), node.outputs, node.attrs)
    vela = _rescaled(node, all_steps(x), x.scale / node.output.scale, twice=False)
    return _largest_difference(vela, _reference(alone, _values(x).astype(x.dtype), axis=0))
