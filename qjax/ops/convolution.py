"""Convolution (weights OHWI), depthwise convolution (1HWC) and dense layers (OI)."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family, Spec
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow, wide
from ..typing import Array
from .accumulate import dot_with_zero_points, requantize
from .signatures import define_for
from .windows import Window

TYPES = "int8 uint8 int16,int8>int16 float32"
WINDOW_ATTRS = {"stride": (1, 1), "dilation": (1, 1), "padding": "SAME", "activation": "NONE"}
DENSE_ATTRS = {"activation": "NONE", "keep_num_dims": False, "weights_format": 0}


def _plus(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias


def _groups(x: Array, weights: Array) -> int:
    groups, left_over = divmod(x.shape[3], weights.shape[3])
    if left_over or not groups or weights.shape[0] % groups:
        raise QjaxError(f"weights of shape {weights.shape} (OHWI) do not fit an input of shape {x.shape}")
    return groups


def _products_then_shifts(window: Window, x: Array, weights: Array) -> Array:
    """At stride 1. In this order both gradients are one product each, with the same patches of the cotangent."""
    # With the weights transposed, XLA takes ten times as long over their gradient.
    rows = jnp.transpose(weights, (1, 2, 0, 3)).reshape(-1, x.shape[3])
    total = lax.dot_general(x, rows, (((3,), (1,)), ((), ())), precision=lax.Precision.HIGHEST)
    for axis, size, step, output, (before, _) in zip(
        (1, 2), window.size, window.dilation, window.output, window.padding, strict=True
    ):
        shifted = []
        for index, part in enumerate(jnp.split(total, size, axis=3)):
            widths, start = [(0, 0, 0)] * 4, before - index * step
            widths[axis] = (start, output - start - part.shape[axis], 0)
            shifted.append(lax.pad(part, part.dtype.type(0), widths))
        total = functools.reduce(operator.add, shifted)
    return total


def _conv_real(call: Call, x: Array, weights: Array, bias: Array | None = None) -> Array:
    window = Window.of(call, x, weights.shape[1:3])
    groups = _groups(x, weights)
    # On a CPU, XLA's gradients of matrix products are several times as fast as those of its convolution.
    if groups == 1 and (window.size == (1, 1) or (call.quantized and jax.default_backend() == "cpu")):
        # These products grow with the filters, and patches with the input's channels.
        few_filters = len(weights) <= 2 * x.shape[3]
        if few_filters and tuple(window.stride) == (1, 1) and window.size != (1, 1):
            return _plus(_products_then_shifts(window, x, weights), bias)
        rows = jnp.reshape(weights, (*weights.shape[:2], -1))
        products = (
            jnp.matmul(patches, rows[:, i].T, precision=lax.Precision.HIGHEST)
            for i, patches in enumerate(window.patch_rows(x, 0))
        )
        return _plus(functools.reduce(operator.add, products), bias)
    total = lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.transpose(weights, (1, 2, 3, 0)),
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )
    return _plus(total, bias)


def _of_channels(spec: Spec, channels: slice) -> Spec:
    return dataclasses.replace(spec, zero_point=spec.zero_point[channels]) if spec.zero_point.ndim else spec


def _conv_integer(call: Call, x: Array, weights: Array, bias: Array | None = None) -> Array:
    window = Window.of(call, x, weights.shape[1:3])
    groups = _groups(x, weights)
    per_group = weights.shape[0] // groups
    totals = []
    for group, part in enumerate(jnp.split(x, groups, axis=3)):
        channels = slice(group * per_group, (group + 1) * per_group)
        patches = jnp.concatenate(window.patch_rows(part, call.input.zero_point), axis=3)
        filters = weights[channels].reshape(per_group, -1)
        filter_spec = _of_channels(call.inputs[1], channels)
        totals.append(dot_with_zero_points(patches, filters, call.input, filter_spec))
    return requantize(call, jnp.concatenate(totals, axis=3), bias)


def _shifted_products(call: Call, x: Array, weights: Array) -> Array:
    # On a CPU this is some forty times as fast as XLA's grouped convolution.
    window = Window.of(call, x, weights.shape[1:3])
    multiplier, left_over = divmod(weights.shape[3], x.shape[3])
    if left_over or weights.shape[0] != 1:
        raise QjaxError(f"weights of shape {weights.shape} (1HWC) do not fit an input of shape {x.shape}")
    if multiplier > 1:
        x = jnp.repeat(x, multiplier, axis=3)
    rows = weights.reshape(-1, weights.shape[3])
    products = (copy.astype(rows.dtype) * rows[i] for i, copy in enumerate(window.shifted_copies(x, 0)))
    return functools.reduce(operator.add, products)


def _depthwise_real(call: Call, x: Array, weights: Array, bias: Array | None = None) -> Array:
    return _plus(_shifted_products(call, x, weights), bias)


def _depthwise_integer(call: Call, x: Array, weights: Array, bias: Array | None = None) -> Array:
    may_overflow = x.dtype == np.int16 and weights.shape[1] * weights.shape[2] >= 512
    accumulator = wide if may_overflow else narrow
    centred_weights = accumulator(weights) - call.inputs[1].zero_point
    total = _shifted_products(call, (narrow(x) - call.input.zero_point).astype(np.int16), centred_weights)
    return requantize(call, total, bias)


def _rows(call: Call, x: Array, weights: Array) -> Array:
    if call["weights_format"]:
        raise QjaxError("the weights are shuffled for one CPU kernel; convert the model with plain weights")
    depth = weights.shape[1]
    if x.size % depth or (call["keep_num_dims"] and x.shape[-1] != depth):
        raise QjaxError(f"weights of shape {weights.shape} (OI) do not fit an input of shape {x.shape}")
    return x if call["keep_num_dims"] else x.reshape(-1, depth)


def _dense_real(call: Call, x: Array, weights: Array, bias: Array | None = None) -> Array:
    return _plus(jnp.matmul(_rows(call, x, weights), weights.T, precision=lax.Precision.HIGHEST), bias)


def _dense_integer(call: Call, x: Array, weights: Array, bias: Array | None = None) -> Array:
    total = dot_with_zero_points(_rows(call, x, weights), weights, call.input, call.inputs[1])
    return requantize(call, total, bias, round_once=call.arithmetic == "litert")


define_layer = functools.partial(
    define_for, TYPES, family=Family.CONVOLUTION, weights=(1, 0), bias=2, max_gain=127
)

define_layer("CONV_2D", _conv_real, _conv_integer, attrs=WINDOW_ATTRS)
define_layer("DEPTHWISE_CONV_2D", _depthwise_real, _depthwise_integer, attrs=WINDOW_ATTRS, weights=(1, 3))
define_layer(
    "FULLY_CONNECTED", _dense_real, _dense_integer, attrs=DENSE_ATTRS, family=Family.MATMUL, may_widen=True
)
