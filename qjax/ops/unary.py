"""Other functions of one element."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call
from ..fixedpoint import q31
from ..fixedpoint.rounding import narrow, rescale
from ..fixedpoint.scales import divide, double, namespace, quantize_multiplier, single
from ..typing import Array
from .binary import rescale_any_shift
from .conversion import centred, requantized
from .libm import libm
from .signatures import ALL_TYPES, define_for, unary
from .tables import look_up, tabulate, through_table

ROOT_BITS = 20
"""Fraction bits of the inverse square root of an input's steps."""


def _abs(call: Call, x: Array) -> Array:
    return requantized(call, jnp.abs(centred(call, x))) + call.output.zero_point


def _of_positive(function: Callable[[Array], Array]) -> Callable[[Call, Array], Array]:
    # A quantized input is often exactly zero, where an infinite slope would turn whole gradients into NaN.
    return lambda call, x: function(x if call.input.scale is None else jnp.maximum(x, call.input.scale / 2))


def _exp_real(call: Call, x: Array) -> Array:
    return jnp.exp(x if call.input.scale is None else jnp.minimum(x, 80.0))


def _exp(call: Call, x: Array) -> Array:
    return through_table(lambda v: libm("exp", call, v), call, x)


def _log(call: Call, x: Array) -> Array:
    out = call.output
    lowest = (out.limits[0] - double(out.zero_point)) * double(out.scale)
    xp = namespace(call.input.scale, call.input.zero_point, lowest)
    return through_table(lambda v: xp.where(v > 0, libm("log", call, v), lowest), call, x)


def _sqrt(call: Call, x: Array) -> Array:
    """The one kernel that rounds towards zero. A negative input counts as zero."""

    def entry(values: Array) -> Array:
        real = single(double(call.input.scale) * (values - call.input.zero_point))
        xp = namespace(real, call.output.scale)
        steps = single(divide(single(xp.sqrt(xp.maximum(real, 0))), call.output.scale))
        return narrow(xp.minimum(steps, 2**17)) + call.output.zero_point

    return tabulate(entry, x)


@functools.cache
def inverse_roots(count: int) -> Array:
    """Those of the first `count` steps, with `ROOT_BITS` fraction bits."""
    multiplier, shift = q31.inverse_sqrt(np.arange(count, dtype=np.int32))
    return rescale(np.ones(count, np.int32), multiplier, shift + ROOT_BITS)


def inverse_root_multiplier(call: Call) -> tuple[Array, Array]:
    """The multiplier and shift from `inverse_roots` to the result."""
    unit = namespace(call.input.scale).sqrt(double(call.input.scale)) * double(call.output.scale)
    multiplier, shift = quantize_multiplier(divide(1.0, unit))
    return multiplier, shift - ROOT_BITS


def _rsqrt(call: Call, x: Array) -> Array:
    """An input that is not positive gives the highest result."""
    out = call.output
    xp = namespace(call.input.scale, call.input.zero_point, out.scale)
    if x.dtype == np.int16 and call.arithmetic == "litert":
        highest = out.limits[1] * double(out.scale)
        return through_table(lambda v: xp.where(v > 0, divide(1.0, single(xp.sqrt(v))), highest), call, x)
    roots = inverse_roots(2**15 if x.dtype == np.int16 else 2**8)
    results = rescale_any_shift(roots, *inverse_root_multiplier(call)) + out.zero_point
    results = xp.where(np.arange(roots.size) > 0, results, out.limits[1])
    return look_up(results, jnp.clip(centred(call, x), 0, roots.size - 1))


def _elu(call: Call, x: Array) -> Array:
    def function(v: Array) -> Array:
        below = libm("expm1", call, v) if call.arithmetic == "litert" else libm("exp", call, v) - 1
        return namespace(v).where(v < 0, below, v)

    return through_table(function, call, x)


def _gelu(call: Call, x: Array) -> Array:
    def exact(v: Array) -> Array:
        return v / 2 * libm("erfc", call, single(v * single(-math.sqrt(1 / 2))))

    def approximate(v: Array) -> Array:
        cubic = single(single(single(single(0.044715) * v) * v) * v)
        argument = single(single(math.sqrt(2 / math.pi)) * single(v + cubic))
        return v / 2 * single(1 + libm("tanh", call, argument))

    return through_table(approximate if call["approximate"] else exact, call, x)


_define = functools.partial(define_for, "int8 int16 float32")

define_for("int8 int16 int32 float32", "ABS", unary(jnp.abs), _abs, bounds=(0, np.inf), max_gain=127)
_define("EXP", _exp_real, _exp, degree=0, bounds=(0, np.inf))
_define("LOG", _of_positive(jnp.log), _log, degree=0, pole=lambda least: (math.log(least), math.inf))
_define("SQRT", _of_positive(jnp.sqrt), _sqrt, degree=0.5, bounds=(0, np.inf))
_define(
    "RSQRT",
    _of_positive(lax.rsqrt),
    _rsqrt,
    degree=-0.5,
    bounds=(0, np.inf),
    pole=lambda least: (0.0, least**-0.5),
)
define_for("int8 float32", "ELU", unary(jax.nn.elu), _elu)
define_for(
    ALL_TYPES,
    "GELU",
    lambda call, x: jax.nn.gelu(x, approximate=bool(call["approximate"])),
    _gelu,
    attrs={"approximate": False},
)
define_for("int32 int64 float32", "NEG", unary(jnp.negative))
define_for("int32 float32", "SIGN", unary(jnp.sign))
define_for("float32", "SQUARE", unary(jnp.square), degree=2, bounds=(0, np.inf))
define_for("float32", "SIN", unary(jnp.sin), degree=0, bounds=(-1, 1))
define_for("float32", "COS", unary(jnp.cos), degree=0, bounds=(-1, 1))
define_for("float32", "FLOOR", unary(jnp.floor))
define_for("float32", "CEIL", unary(jnp.ceil))
define_for("float32", "ROUND", unary(jnp.rint))
