"""Operators that pass integers on, unchanged or rescaled exactly as TFLM rescales.

Vela works out a convolution's multiplier in float64, as TFLM does, and never removes one. So a 1x1 depthwise
convolution with weights of 1 can stand for any rescaling, and can keep two operators apart.
"""

import dataclasses
import math

import numpy as np

from qjax.graph import Tensor
from qjax.graph.builder import Builder
from qjax.targets.rules import operands as on

JUST_ABOVE_ONE = 1 + 2**-20
"""A multiplier that is 1 when cut to 16 bits, however float32 rounds its scales. One just below 1 is not."""


def can_be_copied(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(tensor.scale, float) and tensor.dtype.itemsize <= 2


def _as_image(b: Builder, x: Tensor) -> Tensor:
    *outer, width, depth = on.as_4d(x.shape)
    return b.reshape(x, (1, math.prod(outer), width, depth))


def unit_weights(b: Builder, x: Tensor, shape: tuple[int, ...], scale: float, sign: int = 1) -> Tensor:
    """Weights for `x` that are all one step from zero."""
    if x.dtype == np.uint8:
        return b.constant(np.full(shape, 128 + sign), np.uint8, scale, 128)
    return b.constant(np.full(shape, sign), np.int8, scale)


def rescaled(
    b: Builder, x: Tensor, like: Tensor, factor: float = 1.0, offset: int = 0, activation: str = "NONE"
) -> Tensor:
    """`factor` times `x`, in the format of `like`. `offset` is added first, in steps of `x`."""
    image = _as_image(b, x)
    depth = image.shape[3]
    weights = unit_weights(b, x, (1, 1, 1, depth), abs(factor), 1 if factor > 0 else -1)
    # With an int64 bias, an int16 convolution keeps only 16 bits of its multiplier. That is enough for a copy,
    # which then suits an Ethos-U85 too.
    is_wide_copy = x.dtype == np.int16 and 0 <= x.scale * weights.scale / like.scale - 1 < 2**-16
    bias = b.constant(np.full(depth, offset), np.int64 if is_wide_copy else np.int32, x.scale * weights.scale)
    attrs = {"stride": (1, 1), "padding": "VALID", "activation": activation}
    y = b.op("DEPTHWISE_CONV_2D", (image, weights, bias), image.shape, like=like, **attrs)
    return b.reshape(y, x.shape)


def convolved_copy(b: Builder, x: Tensor) -> Tensor:
    return rescaled(b, x, x)


def pooled_copy(b: Builder, x: Tensor) -> Tensor:
    """It needs no weights, and takes fewer cycles than `convolved_copy`."""
    image = _as_image(b, x)
    y = b.op("MAX_POOL_2D", [image], image.shape, window=(1, 1), stride=(1, 1))
    return b.reshape(y, x.shape)


def relabelled(b: Builder, x: Tensor, scale: float, zero_point: int | None = None) -> Tensor:
    """The same integers, with another scale and, if one is given, another zero point."""
    zero_point = x.zero_point if zero_point is None else zero_point
    like = dataclasses.replace(x, scale=scale, zero_point=zero_point)
    if on.same_format(x, like):
        return x
    if x.data is not None:
        return like
    factor = like.scale / x.scale * JUST_ABOVE_ONE
    return rescaled(b, x, like, factor=factor, offset=x.zero_point - zero_point)
