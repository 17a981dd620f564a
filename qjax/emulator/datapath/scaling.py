"""Multiplication by a fixed-point scale, in the NPUs' six rounding modes."""

import enum
import functools
from dataclasses import dataclass

import numpy as np

_LOW_BITS = 31
_LOW = (1 << _LOW_BITS) - 1


class Rounding(enum.Enum):
    DOUBLE = enum.auto()  # half up at the scale's `first_shift`, then half away from zero
    NATURAL = enum.auto()  # half up
    DOUBLE_UP = enum.auto()  # half up at `first_shift`, then half up again
    SYMMETRIC = enum.auto()  # half away from zero
    TRUNCATE = enum.auto()  # towards zero
    FLOOR = enum.auto()


@dataclass(frozen=True, eq=False)
class Scale:
    """`(value + bias) * multiplier / 2**shift`. Each is a number, or an array that broadcasts against the values."""

    multiplier: int | np.ndarray = 1
    shift: int | np.ndarray = 0
    rounding: Rounding = Rounding.FLOOR
    bias: int | np.ndarray = 0
    first_shift: int = 31

    @functools.cached_property
    def is_identity(self) -> bool:
        is_one = np.all((self.multiplier == 1 << np.minimum(self.shift, 62)) & (self.shift <= 31))
        # A double rounding adds less than a half, and so moves no whole number.
        return bool(is_one and not np.any(self.bias))

    @functools.cached_property
    def _offsets(self) -> tuple[np.ndarray, np.ndarray | None]:
        """What is added to a product before the shift, and what more if it is negative."""
        shift = np.array(self.shift, np.int64, ndmin=1)
        if self.rounding in (Rounding.TRUNCATE, Rounding.FLOOR):
            return np.zeros_like(shift), ~(-1 << shift) if self.rounding == Rounding.TRUNCATE else None
        shifts = (shift > 0).astype(np.int64)
        half = shifts << np.maximum(shift - 1, 0)
        if self.rounding == Rounding.SYMMETRIC:
            return half, -shifts
        if self.rounding == Rounding.NATURAL or shift.max() <= self.first_shift:
            return half, None
        first_half = (shift > self.first_shift).astype(np.int64) << self.first_shift - 1
        return half + first_half, -2 * first_half if self.rounding == Rounding.DOUBLE else None

    @functools.cached_property
    def _largest_in_64_bits(self) -> int:
        room = (1 << 63) - 1 - int(self._offsets[0].max())
        return room // max(int(np.max(self.multiplier)), 1) - int(np.abs(self.bias).max())

    @functools.cached_property
    def _bias_and_offset(self) -> np.ndarray:
        return self.bias * self.multiplier + self._offsets[0]

    def __call__(self, values: np.ndarray, magnitude: int = 1 << 63) -> np.ndarray:
        """Takes int64 values, none larger than `magnitude`, and may overwrite them."""
        if self.is_identity:
            return values
        room = self._largest_in_64_bits
        if magnitude > room and max(int(values.max()), -int(values.min())) > room:
            return self._in_two_halves(values + self.bias)
        offset, if_negative = self._offsets
        if if_negative is None:
            values *= self.multiplier
            values += self._bias_and_offset
        else:
            if np.any(self.bias):
                values += self.bias
            correction = values >> 63  # all ones where negative
            correction &= if_negative
            values *= self.multiplier
            values += correction
            values += offset
        values >>= self.shift
        return values

    def _in_two_halves(self, values: np.ndarray) -> np.ndarray:
        """For products of more than 64 bits. Results beyond 2**60 are cut off there."""
        offset, if_negative = self._offsets
        if if_negative is not None:
            offset = offset + (values >> 63 & if_negative)
        low = (values & _LOW) * self.multiplier + (offset & _LOW)
        high = (values >> _LOW_BITS) * self.multiplier + (offset >> _LOW_BITS) + (low >> _LOW_BITS)
        up, down = np.maximum(_LOW_BITS - self.shift, 0), np.maximum(self.shift - _LOW_BITS, 0)
        if not up.any():
            return high >> down
        limit = 1 << 60 - up
        return ((high >> down).clip(-limit, limit) << up) + ((low & _LOW) >> self.shift)

    def for_positive_results(self) -> "Scale":
        """A quicker one that gives the same results above zero, and otherwise none above zero."""
        upwards = {
            Rounding.DOUBLE: Rounding.DOUBLE_UP,
            Rounding.SYMMETRIC: Rounding.NATURAL,
            Rounding.TRUNCATE: Rounding.FLOOR,
        }
        rounding = upwards.get(self.rounding, self.rounding)
        return Scale(self.multiplier, self.shift, rounding, self.bias, self.first_shift)

    def repeated(self, times: int) -> "Scale":
        """The same, for rows that hold the channels that many times."""
        multiplier, shift, bias = (
            np.tile(each, times) if isinstance(each, np.ndarray) else each
            for each in (self.multiplier, self.shift, self.bias)
        )
        return Scale(multiplier, shift, self.rounding, bias, self.first_shift)
