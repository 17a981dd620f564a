"""The windows that convolutions and pools slide over the IFM."""

import enum
from dataclasses import dataclass

import numpy as np

from qjax.emulator.memory import FeatureMap, Memory


class Upscale(enum.IntEnum):
    NONE, NEAREST, ZEROS = range(3)


@dataclass(frozen=True)
class Window:
    """How a kernel moves over the IFM. Pairs are (vertical, horizontal)."""

    ifm: FeatureMap
    extent: tuple[int, int]  # dilation included
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]  # padding
    inside: tuple[int, int]  # the size of the upscaled IFM
    padded: tuple[int, int]
    upscale: Upscale

    @property
    def kernel_size(self) -> tuple[int, int]:
        """Without the dilation."""
        return -(-self.extent[0] // self.dilation[0]), -(-self.extent[1] // self.dilation[1])

    def __str__(self) -> str:
        after = (p - i - b for p, i, b in zip(self.padded, self.inside, self.before, strict=True))
        padding = ",".join(map(str, (*self.before, *after)))
        return (
            f"{self.ifm} (kernel {self.extent[0]}x{self.extent[1]}, "
            f"stride {self.stride[0]}x{self.stride[1]}, padded {padding})"
        )

    def read(self, memory: Memory, dtype: type, padding: int = 0) -> np.ndarray:
        values = self.ifm.read(memory, dtype)
        if self.upscale == Upscale.NEAREST:
            values = values.repeat(2, 1).repeat(2, 2)
        elif self.upscale == Upscale.ZEROS:
            samples, height, width, depth = values.shape
            values, sparse = np.zeros((samples, 2 * height, 2 * width, depth), dtype), values
            values[:, ::2, ::2] = sparse
        return self.slide(values[:, : self.inside[0], : self.inside[1]], padding)

    def slide(self, values: np.ndarray, padding: int = 0) -> np.ndarray:
        """A view of samples x height x width x kernel rows x kernel columns x depth."""
        if self.padded != self.inside:
            (top, left), (height, width) = self.before, self.inside
            inner = values
            values = np.full((len(inner), *self.padded, inner.shape[3]), padding, inner.dtype)
            values[:, top : top + height, left : left + width] = inner
        values = np.ascontiguousarray(values)
        sample, row, column, channel = values.strides
        height, width = (
            (p - e) // s + 1 for p, e, s in zip(self.padded, self.extent, self.stride, strict=True)
        )
        (down, across), (kernel_down, kernel_across) = self.stride, self.dilation
        steps = (row * down, column * across, row * kernel_down, column * kernel_across)
        shape = (len(values), height, width, *self.kernel_size, values.shape[3])
        return np.ndarray(shape, values.dtype, values, strides=(sample, *steps, channel))
