"""The last stage of every operation: zero point, clamp and table."""

import functools
from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.scaling import Rounding, Scale

_SEGMENTS = 512


@dataclass(frozen=True)
class Activation:
    zero_point: int = 0
    limits: tuple[int, int] | None = None  # without them, a result wraps when it is stored
    table: np.ndarray | None = None  # the result for each value within the limits

    @classmethod
    def through(
        cls, table: np.ndarray, index_type: np.dtype, zero_point: int, limits: tuple[int, int]
    ) -> "Activation":
        """With a table that has a result for every value of `index_type`, from the lowest up."""
        lowest = np.iinfo(index_type).min
        return cls(zero_point, limits, table[limits[0] - lowest : limits[1] + 1 - lowest])

    @property
    def drops_negative_values(self) -> bool:
        return self.limits is not None and self.limits[0] >= self.zero_point

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Takes int64 values, and may overwrite them."""
        if self.zero_point:
            values += self.zero_point
        if self.limits is None:
            return values
        low, high = self.limits
        values.clip(np.int64(low), np.int64(high), out=values)
        if self.table is None:
            return values
        values -= low
        return self.table.take(values)


def table_size(index_type: np.dtype, result_type: np.dtype) -> int:
    """In bytes. A 16-bit index picks one of 512 segments, each with a base and a slope."""
    return 256 * result_type.itemsize if index_type.itemsize == 1 else 4 * _SEGMENTS


@functools.lru_cache(maxsize=64)
def read_table(data: bytes, index_type: np.dtype, result_type: np.dtype) -> np.ndarray:
    """The result for every value of `index_type`, from the lowest up."""
    if index_type.itemsize == 1:
        return np.frombuffer(data, result_type)
    fine = _interpolate(data, fraction_bits=7)
    if result_type.itemsize == 4:
        return fine.astype(np.int32)
    return (fine + 64 >> 7).clip(-32768, 32767).astype(np.int16)


@functools.lru_cache(maxsize=16)
def s_curve(function: str, data: bytes, zero_point: int, limits: tuple[int, int]) -> Activation:
    """The int16 "tanh" or "sigmoid", from steps of 1/12288 to steps of 1/32768.

    Both interpolate a table of the sigmoid less a half. Their inputs have 17 and 18 bits, so the zero point
    and the limits apply to the result. That never reaches the ends of its range.
    """
    if function == "tanh":
        results = Scale(1, 8, Rounding.SYMMETRIC)(_interpolate(data, 8)).clip(-32767, 32767)
    else:
        results = 16384 + Scale(1, 10, Rounding.SYMMETRIC)(_interpolate(data, 9)).clip(-16383, 16383)
    table = (results + zero_point).clip(*limits).astype(np.int16)
    return Activation(0, (-len(table) // 2, len(table) // 2 - 1), table)


def _interpolate(data: bytes, fraction_bits: int) -> np.ndarray:
    """Every point of every segment, with that many fractional bits."""
    base, slope = np.frombuffer(data, "<i2").astype(np.int64).reshape(_SEGMENTS, 2, 1).swapaxes(0, 1)
    return ((base << fraction_bits) + slope * np.arange(1 << fraction_bits)).ravel()
