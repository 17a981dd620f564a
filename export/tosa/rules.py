"""The operators that have a form of their own in TOSA. Any other is its definition, replayed.

The forms are what an NPU has hardware for: RESCALE for 64-bit products, TABLE, and no comparisons.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from qjax.core.operator import Call, Family
from qjax.fixedpoint.rounding import rescale
from qjax.fixedpoint.scales import divide, double, quantize_multiplier
from qjax.graph.builder import replaced
from qjax.ops.binary import add_multipliers, product_multiplier
from qjax.ops.normalisation import SUM_BITS, exponentials, int16_softmax_tables
from qjax.ops.reductions import mean_multiplier, resolve_axes
from qjax.ops.registry import lookup, names_where
from qjax.ops.sigmoids import CURVE, table_multiplier
from qjax.typing import Array

from ..lowering.builder import Inexpressible, Operand, Results, Value
from ..lowering.nodes import Rule, from_definition, table_of
from . import resizing, windows
from .builder import INT8, INT16, INT32, ONE, Factor, TosaBuilder
from .windows import finish


def _centred(builder: TosaBuilder, call: Call, x: Operand, index: int = 0) -> Operand:
    return builder.widen(x, call.inputs[index].zero_point)


def _to_output(call: Call) -> Factor:
    return quantize_multiplier(divide(call.input.scale, call.output.scale))


def _to_common_scale(
    builder: TosaBuilder, call: Call, x: Operand, index: int, spare: int, factor: Factor
) -> Operand:
    zero_points = (call.inputs[index].zero_point, 0)
    if not spare:
        return builder.rescale(x, factor, zero_points=zero_points)
    if tuple(factor) == (2**30, 0):
        return builder.rescale(x, (2**30, spare), zero_points=zero_points)
    if x.dtype == INT16:  # RESCALE shifts 16 bits left by at most 14
        return builder.rescale(builder.multiply(_centred(builder, call, x, index), 2**spare), factor)
    return builder.rescale(builder.rescale(x, (2**30, spare + 1), zero_points=zero_points), factor)


def _fusable(call: Call, op: str, factors: Sequence[tuple[Array, Array]]) -> list[tuple[Array, Array]] | None:
    """Factors that take one RESCALE for each 8-bit operand, which Vela fuses with the sum.

    They round less often than the definition, so they serve only if all pairs of values give its results.
    """
    steps = [_every_value(spec.dtype).astype(INT32) - spec.zero_point for spec in call.inputs]

    def results(spare: int, factors: Sequence[tuple[Array, Array]]) -> np.ndarray:
        first, second, last = factors
        a, b = rescale(steps[0] << spare, *first)[:, None], rescale(steps[1] << spare, *second)
        total = rescale(a - b if op == "SUB" else a + b, *last)
        return np.clip(total + call.output.zero_point, *call.bounds())

    # Between equal scales, an Ethos-U takes only factors of 16 bits.
    spare = 15 if call.inputs[0].scale == call.inputs[1].scale else 20
    moves = (spare, spare, 20 - spare)
    fused = [(multiplier, shift + move) for (multiplier, shift), move in zip(factors, moves, strict=True)]
    return fused if np.array_equal(results(0, fused), results(20, factors)) else None


def _add(builder: TosaBuilder, op: str, call: Call, *operands: Operand) -> Results:
    if call.arithmetic == "litert" and call.output.dtype == INT16 and call["pot_scale_int16"]:
        return from_definition(builder, op, call, *operands)
    spare = 15 if call.output.dtype == INT16 else 20
    factors = add_multipliers(call, spare)
    if call.output.dtype != INT16 and (fused := _fusable(call, op, factors)):
        factors, spare = fused, 0
    terms = (_to_common_scale(builder, call, x, i, spare, factors[i]) for i, x in enumerate(operands))
    return finish(builder, call, builder.each(op, *terms), factors[2])


def _multiply(builder: TosaBuilder, op: str, call: Call, a: Operand, b: Operand) -> Results:
    product = builder.multiply(_centred(builder, call, a), _centred(builder, call, b, 1))
    return finish(builder, call, product, product_multiplier(call))


def _squared_difference(builder: TosaBuilder, op: str, call: Call, *operands: Operand) -> Results:
    spare = 0 if call.output.dtype == INT16 else 7
    factors = add_multipliers(call, spare)
    terms = (_to_common_scale(builder, call, x, i, spare, factors[i]) for i, x in enumerate(operands))
    difference = builder.each("SUB", *terms)
    common = 2 * double(max(spec.scale for spec in call.inputs))
    factor = quantize_multiplier(divide(common * common, 4**spare * double(call.output.scale)))
    return finish(builder, call, builder.multiply(difference, difference), factor)


def _prelu(builder: TosaBuilder, op: str, call: Call, x: Operand, alpha: Operand) -> Results:
    steps = _centred(builder, call, x)
    above = builder.rescale(builder.each("MAXIMUM", steps, 0), _to_output(call))
    product = builder.multiply(builder.each("MINIMUM", steps, 0), _centred(builder, call, alpha, 1))
    below = builder.rescale(product, product_multiplier(call))
    return finish(builder, call, builder.each("ADD", above, below), ONE)


def _every_value(dtype: np.dtype) -> np.ndarray:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def _interpolated(builder: TosaBuilder, table: Array, x: Operand) -> Value:
    return builder.shift_right(builder.emit("TABLE", [x, np.asarray(table).astype(INT16)], x.shape, INT32), 7)


def _segment_ends(results: np.ndarray) -> np.ndarray | None:
    """The 513 entries whose interpolation gives all of `results`, if there are any."""
    rows = results.astype(np.int64).reshape(512, 128)
    last_rise = (rows[-1, -1] - rows[-1, 0]) * 128 // 127
    for last in np.clip(rows[-1, 0] + last_rise + np.arange(-1, 3), -(2**15), 2**15 - 1):
        ends = np.append(rows[:, 0], last)
        rises = np.diff(ends)[:, None]
        interpolated = rows[:, :1] + ((rises * np.arange(128) + 64) >> 7)
        if np.abs(rises).max() < 2**15 and np.array_equal(interpolated, rows):
            return ends
    return None


def _sigmoid(builder: TosaBuilder, op: str, call: Call, x: Operand) -> Operand | None:
    """int16 logistic or tanh: a line between two points of the runtimes' curve, mirrored below zero."""
    is_tanh = op == "TANH"
    multiplier, shift = table_multiplier(call.input.scale, (-12, -11) if is_tanh else (-12,))
    if multiplier >= 2**15:
        return None
    position = builder.multiply(_centred(builder, call, x), int(multiplier), int(shift))
    bits, distance = 8 if is_tanh else 9, builder.each("ABS", position)
    # What Vela makes of a shift without rounding still rounds on an Ethos-U55.
    segment = builder.shift_right(builder.each("SUB", distance, 2 ** (bits - 1)), bits)
    fraction = builder.each("SUB", distance, builder.multiply(segment, 2**bits))
    index = builder.rescale(segment, dtype=np.uint8)
    starts, slopes = np.append(CURVE[:-1], [0xFFFF if is_tanh else 0xFFFE]), np.append(np.diff(CURVE), [0])
    start, slope = (builder.look_up(table.astype(INT32), index) for table in (starts, slopes))
    height = builder.each("ADD", builder.multiply(start, 2**bits), builder.multiply(slope, fraction))
    middle = 0 if is_tanh else 2**14
    rise = builder.each("SUB", builder.shift_right(height, 8 if is_tanh else 10), 2**15 - middle)
    sign = builder.clamp(position, -1, 1)
    return builder.rescale(builder.multiply(rise, sign), dtype=INT16, zero_points=(0, middle))


def _lookup(builder: TosaBuilder, op: str, call: Call, x: Operand) -> Results:
    out = call.output
    if op == "QUANTIZE" and x.dtype == INT32:
        steps = windows.clamped_for_rescale(builder, _centred(builder, call, x), _to_output(call), 2**31)
        return finish(builder, call, steps, _to_output(call))
    if op == "QUANTIZE":
        return finish(builder, call, x, _to_output(call), call.input.zero_point)
    values = _every_value(x.dtype)
    results = table_of(op, call, values)
    if x.dtype == out.dtype and np.array_equal(results, np.clip(values, results[0], results[-1])):
        return builder.clamp(x, results[0], results[-1])
    if x.dtype != INT16:
        return builder.look_up(results, x)
    to_output = _to_output(call)
    if lookup(op).family is Family.CLAMP:
        rescaled = finish(builder, call, x, to_output, call.input.zero_point)
        return builder.clamp(rescaled, results[0], results[-1])
    if op == "ABS":
        return finish(builder, call, builder.each("ABS", _centred(builder, call, x)), to_output)
    if op == "LEAKY_RELU":
        alpha = float(np.float32(call["alpha"]))
        slope = quantize_multiplier(divide(double(call.input.scale) * abs(alpha), out.scale))
        steps = _centred(builder, call, x)
        above = builder.rescale(builder.each("MAXIMUM", steps, 0), to_output)
        below = builder.rescale(builder.each("MINIMUM", steps, 0), slope)
        return finish(builder, call, builder.each("SUB" if alpha < 0 else "ADD", above, below), ONE)
    if lookup(op).family is Family.SIGMOID and (y := _sigmoid(builder, op, call, x)) is not None:
        return y
    if (ends := _segment_ends(results)) is not None:
        return builder.rescale(_interpolated(builder, ends, x), dtype=INT16)
    index = builder.reshape(builder.widen(x, -(2**15)), (x.size,))
    return builder.reshape(builder.take(results, index, 0), x.shape)


def _sum(builder: TosaBuilder, op: str, call: Call, x: Operand, axes: np.ndarray) -> Results:
    over = resolve_axes(axes, x.ndim)
    count = math.prod(x.shape[axis] for axis in over)
    total = builder.reduce("sum", _centred(builder, call, x), [axis for axis in over if x.shape[axis] > 1])
    y = finish(builder, call, total, mean_multiplier(call, count if op == "MEAN" else 1))
    return builder.reshape(y, call.output.shape)


def _reciprocal(builder: TosaBuilder, half_denominator: Operand) -> Value:
    """`q31.one_over_one_plus`, from half of the denominator."""
    estimate = builder.multiply(half_denominator, round(-32 / 17 * 2**29), 31)
    estimate = builder.each("ADD", estimate, round(48 / 17 * 2**29))
    for _ in range(3):
        error = builder.each("SUB", 2**29, builder.multiply(half_denominator, estimate, 31))
        estimate = builder.each("ADD", estimate, builder.multiply(builder.multiply(estimate, error, 31), 4))
    # Twice the estimate, saturated.
    return builder.each("ADD", *(builder.each("MINIMUM", estimate, top) for top in (2**30, 2**30 - 1)))


def _softmax(builder: TosaBuilder, op: str, call: Call, x: Operand) -> Results:
    last, out = [x.ndim - 1], call.output
    below_top = builder.each("SUB", builder.widen(x), builder.widen(builder.reduce("max", x, last)))
    if x.dtype == INT16:
        exp_table, inverse_table = int16_softmax_tables(call.arithmetic)
        factor = double(call.input.scale) * float(np.float32(call["beta"]))
        factor = divide(factor, 10 / 65535)
        position = builder.rescale(below_top, quantize_multiplier(factor), INT16, zero_points=(0, 32767))
        powers: Operand = _interpolated(builder, exp_table, position)
        total = builder.reduce("sum", powers, last)
    else:
        index = builder.rescale(below_top, ONE, INT8, zero_points=(0, 127))
        powers = builder.look_up(np.asarray(exponentials(call))[::-1], index)
        total = builder.reduce("sum", builder.shift_right(powers, SUM_BITS), last)
    headroom = builder.each("CLZ", total)
    normalised = builder.each("LOGICAL_LEFT_SHIFT", total, builder.each("SUB", headroom, 1))
    if x.dtype == INT16:
        mantissa = builder.shift_right(normalised, 14)
        position = builder.rescale(mantissa, dtype=INT16, zero_points=(3 * 2**15, 0))
        shares = builder.multiply(powers, _interpolated(builder, inverse_table, position))
        return builder.rescale(builder.shift_right(shares, builder.each("SUB", 31, headroom)), dtype=INT16)
    shares = builder.multiply(powers, _reciprocal(builder, normalised), 31)
    shift = builder.each("SUB", SUM_BITS + 31 - 8 * out.dtype.itemsize, headroom)
    if x.shape[-1] >= 2**9:  # only then can the shift pass TOSA's limit of 31, where nothing is left
        shares = builder.multiply(shares, builder.clamp(builder.each("SUB", 32, shift), 0, 1))
        shift = builder.each("MINIMUM", shift, 31)
    shares = builder.shift_right(shares, shift)
    return builder.rescale(shares, dtype=out.dtype, zero_points=(0, out.limits[0]))


def _arg_extreme(builder: TosaBuilder, op: str, call: Call, x: Operand, axis_operand: np.ndarray) -> Results:
    (axis,) = resolve_axes(axis_operand, x.ndim)
    if op == "ARG_MIN":
        x = builder.each("BITWISE_NOT", x, dtype=x.dtype)
    return builder.emit("ARGMAX", [x], replaced(x.shape, axis), INT32, axis=axis)


def _for_integers(rule: Rule, builder: TosaBuilder, op: str, call: Call, *operands: Operand) -> Results:
    """The rules above are for 8 and 16 bits with scales. Plain int32 needs no form of its own."""
    x = call.inputs[lookup(op).data]
    if "f" in (x.dtype.kind, call.output.dtype.kind):
        way_out = "quantize the layer"
        if lookup(op).family is Family.CONVERSION:
            way_out = f"pass integer_io=True if it converts an input or an output, else {way_out}"
        raise Inexpressible(f"the integer profile has no floats; {way_out}")
    quantized = x.scale is not None and (x.dtype.itemsize < 4 or op == "QUANTIZE")
    return (rule if quantized else from_definition)(builder, op, call, *operands)


_FORMS: dict[str, Rule] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), windows.convolution),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), windows.pool),
    **dict.fromkeys(("ADD", "SUB"), _add),
    **dict.fromkeys(("MEAN", "SUM"), _sum),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _arg_extreme),
    **dict.fromkeys(names_where(lambda operator: operator.is_lookup), _lookup),
    "BATCH_MATMUL": windows.batch_matmul,
    "FULLY_CONNECTED": windows.dense,
    "MUL": _multiply,
    "PRELU": _prelu,
    "RESIZE_BILINEAR": resizing.bilinear,
    "RESIZE_NEAREST_NEIGHBOR": resizing.nearest,
    "SOFTMAX": _softmax,
    "SQUARED_DIFFERENCE": _squared_difference,
    "TRANSPOSE_CONV": windows.transposed,
}
RULES: dict[str, Rule] = {op: functools.partial(_for_integers, rule) for op, rule in _FORMS.items()}
