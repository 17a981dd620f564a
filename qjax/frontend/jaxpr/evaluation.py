"""What each kind of term computes. A meaning takes NumPy or `jax.numpy`, the operands and the parameters."""

import math
from collections.abc import Callable
from types import ModuleType

import jax
import numpy as np

from ...typing import Array

Meaning = Callable[..., Array]


def _named(name: str) -> Meaning:
    return lambda xp, *args: getattr(xp, name)(*args)


def _special(name: str) -> Meaning:
    in_numpy = np.vectorize(getattr(math, name), otypes=[float])
    return lambda xp, x: in_numpy(x) if xp is np else getattr(jax.lax, name)(x)


def _logistic(xp: ModuleType, x: Array) -> Array:
    return 1 / (1 + np.exp(-x)) if xp is np else jax.nn.sigmoid(x)


def _gelu(xp: ModuleType, x: Array, approximate: bool) -> Array:
    if approximate:
        return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * _special("erfc")(xp, -x / math.sqrt(2)) / 2


def _softmax(xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
    powers = xp.exp(x - x.max(axes, keepdims=True))
    return powers / powers.sum(axes, keepdims=True)


def _reduction(name: str) -> Meaning:
    return lambda xp, x, axes: getattr(xp, name)(x, axis=axes[0] if len(axes) == 1 else axes, keepdims=True)


_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "is_finite": "isfinite",
}
_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "neg": "negative",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "not": "invert",
    "select": "where",
}
_ALIKE = ("add", "abs", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "tanh", "sign")
_WITHOUT_INTEGER_FORM = ("sin", "cos", "floor", "ceil")

PREDICATES = frozenset(_COMPARISONS)

ELEMENTWISE: dict[str, Meaning] = {
    **{op: _named(name) for op, name in (_COMPARISONS | _RENAMED).items()},
    **{op: _named(op) for op in _ALIKE + _WITHOUT_INTEGER_FORM},
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "logistic": _logistic,
    "magnitude": _named("hypot"),
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "convert": lambda xp, x, dtype: x,
    "stop_gradient": lambda xp, x: x if xp is np else jax.lax.stop_gradient(x),
    "affine": lambda xp, x, scale, shift: x * scale + shift,
    "clamp": lambda xp, x, low, high: xp.clip(x, low, high),
    "leaky_relu": lambda xp, x, alpha: xp.where(x >= 0, x, alpha * x),
    "prelu": lambda xp, x, alpha: xp.where(x >= 0, x, alpha * x),
    "elu": lambda xp, x: xp.where(x > 0, x, xp.expm1(xp.minimum(x, 0))),
    "hard_swish": lambda xp, x: x * xp.clip(x + 3, 0, 6) / 6,
    "gelu": _gelu,
    "softplus": lambda xp, x: xp.logaddexp(x, 0),
}

REDUCTIONS: dict[str, Meaning] = {
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "reduce_max": _reduction("max"),
    "reduce_min": _reduction("min"),
    "reduce_and": _reduction("all"),
    "reduce_or": _reduction("any"),
    "argmax": _reduction("argmax"),
    "argmin": _reduction("argmin"),
}

MOVEMENTS: dict[str, Meaning] = {
    "reshape": lambda xp, x, shape: x.reshape(shape),
    "transpose": lambda xp, x, order: x.transpose(order),
    "expand": lambda xp, x, shape: xp.broadcast_to(x, shape),
    "slice": lambda xp, x, ranges: x[tuple(slice(r.start, r.stop, r.step) for r in ranges)],
    "concat": lambda xp, *pieces, axis: xp.concatenate(pieces, axis),
    "rev": lambda xp, x, axes: xp.flip(x, axes),
    "pad": lambda xp, x, fill, widths: xp.pad(x, widths, constant_values=fill),
    "take": lambda xp, x, indices, axis: xp.take(x, indices, axis),
}

MEANINGS: dict[str, Meaning] = {
    **ELEMENTWISE,
    **REDUCTIONS,
    **MOVEMENTS,
    "matmul": lambda xp, a, b: a @ b if xp is np else xp.matmul(a, b, precision="highest"),
    "complex": lambda xp, real, imaginary: real + 1j * imaginary,
    "softmax": _softmax,
    "log_softmax": lambda xp, x, axes: xp.log(_softmax(xp, x, axes)),
    "primitive": lambda xp, *args, name, run, index: run(xp, *args)[index],
}
"""Convolutions, pools and resizes are missing: those of constants stay JAX's own primitives."""
