"""Warnings about arithmetic that the emulator assumes, or that the command stream does otherwise than TFLM.

Each predicate restates how Vela 5.2 lowers an operator, and complains only where some input then gives another
integer. `docs/emulator.md` has the causes.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from ..definition import Call
from ..errors import QjaxError
from ..fixedpoint.scales import quantize_multiplier, round_half_away, single
from ..graph import Node, Tensor
from ..ops.registry import OPERATORS
from . import operands as on
from .agreement import tflm_ratio, vela_product_ratio, vela_weighted_ratio
from .definition import rule

_RARELY = "a few results can differ from TFLM's by 1"
_TIE_MARGIN = 1e-3
"""In steps: several times the error of the runtimes' float32 and fixed-point functions."""
_SAME_FORMAT = "give the result its input's scale and zero point"


def _call(node: Node, **attrs: object) -> Call:
    specs = tuple(t and t.spec for t in node.inputs), tuple(t.spec for t in node.outputs)
    return Call({**node.attrs, **attrs}, *specs)


def _is_scaled(node: Node) -> bool:
    return all(t.scale is not None and t.dtype.itemsize < 4 for t in on.feature_maps(node))


def _values(tensor: Tensor) -> np.ndarray:
    """All that a tensor can hold."""
    if tensor.data is not None:
        return np.unique(tensor.data).astype(np.int64)
    return np.arange(tensor.spec.limits[0], tensor.spec.limits[1] + 1)


def _steps(tensor: Tensor) -> np.ndarray:
    return _values(tensor) - tensor.zero_point


def _rescaled(node: Node, steps: np.ndarray, ratio: float, twice: bool = True) -> np.ndarray:
    """The node's results for `steps * ratio`, rounded twice or once."""
    multiplier, shift = map(int, quantize_multiplier(ratio))
    product, shift = steps * multiplier, max(31 - shift, 1)
    first_half = np.where(product < 0, -(2**30), 2**30) * (twice and shift > 31)
    rounded = (product + first_half + (1 << shift - 1)) >> shift
    return np.clip(rounded + node.output.zero_point, *_call(node).bounds())


def _differ(node: Node, steps: np.ndarray, vela: float, tflm: float, twice: bool = True) -> bool:
    return not np.array_equal(_rescaled(node, steps, vela, twice), _rescaled(node, steps, tflm))


def _critical(node: Node, ratio: float, reach: float) -> np.ndarray:
    """The accumulators, up to `reach` in size, on either side of each step of the result."""
    multiplier, shift = map(int, quantize_multiplier(ratio))
    levels = np.arange(1, 2 ** (8 * node.output.dtype.itemsize))
    edges = ((levels - 0.5) * 2.0 ** (31 - shift) - 2**30 * (shift < 0)) / max(multiplier, 1)
    near = (edges[edges <= min(reach, 2**31)].astype(np.int64)[:, None] + np.arange(-1, 3)).ravel()
    return np.concatenate([near, -near])


def _reference(node: Node, *operands: np.ndarray, **attrs: object) -> np.ndarray | None:
    """What the runtimes give, if they run the node at all."""
    try:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.asarray(OPERATORS[node.op].evaluate(_call(node, **attrs), *operands)[0], np.int64)
    except QjaxError:
        return None


def _largest_difference(vela: np.ndarray, reference: np.ndarray | None) -> str | None:
    if reference is None or np.array_equal(vela, reference):
        return None
    count, largest = np.count_nonzero(vela != reference), np.abs(vela - reference).max()
    return f"Vela's result differs from the runtime's for {count} of {vela.size} values, by up to {largest:g}"


@rule(
    "assumed.built-in",
    {"LOGISTIC", "TANH", on.LSTM},
    "int16 tanh and sigmoid, and so LSTM, use functions that are built into the silicon.",
    "confirm the results on a board, or use int8 activations",
)
def built_in(node: Node) -> str | None:
    if node.op != on.LSTM and node.inputs[0].dtype != np.int16:
        return None
    return "it uses the NPU's built-in tanh or sigmoid, which the emulator assumes to equal TFLM's"


@rule(
    "assumed.division",
    "AVERAGE_POOL_2D RESIZE_BILINEAR",
    "A padded average pool, and so most bilinear resizing, leaves its division to the silicon.",
    "confirm the results on a board, or use VALID padding or half-pixel centres",
)
def division(node: Node) -> str | None:
    if node.op == "RESIZE_BILINEAR":
        before, after = node.inputs[0].shape[1:3], node.output.shape[1:3]
        exempt = node.attrs.get("half_pixel_centers") or node.attrs.get("align_corners")
        padded = not exempt and before not in ((1, 1), after)
    else:
        padded = on.is_padded(node)
    return (
        "the NPU divides a padded average itself; the emulator assumes that it rounds as TFLM does" * padded
    )


@rule(
    "differs.multiplier",
    on.CLAMPS | {"MUL", "LEAKY_RELU", "PRELU"},
    "Vela works out the multiplier of MUL, and of a ReLU that rescales, in float32.",
    "trace the model with qjax, which picks scales that suit both",
    needs_scales=True,
)
def multiplier(node: Node) -> str | None:
    if not _is_scaled(node):
        return None
    x, scale = node.inputs[0], node.output.scale
    steps = _steps(x)

    def differs(steps: np.ndarray, factor: float) -> bool:
        return _differ(
            node, steps, vela_product_ratio(x.scale, factor, scale), tflm_ratio(x.scale, factor, scale)
        )

    def product_differs(steps: np.ndarray, other: Tensor) -> bool:
        factors = _steps(other)
        if steps.size * factors.size <= 2**18:
            return differs(np.outer(steps, factors), other.scale)
        reach = np.abs(steps).max() * np.abs(factors).max()
        return differs(_critical(node, tflm_ratio(x.scale, other.scale, scale), reach), other.scale)

    if node.op == "MUL":
        found = product_differs(steps, node.inputs[1])
    elif node.op == "PRELU":
        found = differs(steps[steps > 0], 1.0) or product_differs(steps[steps < 0], node.inputs[1])
    elif node.op == "LEAKY_RELU":
        alpha = float(np.float32(node.attrs["alpha"]))
        is_native = x.dtype == np.int16 and on.same_format(x, node.output)  # the NPU takes alpha itself
        found = differs(steps[steps > 0], 1.0) or (
            alpha > 0 and not is_native and differs(steps[steps < 0], alpha)
        )
    else:
        low, high = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}.get(
            node.op, (0, math.inf)
        )
        found = differs(steps[(steps * x.scale >= low) & (steps * x.scale <= high)], 1.0)
    return f"Vela rounds its multiplier to float32, so {_RARELY}" * found


def _has_one_weight_scale(node: Node) -> bool:
    is_uint8 = on.main_input(node).dtype == np.uint8
    return is_uint8 or (
        (node.op != "BATCH_MATMUL" or node.inputs[0].dtype == np.int8)
        and (node.op not in on.CONVOLUTIONS and np.size(on.weights(node).scale) == 1)
    )


@rule(
    "differs.weight-scale",
    on.WEIGHTED | {"BATCH_MATMUL"},
    "For uint8, and for a matrix with one scale, Vela multiplies the input's and the weights' scales in float32.",
    "trace the model with qjax, which picks scales that suit both",
    needs_scales=_has_one_weight_scale,
)
def weight_scale(node: Node) -> str | None:
    x, weights, bias = on.main_input(node), on.weights(node), on.bias(node)
    if not (_is_scaled(node) and _has_one_weight_scale(node)) or np.ndim(weights.scale):
        return None
    vela, tflm = (
        ratio(x.scale, weights.scale, node.output.scale) for ratio in (vela_weighted_ratio, tflm_ratio)
    )
    if x.dtype == np.int16 and (bias is None or bias.dtype == np.int64):  # only 16 bits of it are used
        found = len({(int(quantize_multiplier(ratio)[0]) + 2**15) >> 16 for ratio in (vela, tflm)}) > 1
    else:
        found = _differ(node, _critical(node, tflm, _reach(node)), vela, tflm)
    return f"Vela rounds input scale x weight scale to float32, so {_RARELY}" * found


def _reach(node: Node) -> float:
    """The size of the largest accumulator."""
    weights, bias = on.weights(node), on.bias(node)
    if weights.data is None or node.op == "BATCH_MATMUL":
        return math.inf
    sizes = np.abs(weights.data.astype(np.int32) - weights.zero_point)
    channels = np.moveaxis(sizes, -1 if node.op == "DEPTHWISE_CONV_2D" else 0, 0)
    products = channels.reshape(len(channels), -1).sum(1) * np.abs(_steps(on.main_input(node))).max()
    return float(np.max(products + (0 if bias is None or bias.data is None else np.abs(bias.data.ravel()))))


def _gelu(node: Node, x: np.ndarray) -> np.ndarray:
    if node.attrs["approximate"]:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (single(0.044715) * x**3 + x)))
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


_TABLES: dict[str, Callable[[Node, np.ndarray], np.ndarray]] = {
    "LOGISTIC": lambda node, x: np.where(np.abs(x) < 8, 1 / (1 + np.exp(-x)), x > 0),
    "TANH": lambda node, x: np.tanh(x),
    "ELU": lambda node, x: np.where(x > 0, x, np.exp(x) - 1),
    "GELU": _gelu,
    "EXP": lambda node, x: single(np.exp(single(x))),
    "LOG": lambda node, x: single(
        np.where(x > 0, np.log(single(x)), _steps(node.output)[0] * node.output.scale)
    ),
}


@rule(
    "differs.table",
    _TABLES.keys(),
    "Vela fills the table of an 8-bit function in float64, and the runtimes in float32 or fixed point.",
    "change the input's scale a little",
    needs_scales=lambda node: node.inputs[0].dtype.itemsize == 1,
)
def table(node: Node) -> str | None:
    x, result = node.inputs[0], node.output
    if not _is_scaled(node) or x.dtype.itemsize > 1:
        return None
    with np.errstate(all="ignore"):
        exact = result.zero_point + _TABLES[node.op](node, _steps(x) * x.scale) / result.scale
        # Vela converts to int32 before it clamps.
        vela = np.clip(np.where(exact < 2**31, round_half_away(exact), -math.inf), *result.spec.limits)
        near_tie = np.abs(exact % 1 - 0.5) < _TIE_MARGIN
    low, high = result.spec.limits
    unusual = node.op == "TANH" and (result.scale, result.zero_point) != (2**-7, low + 128)
    if not (unusual or np.any(exact >= 2**31) or np.any(near_tie & (low < exact) & (exact < high))):
        return None  # which spares compiling the runtime's kernel
    return _largest_difference(vela, _reference(node, _values(x).astype(x.dtype)))


@rule(
    "differs.negative-slope",
    "LEAKY_RELU",
    "With a negative slope, Vela rounds ties up and the runtimes round them down.",
    "use a slope that is not negative",
    needs_scales=lambda node: node.attrs["alpha"] < 0,
)
def negative_slope(node: Node) -> str | None:
    x, alpha = node.inputs[0], float(np.float32(node.attrs["alpha"]))
    if alpha >= 0 or not _is_scaled(node):
        return None
    below = _values(x)[_steps(x) < 0]
    ratio = (tflm_ratio if alpha == -1 else vela_product_ratio)(x.scale, -alpha, node.output.scale)
    return _largest_difference(
        _rescaled(node, x.zero_point - below, ratio), _reference(node, below.astype(x.dtype))
    )


@rule(
    "differs.int16",
    "SOFTMAX RSQRT PRELU",
    "Vela approximates int16 softmax, inverse square root and PReLU in ways of its own.",
    "give this layer int8 activations, or take a final softmax in the application",
)
def int16(node: Node) -> str | None:
    causes = {
        "SOFTMAX": f"Vela fills its two tables in float64 and TFLM in float32, so {_RARELY}",
        "RSQRT": "Vela interpolates a table of 512 points, which is thousands of steps off for small inputs",
        "PRELU": "Vela multiplies it by int8 slopes as if they were int16, so its results can be far off",
    }
    return causes[node.op] * (node.inputs[0].dtype == np.int16)


@rule(
    "differs.sum-axes", "SUM", "Vela sums over only the first axis of several.", "sum over one axis at a time"
)
def sum_axes(node: Node) -> str | None:
    shape = node.inputs[0].shape
    first, *others = (axis % len(shape) for axis in on.integers(node.inputs[1]) or [0])
    dropped = sorted({axis for axis in others if axis != first and shape[axis] > 1})
    return f"Vela sums over axis {first} and not over {dropped}, so the results are wrong" * bool(dropped)


@rule(
    "differs.sum-rounding",
    "SUM",
    "Where a sum is scaled down by more than 2, Vela rounds once and TFLM twice.",
    "take the mean instead",
    needs_scales=True,
)
def sum_rounding(node: Node) -> str | None:
    x = node.inputs[0]
    if not _is_scaled(node):
        return None
    ratio, reach = x.scale / node.output.scale, np.abs(_steps(x)).max() * x.size / node.output.size
    found = _differ(node, _critical(node, ratio, reach), ratio, ratio, twice=False)
    return (
        "Vela rounds the scaled sum once and TFLM twice, so up to a quarter of the results differ by 1"
        * found
    )


@rule(
    "differs.dropped-axis",
    "REDUCE_MAX REDUCE_MIN SUM",
    "Vela mistakes the result's shape where a reduction drops an axis that follows one of some size.",
    "keep the reduced axes, and reshape afterwards",
)
def dropped_axis(node: Node) -> str | None:
    x, shape = node.inputs[0], node.output.shape
    axes = [axis % len(x.shape) for axis in on.integers(node.inputs[1])]
    if len(shape) == len(x.shape):
        return None
    if axes[0 if node.op == "SUM" else -1] == len(x.shape) - 1:
        reshaped_first = node.op == "SUM" and (len(x.shape) > 3 or x.zero_point)
        wrong = not reshaped_first and math.prod(shape[-1:]) > 1
    else:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        wrong = node.op != "SUM" and (1,) * (len(kept) - len(shape)) + shape != kept
    return (
        f"Vela lays {on.by(shape)} over the wrong axes of {on.by(x.shape)}, so the results are wrong" * wrong
    )


@rule(
    "differs.mirror-axis",
    "MIRROR_PAD",
    "Vela mirrors only the height and the width.",
    "transpose or reshape so that the padded axis is the height or the width",
)
def mirror_axis(node: Node) -> str | None:
    amounts = np.reshape(on.integers(node.inputs[1]), (-1, 2))
    ignored = [axis for axis, pair in enumerate(amounts) if pair.any() and len(amounts) - axis not in (2, 3)]
    return f"Vela does not pad axes {ignored}, so the results are wrong" * bool(ignored)


@rule(
    "differs.transpose",
    "TRANSPOSE",
    "Vela transposes uint8 as int8, and clamps the result at 0.",
    "quantize to int8 before the transpose, and back after it",
)
def transpose(node: Node) -> str | None:
    x = node.inputs[0]
    moved = [axis % len(x.shape) for axis in on.integers(node.inputs[1]) if x.shape[axis] > 1]
    wrong = x.dtype == np.uint8 and moved != sorted(moved)
    return "Vela's stream turns every uint8 value from 128 up into 0, so the results are wrong" * wrong


@rule(
    "differs.bias",
    "FULLY_CONNECTED",
    "Vela leaves out the bias of a dense layer whose weights are computed.",
    "add the bias in an operator of its own",
)
def lost_bias(node: Node) -> str | None:
    bias = on.bias(node)
    lost = on.weights(node).data is None and bias is not None and (bias.data is None or bias.data.any())
    return "its weights are computed, and Vela then leaves out the bias" * bool(lost)


@rule(
    "differs.bias-range",
    on.WEIGHTED,
    "The NPU's bias has 40 bits with its sign, and Vela accepts one more.",
    "widen the weights' scale",
    needs_scales=lambda node: getattr(on.bias(node), "dtype", None) == np.int64,
)
def wide_bias(node: Node) -> str | None:
    bias = on.bias(node)
    wraps = bias is not None and bias.data is not None and np.any(bias.data.astype(np.int64) + 2**39 >> 40)
    return "a bias is beyond 2^39, and wraps around on the NPU" * bool(wraps)


@rule(
    "differs.matmul-rank",
    "BATCH_MATMUL",
    "Vela multiplies only the matrices along the last two batch axes.",
    "merge the batch axes with a reshape",
)
def matmul_rank(node: Node) -> str | None:
    shape = node.output.shape
    return f"Vela computes only the first {on.by(shape[-4:])} of {on.by(shape)}" * (math.prod(shape[:-4]) > 1)


def is_misread(tensor: Tensor) -> bool:
    """Vela takes an open first axis to have size 1, whatever size is stored."""
    return (tensor.shape_signature or ())[:1] == (-1,) and tensor.shape[:1] != (1,)


@rule(
    "differs.open-axis",
    None,
    "Vela takes an open first axis to have size 1, whatever size the file stores.",
    "compile it with `qjax.export.compile`, which closes the axis first",
)
def open_axis(node: Node) -> str | None:
    for tensor in filter(is_misread, on.tensors(node)):
        return f"Vela's own command line would compile {tensor.name} with 1 row, and it has {tensor.shape[0]}"
    return None


# The runtimes copy integers through these as they are. Vela converts what is listed.
_CONVERTED = {
    "AVERAGE_POOL_2D": ("scale",),
    **dict.fromkeys(
        ["CONCATENATION", "PACK", "STRIDED_SLICE", "MIRROR_PAD", "RELU6"], ("scale", "zero_point")
    ),
    **dict.fromkeys(["MAX_POOL_2D", "SLICE", "SPLIT", "SPLIT_V", "UNPACK", "TILE"], ("zero_point",)),
    **dict.fromkeys(["PAD", "PADV2", "TRANSPOSE"], ("zero_point",)),
}


@rule(
    "differs.format",
    _CONVERTED.keys(),
    "Where an operator that only moves or clamps values changes their format, Vela converts them and TFLM does not.",
    _SAME_FORMAT,
)
def changed_format(node: Node) -> str | None:
    if not _is_scaled(node) or (node.op == "RELU6" and node.output.dtype == np.uint8):
        return None
    for x in on.feature_inputs(node):
        for result in node.outputs:
            if all(getattr(x, part) == getattr(result, part) for part in _CONVERTED[node.op]):
                continue
            if node.op != "CONCATENATION" or x.dtype != np.uint8:
                return f"Vela converts from {on.format_of(x)} to {on.format_of(result)}, and TFLM does not"
            alone = Node(node.op, [x], [result], node.attrs)  # LiteRT converts uint8, in float32
            vela = _rescaled(node, _steps(x), x.scale / result.scale, twice=False)
            if found := _largest_difference(vela, _reference(alone, _values(x).astype(x.dtype), axis=0)):
                return found
    return None


DEVIATIONS = (
    built_in,
    division,
    multiplier,
    weight_scale,
    table,
    negative_slope,
    int16,
    sum_axes,
    sum_rounding,
    dropped_axis,
    mirror_axis,
    transpose,
    lost_bias,
    wide_bias,
    matmul_rank,
    open_axis,
    changed_format,
)
"""For the operators that an Ethos-U55 or U65 runs."""
