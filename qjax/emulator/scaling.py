"""Multiplication by a fixed-point scale, in the NPU's three rounding modes."""

import enum
from dataclasses import dataclass

import numpy as np

from qjax.emulator.stream import Registers


class Rounding(enum.IntEnum):
    DOUBLE = 0  # half up at bit 31, then half away from zero
    TRUNCATE = 1  # towards zero
    NATURAL = 2  # half up


def rounding_of(registers: Registers, name: str) -> Rounding:
    return Rounding(registers.choice(f"{name}_PRECISION", 14, 2, options=3))


@dataclass(frozen=True)
class Scale:
    """`multiplier / 2**shift`. Each is one number, or an array that broadcasts against the values."""

    multiplier: int | np.ndarray
    shift: int | np.ndarray
    rounding: Rounding

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Takes int64 values, and may overwrite them."""
        multiplier, shift = np.asarray(self.multiplier), np.asarray(self.shift)
        largest_multiplier, largest_shift = int(multiplier.max()), int(shift.max())
        if multiplier.size == largest_multiplier == 1 and largest_shift == 0:
            return values
        largest = max(int(values.max()), -int(values.min())) * largest_multiplier
        if largest + (1 << largest_shift) < 1 << 63:
            return self._round(values, multiplier, shift)
        exact = self._round(values.astype(object), multiplier.astype(object), shift.astype(object))
        return exact.clip(-(1 << 60), 1 << 60).astype(np.int64)  # every output saturates long before

    def _round(self, values: np.ndarray, multiplier: np.ndarray, shift: np.ndarray) -> np.ndarray:
        shift = np.atleast_1d(shift)
        values *= multiplier
        if self.rounding == Rounding.NATURAL or (self.rounding == Rounding.DOUBLE and shift.max() <= 31):
            values += 1 << shift >> 1
        elif self.rounding == Rounding.DOUBLE:
            first_half = (shift > 31).astype(shift.dtype) << 30
            values -= (values < 0) * (2 * first_half)
            values += (1 << shift >> 1) + first_half
        else:
            values += (values < 0) * ((1 << shift) - 1)
        values >>= shift
        return values
