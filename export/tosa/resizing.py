"""Resizing. Whole factors become repetition and a depthwise filter, which every Ethos-U can run."""

import math
from fractions import Fraction

import numpy as np

from qjax.core.operator import Call, Spec
from qjax.graph.builder import replaced

from ..lowering.builder import Operand, Results, Shape
from ..lowering.nodes import from_definition
from .builder import INT8, INT16, INT32, INT48, TosaBuilder
from .flatbuffer import BILINEAR, NEAREST, TYPE_CODES
from .level import LARGEST_RESIZE
from .windows import window_attributes

Side = tuple[Fraction, Fraction]
"""The step between the positions that are sampled along an axis, and the first of them."""
Sums = tuple[Operand, int]
"""Weighted sums of pixels, and their scale."""

_LARGEST_FACTOR = 16


def _resize(builder: TosaBuilder, x: Operand, shape: Shape, sides: list[Side], mode: int) -> Sums | None:
    """TOSA's RESIZE, or None if this is beyond it."""
    scale, offset, border = [], [], []
    for (step, first), source, target in zip(sides, x.shape[1:3], shape[1:3], strict=True):
        one = math.lcm(step.denominator, first.denominator)
        beyond = int((first + step * (target - 1) - (source - 1)) * one)
        fits = one <= 2048 and 1 / LARGEST_RESIZE <= step < 16 and -16 * one <= beyond < one
        if not fits or max(source, target) >= 2**14:
            return None
        scale += [one, int(step * one)]
        offset.append(int(first * one))
        border.append(beyond)
    dtype = x.dtype if mode == NEAREST else INT48 if x.dtype == INT16 else INT32
    operands = [x, *map(builder.shape, (scale, offset, border))]
    return builder.emit("RESIZE", operands, shape, dtype, mode=mode), scale[0] * scale[2]


def _repeated(builder: TosaBuilder, x: Operand, factors: list[int]) -> Operand:
    batch, height, width, depth = x.shape
    shape = (batch, height * factors[0], width * factors[1], depth)
    if factors in ([2, 2], [4, 4], [8, 8]) and x.dtype.itemsize < 4 and min(height, width) > 1:
        sides = [(Fraction(1, factor), Fraction(1 - factor, 2 * factor)) for factor in factors]
        if resized := _resize(builder, x, shape, sides, NEAREST):
            return resized[0]
    x = builder.concatenate([x] * factors[1], 3)
    return builder.reshape(builder.concatenate([x] * factors[0], 2), shape)


def _filtered(builder: TosaBuilder, x: Operand, shape: Shape, sides: list[Side]) -> Sums | None:
    """As `_resize`, for whole factors: a box filter over repeated pixels is a linear blend."""
    factors = [step.denominator for step, _ in sides]
    if any(step.numerator != 1 or first not in (0, (step - 1) / 2) for step, first in sides):
        return None
    if max(factors) > _LARGEST_FACTOR:
        return None
    x, filters = _repeated(builder, x, factors), []
    for axis, (factor, (_, first)) in enumerate(zip(factors, sides, strict=True), 1):
        filters.append(np.convolve(np.ones(factor), [1, 1] if first else [1]))
        before, size = factor // 2 if first else 0, x.shape[axis]
        places = np.arange(shape[axis] + len(filters[-1]) - 1) - before
        edges = [builder.along(x, axis, start, start + 1) for start in (0, size - 1)]
        middle = builder.along(x, axis, 0, min(size, int(places[-1]) + 1))
        after = int(np.sum(places >= size))
        x = builder.concatenate([*[edges[0]] * before, middle, *[edges[1]] * after], axis)
    kernel = np.outer(filters[0], filters[1]).astype(INT8)
    accumulator = INT48 if x.dtype == INT16 else INT32
    weights = np.broadcast_to(kernel[:, :, None, None], (*kernel.shape, shape[3], 1))
    x_zero = np.zeros(1, INT8 if x.dtype == np.uint8 else x.dtype)
    operands = [x, weights, np.zeros(shape[3], accumulator), x_zero, np.zeros(1, INT8)]
    attributes = {**window_attributes((0, 0, 0, 0)), "acc_type": TYPE_CODES[accumulator.name]}
    return builder.emit("DEPTHWISE_CONV2D", operands, shape, accumulator, **attributes), int(kernel.sum())


def bilinear(builder: TosaBuilder, op: str, call: Call, x: Operand, size: np.ndarray) -> Results:
    shape, centred = call.output.shape, bool(call["half_pixel_centers"])
    if x.shape in (shape, (shape[0], 1, 1, shape[3])):
        return builder.broadcast(x, shape)
    sides = []
    for source, target in zip(x.shape[1:3], shape[1:3], strict=True):
        span, steps = (source - 1, target - 1) if call["align_corners"] and target > 1 else (source, target)
        if x.dtype == np.uint8:
            sides.append((Fraction(span, steps), (Fraction(span, steps) - 1) / 2 if centred else Fraction(0)))
        else:
            step = (1024 * span + steps // 2) // steps
            sides.append((Fraction(step, 1024), Fraction(step // 2 - 512 if centred else 0, 1024)))
    # LiteRT blends uint8 in float32, which is exact for weights of seven bits.
    exact = x.dtype != np.uint8 or all(128 % part.denominator == 0 for side in sides for part in side)
    resized = None
    if exact:
        resized = _filtered(builder, x, shape, sides) or _resize(builder, x, shape, sides, BILINEAR)
    if resized is None or (x.dtype == INT16 and resized[1] > 2**13):
        return from_definition(builder, op, call, x, size)
    total, one = resized
    shift = 2 - one.bit_length()
    if x.dtype == np.uint8:
        return builder.rescale(total, (2**30, shift), x.dtype, zero_points=(0, 128), once=True)
    # A multiplier just above a power of two sends ties away from zero.
    total = builder.rescale(total) if x.dtype == INT16 else total
    return builder.rescale(total, (2**30 + 1, shift), x.dtype, once=True)


def nearest(builder: TosaBuilder, op: str, call: Call, x: Operand, size: np.ndarray) -> Results:
    shape = call.output.shape
    factors = [target // source for source, target in zip(x.shape[1:3], shape[1:3], strict=True)]
    pixels = np.arange(math.prod(x.shape[1:3]), dtype=np.int32).reshape(1, *x.shape[1:3], 1)
    specs = [Spec(replaced(replaced(s, 0, 1), 3, 1), INT32) for s in (x.shape, shape)]
    on_positions = Call(call.attrs, (specs[0], call.inputs[1]), (specs[1],))
    (picked,) = from_definition(builder, op, on_positions, pixels, size)
    if np.array_equal(np.asarray(picked), pixels.repeat(factors[0], 1).repeat(factors[1], 2)):
        return _repeated(builder, x, factors)
    return from_definition(builder, op, call, x, size)
