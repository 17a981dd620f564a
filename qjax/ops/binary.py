"""Elementwise arithmetic on two arrays, which broadcast."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Scale
from ..errors import QjaxError
from ..fixedpoint import q31
from ..fixedpoint.rounding import (
    doubling_high_multiply,
    leading_zeros,
    narrow,
    rescale,
    saturating_shift_left,
    shift_right_half_away,
)
from ..fixedpoint.scales import divide, double, fence, multiplier_of_product, namespace, quantize_multiplier
from ..typing import Array
from .conversion import centred
from .signatures import define_for

Binary = Callable[[Call, Array, Array], Array]


def _broadcasting(function: Binary) -> Binary:
    """`function`, after a check that the shapes of its operands broadcast."""

    def checked(call: Call, a: Array, b: Array) -> Array:
        try:
            np.broadcast_shapes(a.shape, b.shape)
        except ValueError:
            raise QjaxError(
                f"the operands have shapes {a.shape} and {b.shape}, which do not broadcast"
            ) from None
        return function(call, a, b)

    return checked


def plain(function: Callable[[Array, Array], Array]) -> Binary:
    """A function of two arrays, as the real meaning of an operator."""
    return lambda call, a, b: function(a, b)


def define_binary(types: str, name: str, real: Binary, integer: Binary | None = None, **traits: Any) -> None:
    """`define_for`, for an operator whose two operands broadcast."""
    define_for(types, name, _broadcasting(real), _broadcasting(integer) if integer else None, **traits)


def rescale_any_shift(x: Array, multiplier: Array, shift: Array) -> Array:
    """`rescale`, also where the reference's shift is undefined: it vanishes or saturates."""
    xp = namespace(x, shift)
    x = saturating_shift_left(x, xp.clip(shift, 0, 31))
    result = rescale(x, multiplier, xp.clip(shift, -31, 0))
    return xp.where(shift < -31, 0, xp.clip(result, -(2**30), 2**30))


def _common_scale(call: Call) -> Array:
    scales = [spec.scale for spec in call.inputs]
    return 2 * double(namespace(*scales).maximum(*scales))


def add_multipliers(call: Call, spare_bits: int) -> list[tuple[Array, Array]]:
    """The multiplier and shift of each operand, to twice the larger scale, and then of their sum."""
    common = _common_scale(call)
    factors = [divide(spec.scale, common) for spec in call.inputs]
    factors.append(divide(common, 2**spare_bits * double(call.output.scale)))
    return [quantize_multiplier(factor) for factor in factors]


def _shifts_alone(call: Call) -> tuple[Array, list[Array]]:
    """Whether LiteRT's int16 kernel for scales that are powers of two applies, and its right shifts."""
    scales = [spec.scale for spec in (*call.inputs, call.output)]
    xp = namespace(*scales)
    logarithms = xp.log2(xp.stack([double(scale) for scale in scales]))
    powers = xp.rint(logarithms)
    shifts = narrow(powers[2] - powers[:2])
    applies = xp.all(xp.abs(logarithms - powers) < 1e-3) & (shifts.min() == 0)
    return applies, list(xp.clip(shifts, 0, 31))


def _add(subtracts: bool, call: Call, a: Array, b: Array) -> Array:
    """Both operands move to a common scale, with spare low bits, and their sum is rescaled."""
    combine = operator.sub if subtracts else operator.add
    spare_bits = 15 if call.output.dtype == np.int16 else 20
    *to_common, to_output = add_multipliers(call, spare_bits)
    terms = (rescale(centred(call, x, i) << spare_bits, *to_common[i]) for i, x in enumerate((a, b)))
    result = rescale(combine(*terms), *to_output) + call.output.zero_point
    if call.arithmetic == "litert" and call.output.dtype == np.int16 and call["pot_scale_int16"]:
        applies, shifts = _shifts_alone(call)
        return jnp.where(applies, combine(*map(shift_right_half_away, (a, b), shifts)), result)
    return result


def product_multiplier(call: Call) -> tuple[Array, Array]:
    """The multiplier and shift from the product of two operands to the result."""
    return multiplier_of_product(call.inputs[0].scale, call.inputs[1].scale, call.output.scale)


def _multiply(call: Call, a: Array, b: Array) -> Array:
    return rescale(centred(call, a) * centred(call, b, 1), *product_multiplier(call)) + call.output.zero_point


def _spare_bits_of_difference(call: Call) -> int:
    return 0 if call.output.dtype == np.int16 else 7


def squared_difference_multipliers(call: Call) -> list[tuple[Array, Array]]:
    """The multiplier and shift of each operand, to twice the larger scale, and then of the square."""
    common = _common_scale(call)
    factors = [divide(spec.scale, common) for spec in call.inputs]
    factors.append(divide(common * common, 4 ** _spare_bits_of_difference(call) * double(call.output.scale)))
    return [quantize_multiplier(factor) for factor in factors]


def _squared_difference(call: Call, a: Array, b: Array) -> Array:
    spare_bits = _spare_bits_of_difference(call)
    *to_common, to_output = squared_difference_multipliers(call)
    a, b = (rescale(centred(call, x, i) << spare_bits, *to_common[i]) for i, x in enumerate((a, b)))
    return rescale(jnp.square(a - b), *to_output) + call.output.zero_point


def _divide_real(call: Call, a: Array, b: Array) -> Array:
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return lax.div(*jnp.broadcast_arrays(a, b))
    # A quantized divisor can be exactly zero, where an infinite slope would turn whole gradients into NaN.
    return a / (b if call.inputs[1].scale is None else jnp.where(b == 0, call.inputs[1].scale, b))


def _divide(call: Call, a: Array, b: Array) -> Array:
    """The product with a fixed-point reciprocal. Division by zero saturates, and 0 / 0 is 0."""
    dividend, divisor, out = call.inputs[0].scale, call.inputs[1].scale, call.output
    multiplier, shift = quantize_multiplier(divide(dividend, double(divisor) * double(out.scale)))
    a, b = centred(call, a), centred(call, b, 1)
    inverse, inverse_shift = map(fence, q31.reciprocal(jnp.maximum(jnp.abs(b), 1), 31))
    a = jnp.where(b < 0, -a, a)
    headroom = leading_zeros(a ^ (a >> 31)) - 1
    quotient = doubling_high_multiply(a << headroom, inverse)
    result = rescale_any_shift(quotient, multiplier, shift - inverse_shift - headroom)
    return jnp.where(b == 0, jnp.sign(a) << 17, result) + out.zero_point


def rescale_total(call: Call, total: Array) -> Array:
    """The result of ADD_N or CUMSUM, from a sum of centred inputs.

    TFLM starts such a sum at minus the zero point instead of at 0, and so does this.
    """
    to_output = quantize_multiplier(divide(call.input.scale, 2**19 * double(call.output.scale)))
    return rescale((total - call.input.zero_point) << 19, *to_output) + call.output.zero_point


def _add_all_real(call: Call, *terms: Array) -> Array:
    if len({term.shape for term in terms}) != 1:
        raise QjaxError(f"the operands have shapes {[term.shape for term in terms]}, and must have one shape")
    return functools.reduce(operator.add, terms)


def _add_all(call: Call, *terms: Array) -> Array:
    formats = [(spec.scale, spec.zero_point) for spec in call.inputs]
    if namespace(*(part for format_ in formats for part in format_)) is np and np.ptp(formats, axis=0).any():
        raise QjaxError("the operands must have one scale and zero point: requantize them, or use ADD")
    return rescale_total(call, _add_all_real(call, *(centred(call, term) for term in terms)))


NUMBERS = "int8 uint8 int16 int32 int64 float32"
FUSES = {"activation": "NONE"}
_PRODUCT: dict[str, Any] = {"attrs": FUSES, "combines": "product", "max_gain": 127}
_SUM: dict[str, Any] = {"attrs": {**FUSES, "pot_scale_int16": False}, "combines": "sum", "max_gain": 127}

define_binary(NUMBERS, "ADD", plain(jnp.add), functools.partial(_add, False), **_SUM)
define_binary(NUMBERS, "SUB", plain(jnp.subtract), functools.partial(_add, True), **_SUM)
define_binary(NUMBERS, "MUL", plain(jnp.multiply), _multiply, may_widen=True, **_PRODUCT)
define_binary("int8 uint8 int16 int32 float32", "DIV", _divide_real, _divide, attrs=FUSES, degree=0)
define_binary(
    "int8 int16 int32 float32",
    "SQUARED_DIFFERENCE",
    lambda call, a, b: jnp.square(a - b),
    _squared_difference,
    combines="sum",
    degree=2,
    bounds=(0, np.inf),
)
define_binary(NUMBERS, "MAXIMUM", plain(jnp.maximum), scale=Scale.SAME)
define_binary(NUMBERS, "MINIMUM", plain(jnp.minimum), scale=Scale.SAME)
define_binary("int32 float32", "FLOOR_DIV", plain(jnp.floor_divide))
define_binary("int32 int64 float32", "FLOOR_MOD", plain(jnp.mod))
define_binary("int32 float32", "POW", plain(jnp.power))
define_for("int8 int32 float32", "ADD_N", _add_all_real, _add_all, combines="sum", off_by_zero_point=True)
