"""Transposed convolution. Its operands are the result's shape, the weights (OHWI), the input and the bias.

It runs as an ordinary convolution with one group of output channels for each position within a stride, so
nothing is multiplied by an inserted zero.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Function, Spec, as_tuple
from ..errors import QjaxError
from ..fixedpoint.scales import namespace
from ..typing import Array
from .convolution import WINDOW_ATTRS, define_layer
from .registry import lookup
from .windows import Window


def _forward_window(call: Call, shape: np.ndarray, weights: Array, x: Array) -> Window:
    """The window of the convolution that this one is the transpose of."""
    stated = tuple(np.ravel(shape).tolist()) if call.output.shape is None else call.output.shape
    if not len(stated) == weights.ndim == x.ndim == 4 or (stated[3], x.shape[3]) != weights.shape[::3]:
        raise QjaxError(
            f"weights of shape {weights.shape} (OHWI) do not lead from shape {x.shape} to {stated} (NHWC)"
        )
    if call["padding"] not in ("SAME", "VALID") or min(*call["stride"], *stated[1:]) < 1:
        raise QjaxError(
            f"the padding is {call['padding']!r} and must be 'SAME' or 'VALID'; "
            f"the stride {call['stride']} and the result's shape {stated} must be positive"
        )
    return Window(stated[1:3], weights.shape[1:3], call["stride"], (1, 1), call["padding"] == "SAME")


def _by_phase(weights: Array, stride: tuple[int, int], zero: Array | int) -> Array:
    """Filters for each phase, row by row and then by channel, with their elements in reading order."""
    xp = namespace(weights, zero)
    filters, height, width, depth = weights.shape
    rows, columns = -(-height // stride[0]), -(-width // stride[1])
    extra = ((0, 0), (0, rows * stride[0] - height), (0, columns * stride[1] - width), (0, 0))
    weights = xp.pad(weights, extra, constant_values=xp.asarray(zero).astype(weights.dtype))
    weights = weights.reshape(filters, rows, stride[0], columns, stride[1], depth)[:, ::-1, :, ::-1]
    return weights.transpose(2, 4, 0, 1, 3, 5).reshape(-1, rows, columns, depth)


def _repeated(per_channel: Array, phases: int) -> Array:
    return namespace(per_channel).tile(per_channel, phases) if np.ndim(per_channel) else per_channel


def _transposed(
    convolve: Function, call: Call, shape: np.ndarray, weights: Array, x: Array, bias: Array | None
) -> Array:
    window = _forward_window(call, shape, weights, x)
    (down, across), phases = window.stride, window.stride[0] * window.stride[1]
    weight_spec, x_spec = call.inputs[1:3]
    exact = not jnp.issubdtype(x.dtype, jnp.floating)
    zero = weight_spec.zero_point.ravel()[0] if weights.dtype == np.uint8 else 0
    filters = _by_phase(weights, window.stride, zero)

    starts = [before if window.same else 0 for before, _ in window.padding]
    sides = zip(starts, window.image, window.stride, filters.shape[1:3], x.shape[1:3], strict=True)
    widths = [(side - 1, -(-(start + end) // step) - size, 0) for start, end, step, side, size in sides]
    fill = jnp.asarray(x_spec.zero_point if exact else 0).astype(x.dtype)
    x = lax.pad(x, fill, [(0, 0, 0), *widths, (0, 0, 0)])

    scale, zero_point = (_repeated(part, phases) for part in (weight_spec.scale, weight_spec.zero_point))
    filter_spec = Spec(filters.shape, weight_spec.dtype, scale, zero_point)
    specs = [dataclasses.replace(x_spec, shape=x.shape), filter_spec]
    if bias is not None:
        # TFLM widens an int16 bias to 64 bits.
        dtype = np.dtype(np.int64) if call.inputs[3].dtype == np.int16 else call.inputs[3].dtype
        bias = _repeated(bias, phases)
        specs.append(Spec(bias.shape, dtype))
    attrs = {**call.attrs, **WINDOW_ATTRS, "padding": "VALID"}
    output = dataclasses.replace(call.output, shape=None)
    (y,) = as_tuple(convolve(Call(attrs, tuple(specs), (output,), call.arithmetic), x, filters, bias))

    batch, rows, columns, _ = y.shape
    y = y.reshape(batch, rows, columns, down, across, -1).transpose(0, 1, 3, 2, 4, 5)
    y = y.reshape(batch, rows * down, columns * across, -1)
    return y[:, starts[0] : starts[0] + window.image[0], starts[1] : starts[1] + window.image[1]]


def _real(call: Call, shape: np.ndarray, weights: Array, x: Array, bias: Array | None = None) -> Array:
    return _transposed(lookup("CONV_2D").real, call, shape, weights, x, bias)


def _integer(call: Call, shape: np.ndarray, weights: Array, x: Array, bias: Array | None = None) -> Array:
    return _transposed(lookup("CONV_2D").evaluate, call, shape, weights, x, bias)


_ATTRS = {"stride": (1, 1), "padding": "SAME", "activation": "NONE"}

define_layer("TRANSPOSE_CONV", _real, _integer, attrs=_ATTRS, static=(0,), bias=3, data=2, result_shape=0)
