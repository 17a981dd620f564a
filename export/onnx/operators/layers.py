"""Matrix products, convolutions and pools."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...tflite import limits
from .definition import define
from .reductions import per_channel

Sizes = list[int] | None
Widths = list[tuple[int, int]]


@define("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@define("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = (a.T if transA else a) @ (b.T if transB else b) * alpha
    return y if c is None else y + c * beta


@define("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation, *operands, optimize="greedy")


@dataclasses.dataclass(frozen=True)
class _Window:
    """Each field has an entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @classmethod
    def of(cls, kernel: Sequence[int], strides: Sizes, dilations: Sizes) -> "_Window":
        window = cls(kernel, strides or [1] * len(kernel), dilations or [1] * len(kernel))
        if min(*window.kernel, *window.strides, *window.dilations) < 1:
            raise ValueError("its kernel, strides and dilations must be positive")
        limits.require_shape(window.spans, "its window")
        return window

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True)]

    def padding(self, sizes: Sequence[int], pads: Sizes, auto_pad: str) -> Widths:
        if not auto_pad.startswith("SAME"):
            return _pairs(pads, len(sizes))
        axes = zip(sizes, self.spans, self.strides, strict=True)
        return _halves(
            [max((size - 1) // step * step + span - size, 0) for size, span, step in axes], auto_pad
        )


def _pairs(pads: Sizes, count: int) -> Widths:
    return list(zip(pads[:count], pads[count:], strict=True)) if pads else [(0, 0)] * count


def _halves(totals: Sequence[int], auto_pad: str) -> Widths:
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if auto_pad == "SAME_UPPER" else [(more, less) for less, more in halves]


@define("Conv")
def convolution(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window = _Window.of(weights.shape[2:], strides, dilations)
    widths = window.padding(x.shape[2:], pads, auto_pad)
    y = lax.conv_general_dilated(
        x, weights, window.strides, widths, rhs_dilation=window.dilations, feature_group_count=group
    )
    return y if bias is None else y + per_channel(bias, y)


@define("ConvTranspose")
def transposed_convolution(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    inputs, outputs, *kernel = weights.shape
    window, sizes = _Window.of(kernel, strides, dilations), np.array(x.shape[2:])
    extra, crops = output_padding or [0] * len(kernel), _pairs(pads, len(kernel))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(kernel) :] if output_shape else sizes * window.strides
        crops = _halves(((sizes - 1) * window.strides + window.spans + extra - wanted).tolist(), auto_pad)
    axes = zip(window.spans, crops, extra, strict=True)
    widths = [(span - 1 - low, span - 1 - high + more) for span, (low, high), more in axes]
    limits.require_shape([inputs, outputs * group, *np.add(window.spans, window.strides)], "its weights")
    swapped = (
        weights.reshape(group, -1, outputs, *kernel).swapaxes(1, 2).reshape(group * outputs, -1, *kernel)
    )
    flipped = jnp.flip(swapped, tuple(range(2, x.ndim)))
    y = lax.conv_general_dilated(
        x, flipped, [1] * len(kernel), widths, window.strides, window.dilations, feature_group_count=group
    )
    return y if bias is None else y + per_channel(bias, y)


def _rounded_up(sizes: Sequence[int], window: _Window, widths: Widths) -> Widths:
    """The padding with which a last, partial window counts too, unless it would start in the padding."""
    result = []
    for size, span, step, (low, high) in zip(sizes, window.spans, window.strides, widths, strict=True):
        last = min(math.ceil((size + low + high - span) / step), (size + low - 1) // step)
        result.append((low, max(high, last * step + span - size - low)))
    return result


def _pooled(x: Array, window: _Window, widths: Widths, takes_maximum: bool) -> Array:
    if max(window.dilations) > 1:
        limits.require(sum(window.kernel), limits.OPERATORS, "the count of operators")
    start, combine = (-np.inf, lax.max) if takes_maximum else (0.0, lax.add)
    geometry = (1, 1, *window.kernel), (1, 1, *window.strides), [(0, 0), (0, 0), *widths]
    return lax.reduce_window(x, start, combine, *geometry, window_dilation=(1, 1, *window.dilations))


@define("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Array:
    window = _Window.of(kernel_shape, strides, dilations)
    widths = window.padding(x.shape[2:], pads, auto_pad)
    return _pooled(x, window, _rounded_up(x.shape[2:], window, widths) if ceil_mode else widths, True)


@define("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window = _Window.of(kernel_shape, strides, dilations)
    widths = window.padding(x.shape[2:], pads, auto_pad)
    sums = _pooled(x, window, _rounded_up(x.shape[2:], window, widths) if ceil_mode else widths, False)
    limits.require_shape(sums.shape, "its result")
    counts = np.ones(())
    for axis, (low, high) in enumerate(widths):
        size, step = x.shape[2 + axis], window.dilations[axis]
        first, end = (-low, size + high) if count_include_pad else (0, size)
        starts = np.arange(sums.shape[2 + axis]) * window.strides[axis] - low
        before, until = (np.clip(-((starts - edge) // step), 0, kernel_shape[axis]) for edge in (first, end))
        counts = np.multiply.outer(counts, until - before)
    return sums / counts.astype(np.float32)
