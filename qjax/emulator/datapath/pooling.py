"""Pools: the largest, the smallest, the sum or the mean of each window, or the place of its largest value."""

import enum
import math
from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.windows import Window
from qjax.emulator.memory import FeatureMap, Memory


class Pooling(enum.Enum):
    MAX, MIN, SUM, AVERAGE, DEPTH_SUM, ARG_MAX = range(6)


@dataclass(frozen=True)
class Pool:
    window: Window
    mode: Pooling
    channels: int

    def __str__(self) -> str:
        return f"{self.mode.name} POOL of {self.window}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.window.ifm]

    @property
    def magnitude(self) -> int:
        ifm, taps = self.window.ifm, math.prod(self.window.kernel_size)
        if self.mode in (Pooling.SUM, Pooling.DEPTH_SUM):
            return ifm.magnitude * taps * (ifm.shape[2] if self.mode == Pooling.DEPTH_SUM else 1)
        return taps if self.mode == Pooling.ARG_MAX else ifm.magnitude

    @property
    def combine(self) -> np.ufunc:
        """How a value enters an accumulator."""
        return {Pooling.MAX: np.maximum, Pooling.MIN: np.minimum}.get(self.mode, np.add)

    def __call__(self, memory: Memory) -> np.ndarray:
        # Padding must never win. Only a window with nothing else in it gives this value.
        ifm = self.window.ifm
        lowest, highest = (end - ifm.zero_point for end in (np.iinfo(ifm.dtype).min, np.iinfo(ifm.dtype).max))
        padding = {Pooling.MAX: lowest, Pooling.ARG_MAX: lowest - 1, Pooling.MIN: highest}
        windows = self.window.read(memory, np.int64, padding.get(self.mode, 0))
        if self.mode == Pooling.ARG_MAX:
            return windows.reshape(*windows.shape[:3], -1, windows.shape[5]).argmax(axis=3).astype(np.int64)
        values = _reduce(self.combine, windows)
        if self.mode == Pooling.DEPTH_SUM:
            return values.sum(axis=3, keepdims=True).repeat(self.channels, axis=3)
        if self.mode == Pooling.AVERAGE:
            present = np.ones((1, *self.window.inside, 1), np.int64)
            counts = np.maximum(_reduce(np.add, self.window.slide(present)), 1)
            return np.sign(values) * ((np.abs(values) + counts // 2) // counts)
        return values


@dataclass(frozen=True)
class Load:
    """Puts a feature map into the accumulators as it is."""

    source: FeatureMap

    def __str__(self) -> str:
        return f"COPY of {self.source}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.source]

    @property
    def magnitude(self) -> int:
        return self.source.magnitude

    def __call__(self, memory: Memory) -> np.ndarray:
        return self.source.read(memory, np.int64)


def _reduce(operation: np.ufunc, windows: np.ndarray) -> np.ndarray:
    height, width = windows.shape[3:5]
    if height * width == 1:
        return windows[:, :, :, 0, 0]
    if height * width > 64 or windows.size < 256 * height * width:
        return operation.reduce(windows, axis=(3, 4))
    result = windows[:, :, :, 0, 0].copy()  # a pass per position is faster than NumPy's short inner loops
    for position in range(1, height * width):
        operation(result, windows[:, :, :, position // width, position % width], out=result)
    return result
