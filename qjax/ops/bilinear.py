"""Bilinear resizing of height and width."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family, Scale, Spec
from ..errors import QjaxError
from ..fixedpoint.floats import to_24_bits
from ..fixedpoint.rounding import narrow, wide
from ..fixedpoint.scales import fence
from ..typing import Array
from .signatures import ALL_TYPES, define_for


class Side(NamedTuple):
    """For each output position along one axis: its two neighbours in the input, and their weights."""

    indices: tuple[Array, Array]
    weights: tuple[np.ndarray, np.ndarray]


def _side(call: Call, source: int, target: int, fixed_point: bool) -> Side:
    span, steps = (source - 1, target - 1) if call["align_corners"] and target > 1 else (source, target)
    centred = bool(call["half_pixel_centers"])
    position: Array
    if fixed_point:
        one, step = 1024, (1024 * span + steps // 2) // steps
        position = np.arange(target, dtype=np.int32) * step + centred * (step // 2 - 512)
    else:
        one, half = 1, np.float32(centred / 2)
        ratio = np.float32(span) / np.float32(steps)
        position = (np.arange(target, dtype=np.float32) + half) * ratio - half
    lower, upper = (np.clip(index, 0, source - 1) for index in (position // one, -(-position // one)))
    fraction = position - lower * one
    return Side((narrow(lower), narrow(upper)), (one - fraction, fraction))


def _sides(call: Call, x: Array | Spec, size: np.ndarray, fixed_point: bool = False) -> list[Side]:
    if len(x.shape) != 4 or size.size != 2 or size.min() < 1:
        raise QjaxError(
            f"shape {x.shape} must be NHWC, and the new size {size.tolist()} two positive numbers"
        )
    if call["align_corners"] and call["half_pixel_centers"]:
        raise QjaxError("align_corners and half_pixel_centers are both set, and only one may be")
    return [_side(call, x.shape[1 + i], int(target), fixed_point) for i, target in enumerate(size.ravel())]


def _take(x: Array, index: Array, axis: int) -> Array:
    return jnp.take(x, index, axis=axis, mode="clip")


def _down(axis: int, weight: np.ndarray) -> np.ndarray:
    return weight.reshape(-1, *[1] * (3 - axis))


def _blend(x: Array, sides: list[Side]) -> Array:
    for axis, side in enumerate(sides, 1):
        pairs = zip(*side, strict=True)
        first, second = (_take(x, i, axis) * _down(axis, weight).astype(x.dtype) for i, weight in pairs)
        x = first + second
    return x


def _blend_as_float32(x: Array, rows: Side, columns: Side) -> Array:
    """LiteRT blends uint8 in float32. This gives its bits from integers, with 52 fraction bits."""

    def split(axis: int, weight: np.ndarray) -> tuple[Array, Array]:
        fraction, exponent = np.frexp(_down(axis, weight))
        return wide(fraction * 2**24), wide(exponent) - 24

    total: Array | int = 0
    for column, column_weight in zip(*columns, strict=True):
        for row, row_weight in zip(*rows, strict=True):
            (first, first_exponent), (second, second_exponent) = split(1, row_weight), split(2, column_weight)
            term = to_24_bits(_take(fence(to_24_bits(wide(_take(x, row, 1)) * first)), column, 2) * second)
            shift = jnp.add(first_exponent, second_exponent) + 52
            total = fence(to_24_bits(total + (term << jnp.maximum(shift, 0) >> jnp.maximum(-shift, 0))))
    return narrow(to_24_bits(wide(total) + 2**51) >> 52)


def whole_sides(call: Call, x: Array | Spec, size: np.ndarray) -> list[Side] | None:
    """Rows and columns with weights in 1024ths. None for uint8 where LiteRT's float32 would round."""
    if x.dtype != np.uint8:
        return _sides(call, x, size, fixed_point=True)
    sides = _sides(call, x, size)
    # Weights of seven bits leave float32 nothing to round.
    if any(np.any(side.weights[1] * 128 % 1) for side in sides):
        return None
    return [Side(indices, (lower * 1024, upper * 1024)) for indices, (lower, upper) in sides]


def _integer(call: Call, x: Array, size: np.ndarray) -> Array:
    sides = whole_sides(call, x, size)
    if sides is None:
        return _blend_as_float32(x, *_sides(call, x, size))
    total = _blend(wide(x) if x.dtype == np.int16 else narrow(x), sides)
    return narrow((total + 2**19 - (total < 0)) >> 20)


define_for(
    ALL_TYPES,
    "RESIZE_BILINEAR",
    lambda call, x, size: _blend(x, _sides(call, x, size)),
    _integer,
    Scale.SAME,
    {"align_corners": False, "half_pixel_centers": False},
    static=(1,),
    family=Family.RESIZE,
)
