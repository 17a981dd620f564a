"""Arithmetic, logic, activations and casts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array, lax

from .definition import Function, Unsupported, define

_UNBOUNDED = 1e38
"""Exporters write the largest float for a bound that is absent."""

_UNARY: dict[str, Function] = {
    "Abs": jnp.abs,
    "Cos": jnp.cos,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "HardSwish": jax.nn.hard_swish,
    "Identity": lambda x: x,
    "IsNaN": jnp.isnan,
    "Log": jnp.log,
    "Mish": jax.nn.mish,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Reciprocal": jnp.reciprocal,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Sqrt": jnp.sqrt,
    "Tanh": jnp.tanh,
}
_COMBINED: dict[str, Function] = {
    "Add Sum": jnp.add,
    "And": jnp.logical_and,
    "Equal": jnp.equal,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Max": jnp.maximum,
    "Min": jnp.minimum,
    "Mul": jnp.multiply,
    "Or": jnp.logical_or,
    "Sub": jnp.subtract,
    "Xor": jnp.logical_xor,
}


def _define_plain(names: str, function: Function, is_unary: bool) -> None:
    define(names)(lambda x, *others: function(x) if is_unary else functools.reduce(function, others, x))


for _names, _function in (_UNARY | _COMBINED).items():
    _define_plain(_names, _function, _names in _UNARY)


def is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@define("Div")
def divide(a: Array, b: Array) -> Array:
    return a / b if is_real(a) else lax.div(*jnp.broadcast_arrays(a, b))


@define("Mod")
def remainder(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if is_real(a):
        raise Unsupported("of real numbers")
    return jnp.fmod(a, b) if fmod else jnp.mod(a, b)


@define("Pow")
def power(x: Array, exponent: Array) -> Array:
    if not is_real(x):
        raise Unsupported("of integers")
    return x ** exponent.astype(x.dtype)


@define("Mean")
def mean(x: Array, *others: Array) -> Array:
    return sum(others, x) / (1 + len(others))


@define("Where")
def where(mask: Array, if_true: Array, if_false: Array) -> Array:
    return jnp.where(mask, if_true, if_false)


@define("Clip", static="min max")
def clip(x: Array, min: float | list[float] | None = None, max: float | list[float] | None = None) -> Array:
    for function, bound in ((jnp.maximum, min), (jnp.minimum, max)):
        value = np.inf if bound is None else np.asarray(bound).item()
        if abs(value) < (_UNBOUNDED if is_real(x) else 2**31):
            x = function(x, value)
    return x


@define("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jax.nn.leaky_relu(x, alpha)


@define("PRelu")
def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x >= 0, x, slope * x)


@define("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@define("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@define("Selu")
def selu(x: Array, *, alpha: float = 1.67326324, gamma: float = 1.05070099) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@define("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return alpha * jax.nn.elu(x / alpha)


@define("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate == "tanh")


@define("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@define("Dropout", static="training_mode")
def dropout(x: Array, ratio: object = None, training_mode: bool | None = None, *, seed: int = 0) -> Array:
    if training_mode:
        raise Unsupported("in training mode")
    return x


def held_type(element_type: int) -> np.dtype:
    """The type in which the graph computes what the file holds in one of ONNX's."""
    name = onnx.TensorProto.DataType.Name(element_type)
    if name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"):
        return np.dtype(np.float32)
    if name in ("INT64", "UINT64", "UINT32"):
        return np.dtype(np.int32)
    if name in ("BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32"):
        return np.dtype(name.lower())
    raise Unsupported(f"with the type {name}")


def _converted(x: Array, dtype: np.dtype) -> Array:
    if is_real(x) and dtype.kind in "iu":
        raise Unsupported("from real numbers to integers")
    return x.astype(dtype)


@define("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "") -> Array:
    return _converted(x, held_type(to))


@define("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "") -> Array:
    return _converted(x, like.dtype)
