"""The one place where constants are rounded: for training, freezing, calibration and estimates alike."""

import dataclasses

import numpy as np

from ...core.binding import bind
from ...core.operator import Spec
from ...core.portable import stop_gradient
from ...core.qarray import QArray, along
from ...fixedpoint.scales import namespace, quantize_real
from ...graph import Tensor
from ...ops.registry import OPERATORS
from ...typing import Array
from ..plan.plan import Weights


def quantize(values: Array, spec: Spec, levels: tuple[int, int] | None = None) -> QArray:
    """Real values in the format of `spec`, or within its narrower `levels`. JAX arrays keep a gradient."""
    values = values.astype(np.float32)
    if namespace(values, spec.scale, spec.zero_point) is not np:
        return bind(OPERATORS["QUANTIZE"], [QArray(values)], [spec], {"levels": levels})[0]
    scale, zero_point = (along(part, spec.axis, values.ndim) for part in (spec.scale, spec.zero_point))
    integers = quantize_real(values, scale, zero_point, *(levels or spec.limits)).astype(spec.dtype)
    return QArray(integers, spec.scale, spec.zero_point, axis=spec.axis)


def quantize_weights(tensor: Tensor, weights: Weights, values: Array, scale: Array) -> QArray:
    """Each weight gets its gradient, clipped or not: the scale follows the largest, so none is held back."""
    zero_point = np.full(np.shape(scale), weights.zero_point, np.int32)
    spec = Spec(tensor.shape, tensor.dtype, scale, zero_point, weights.axis or 0)
    rounded = quantize(stop_gradient(values), spec, weights.levels)
    if rounded.real is None:
        return rounded
    return dataclasses.replace(rounded, real=rounded.real + (values - stop_gradient(values)))


def simulate_weights(tensor: Tensor, weights: Weights, values: np.ndarray, scale: Array) -> np.ndarray:
    """The real numbers that `values` round to."""
    scale = np.maximum(scale, np.float32(weights.lowest_scale))
    return np.asarray(quantize_weights(tensor, weights, values, scale).to_float())
