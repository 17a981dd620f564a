"""Multiplication by a fixed-point scale, in the NPU's three rounding modes."""

import enum

import numpy as np

from qjax.emulator.stream import Registers

_Offsets = tuple[np.ndarray, np.ndarray | None]


class Rounding(enum.IntEnum):
    DOUBLE = 0  # half up at bit 31, then half away from zero
    TRUNCATE = 1  # towards zero
    NATURAL = 2  # half up


def rounding_of(registers: Registers, name: str) -> Rounding:
    return Rounding(registers.choice(f"{name}_PRECISION", 14, 2, options=3))


class Scale:
    """`multiplier / 2**shift`. Each is one number, or an array that broadcasts against the values."""

    def __init__(self, multiplier: int | np.ndarray, shift: int | np.ndarray, rounding: Rounding) -> None:
        self.rounding = rounding
        self._multiplier = np.array(multiplier, np.int64, ndmin=1)
        self._shift = np.array(shift, np.int64, ndmin=1)
        self._is_identity = bool((self._multiplier == 1).all() and not self._shift.any())
        self._offsets = _offsets(self._shift, rounding)
        shift = int(self._shift.max())
        room = (1 << 63) - (1 << shift >> 1) - (1 << 31)
        self._largest_in_64_bits = room // max(int(self._multiplier.max()), 1)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Takes int64 values, and may overwrite them."""
        if self._is_identity:
            return values
        if max(int(values.max()), -int(values.min())) <= self._largest_in_64_bits:
            return _scale(values, self._multiplier, self._shift, self._offsets)
        values, multiplier, shift = (each.astype(object) for each in (values, self._multiplier, self._shift))
        exact = _scale(values, multiplier, shift, _offsets(shift, self.rounding))
        return exact.clip(-(1 << 60), 1 << 60).astype(np.int64)  # every output saturates long before


def _offsets(shift: np.ndarray, rounding: Rounding) -> _Offsets:
    """What is added to a product before the shift, and what more if it is negative."""
    if rounding == Rounding.TRUNCATE:
        return np.zeros_like(shift), (1 << shift) - 1
    half = (shift > 0).astype(shift.dtype) << np.maximum(shift - 1, 0)
    if rounding == Rounding.NATURAL or shift.max() <= 31:
        return half, None
    first_half = (shift > 31).astype(shift.dtype) << 30
    return half + first_half, -2 * first_half


def _scale(values: np.ndarray, multiplier: np.ndarray, shift: np.ndarray, offsets: _Offsets) -> np.ndarray:
    offset, if_negative = offsets
    values *= multiplier
    if if_negative is not None:
        correction = values >> (127 if values.dtype == object else 63)  # all ones where negative
        correction &= if_negative
        values += correction
    values += offset
    values >>= shift
    return values
