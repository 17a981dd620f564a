"""Reductions, softmax and normalisations."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...tflite import limits
from .definition import Function, Unsupported, define
from .elementwise import is_real

_REDUCTIONS: dict[str, Function] = {
    "ReduceL1": lambda x, **axes: jnp.sum(jnp.abs(x), **axes),
    "ReduceL2": lambda x, **axes: jnp.sqrt(jnp.sum(x * x, **axes)),
    "ReduceLogSum": lambda x, **axes: jnp.log(jnp.sum(x, **axes)),
    "ReduceLogSumExp": lambda x, **axes: _log_sum_exp(x, **axes),
    "ReduceMax": jnp.max,
    "ReduceMean": jnp.mean,
    "ReduceMin": jnp.min,
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": lambda x, **axes: jnp.sum(x * x, **axes),
}


def _log_sum_exp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return jnp.log(jnp.exp(shifted).sum(axis, keepdims=keepdims)) + x.max(axis, keepdims=keepdims)


def _define_reduction(name: str, function: Function) -> None:
    @define(name, static="axes")
    def reduce(
        x: Array, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        chosen = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        if name == "ReduceProd":
            limits.require(
                math.prod(x.shape[axis] for axis in chosen), limits.OPERATORS, "the count of factors"
            )
        return function(x, axis=chosen, keepdims=bool(keepdims))


def _define_position(name: str, function: Function) -> None:
    @define(name)
    def position(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - function(jnp.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))


def _define_softmax(name: str, function: Callable[[Array, int], Array]) -> None:
    @define(name)
    def softmax(x: Array, *, opset: int, axis: int | None = None) -> Array:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        first = 1 if axis is None else axis % x.ndim
        return function(lax.collapse(x, first), -1).reshape(x.shape)


for _name, _function in _REDUCTIONS.items():
    _define_reduction(_name, _function)
_define_position("ArgMax", jnp.argmax)
_define_position("ArgMin", jnp.argmin)
_define_softmax("Softmax", jax.nn.softmax)
_define_softmax("LogSoftmax", jax.nn.log_softmax)


@define("GlobalAveragePool")
def global_average(x: Array) -> Array:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@define("GlobalMaxPool")
def global_maximum(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@define("CumSum", static="axis")
def running_sum(x: Array, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Array:
    axis = (axis[0] if isinstance(axis, list) else axis) % x.ndim
    if is_real(x):
        limits.require_shape([x.shape[axis]] * 2, "the matrix that sums it")
    sums = lax.cumsum(x, axis, bool(reverse))
    return sums - x if exclusive else sums


def per_channel(values: Array, x: Array) -> Array:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return values.reshape(-1, *(1,) * (x.ndim - 2))


def _standardised(x: Array, axes: Sequence[int], epsilon: float) -> Array:
    centred = x - x.mean(tuple(axes), keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(tuple(axes), keepdims=True) + epsilon)


@define("BatchNormalization")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    if training_mode or not spatial:
        raise Unsupported("in training mode" if training_mode else "with statistics for each position")
    gain = scale * lax.rsqrt(variance + epsilon)
    return x * per_channel(gain, x) + per_channel(bias - mean * gain, x)


@define("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    y = _standardised(x, range(axis % x.ndim, x.ndim), epsilon) * scale
    return y if bias is None else y + bias


@define("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    return x * lax.rsqrt((x * x).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True) + epsilon) * scale


@define("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardised(x, range(2, x.ndim), epsilon) * per_channel(scale, x) + per_channel(bias, x)


@define("GroupNormalization")
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    groups = x.reshape(x.shape[0], num_groups, -1, *x.shape[2:])
    y = _standardised(groups, range(2, groups.ndim), epsilon).reshape(x.shape)
    # Before opset 21, there is one scale and one bias for each group.
    scale, bias = (per_channel(jnp.repeat(part, x.shape[1] // part.size), x) for part in (scale, bias))
    return y * scale + bias


@define("LpNormalization")
def unit_length(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p == 1:
        return x / (jnp.abs(x).sum(axis, keepdims=True) + 1e-30)
    return x * lax.rsqrt((x * x).sum(axis, keepdims=True) + 1e-30)
