"""What a norm and a softmax both compute for each row, in int16."""

import math

import numpy as np

from ....graph import Tensor
from .builder import INT16, FormBuilder, Span

HALF_STEPS = 510
"""In an int8 range. What lies below the first of them rounds to zero, where an inverse root must saturate."""
OVERSHOOT = 1.6
"""A value over its rounded self is at most 1.5, for one that rounds to a single step. Other errors add a little."""
LARGEST_CORRECTION = 4.0
"""Of a first inverse root that saturated. Arguments down to a sixteenth of half a step then still come out right."""


def as_rows(b: FormBuilder, x: Tensor) -> Tensor:
    """`x` with four axes, which the functions below take. No target has to rearrange those."""
    *outer, rows, length = (1, *x.shape)
    return b.reshape(x, (1, math.prod(outer), rows, length))


def row_maxima(b: FormBuilder, x: Tensor) -> Tensor:
    """TFLM has no such reduction in int16, but has a pool. That is quickest with the rows along the depth."""
    _, outer, rows, length = x.shape
    window = {"window": (1, length), "stride": (1, 1), "padding": "VALID"}
    pooled = b.op("MAX_POOL_2D", [b.transpose(x, (0, 1, 3, 2))], (1, outer, 1, rows), like=None, **window)
    return b.reshape(b.noted(pooled, INT16), (*x.shape[:-1], 1))


def row_sums(b: FormBuilder, x: Tensor, weight: float, span: Span) -> Tensor:
    """Each row's sum times `weight`. An NPU takes it much faster as a dense layer than as a reduction."""
    weights, shape = b.constant(np.full((1, x.shape[-1]), weight)), (*x.shape[:-1], 1)
    sums = b.op("FULLY_CONNECTED", [x, weights, None], shape, keep_num_dims=True)
    return b.noted(sums, INT16, span)


def rough_inverse_root(b: FormBuilder, x: Tensor, span: Span) -> tuple[Tensor, Span]:
    """From one table in int8, for an `x` within `span`; and the span of the result."""
    result = span.power(-0.5, math.sqrt(HALF_STEPS))
    return b.table("RSQRT", x, span, result), result


def inverse_root(b: FormBuilder, x: Tensor, span: Span) -> tuple[Tensor, Span]:
    """Within about 1%, over a range of 8,000 to 1. A second table corrects the error of the first."""
    rough, rough_span = rough_inverse_root(b, x, span)
    root = b.step("MUL", x, rough, span=span.power(0.5, 1.1))
    near_one = b.step("MUL", root, rough, span=Span(0, OVERSHOOT))
    correction = b.table("RSQRT", near_one, Span(0, OVERSHOOT), Span(0, LARGEST_CORRECTION))
    result = rough_span.power(1, LARGEST_CORRECTION)
    return b.step("MUL", rough, correction, span=result), result
