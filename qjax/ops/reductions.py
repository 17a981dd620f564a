"""Reductions over constant axes."""

import math

import numpy as np

from ..definition import Call
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow, rescale, wide
from ..fixedpoint.scales import Array, divide, namespace, quantize_multiplier
from .conversion import centred
from .registry import define


def resolve_axes(axes: np.ndarray, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    listed = [int(axis) for axis in np.ravel(axes)]
    if any(not -rank <= axis < rank for axis in listed):
        raise QjaxError(f"the axes are {listed}, and the input has only {rank}")
    return tuple(sorted({axis % rank for axis in listed}))


def _mean_real(call: Call, x: Array, axes: np.ndarray) -> Array:
    return x.mean(axis=resolve_axes(axes, x.ndim), keepdims=call["keep_dims"])


def mean_multiplier(call: Call, count: int) -> tuple[Array, Array]:
    """The multiplier and shift from a sum to its mean: the division by the count is folded in."""
    multiplier, shift = quantize_multiplier(divide(call.input.scale, call.output.scale))
    extra = namespace(shift).minimum(min(count.bit_length() - 1, 32), 31 + shift)
    return narrow((wide(multiplier) << wide(extra)) // count), shift - extra


def _mean_integer(call: Call, x: Array, axes: np.ndarray) -> Array:
    over = resolve_axes(axes, x.ndim)
    count = math.prod(x.shape[axis] for axis in over)
    total = centred(call, x).sum(axis=over, keepdims=call["keep_dims"], dtype=np.int32)
    return rescale(total, *mean_multiplier(call, count)) + call.output.zero_point


define("MEAN", _mean_real, _mean_integer, attrs={"keep_dims": False}, static=(1,))
