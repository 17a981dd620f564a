"""Convolutions and matrix products. They run in a float type in which every sum is exact."""

import math
from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.windows import Window
from qjax.emulator.memory import FeatureMap, Memory

_MAX_PATCH_ELEMENTS = 1 << 22


def _exact_type(magnitude: int) -> type:
    """For sums of which no part, in whatever order BLAS forms it, is larger than `magnitude`."""
    return np.float32 if magnitude <= 1 << 24 else np.float64


@dataclass(frozen=True)
class Kernel:
    weights: np.ndarray  # height x width x inputs x outputs
    magnitude: int  # of the largest sum

    @classmethod
    def of(cls, weights: np.ndarray, input_magnitude: int) -> "Kernel":
        """From integers, as outputs x height x width x inputs."""
        magnitude = int(np.abs(weights).sum(axis=(1, 2, 3), dtype=np.int64).max()) * input_magnitude
        return cls(np.ascontiguousarray(np.moveaxis(weights, 0, 3), _exact_type(magnitude)), magnitude)


@dataclass(frozen=True)
class Convolution:
    window: Window
    kernel: Kernel
    depthwise: bool

    def __str__(self) -> str:
        return f"{'DEPTHWISE' if self.depthwise else 'CONV'} of {self.window}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.window.ifm]

    @property
    def magnitude(self) -> int:
        return self.kernel.magnitude

    def __call__(self, memory: Memory) -> np.ndarray:
        weights = self.kernel.weights
        windows = self.window.read(memory, weights.dtype.type)
        if self.depthwise:
            return self._by_channel(windows).astype(np.int64)
        height, width, _, outputs = weights.shape
        pixels = math.prod(windows.shape[:3])
        if windows.size <= _MAX_PATCH_ELEMENTS:
            sums = windows.reshape(pixels, -1) @ weights.reshape(-1, outputs)
        else:
            sums = np.zeros((pixels, outputs), weights.dtype)
            for row, column in np.ndindex(height, width):
                sums += windows[:, :, :, row, column].reshape(pixels, -1) @ weights[row, column]
        return sums.astype(np.int64).reshape(*windows.shape[:3], outputs)

    def _by_channel(self, windows: np.ndarray) -> np.ndarray:
        weights = self.kernel.weights[:, :, 0]
        if self.window.stride[1] > 1:
            return np.einsum("nyxijc,ijc->nyxc", windows, weights)
        # A row's pixels follow one another, so NumPy's inner loop can run along all of them.
        samples, height, width, *taps, depth = windows.shape
        rows = windows.transpose(0, 1, 3, 4, 2, 5).reshape(samples, height, *taps, width * depth)
        sums = np.einsum("nyijr,ijr->nyr", rows, np.tile(weights, width))
        return sums.reshape(samples, height, width, depth)


@dataclass(frozen=True)
class MatrixProduct:
    """A 1x1 convolution whose weights are a feature map of 1 x outputs x inputs."""

    window: Window
    weights: FeatureMap

    def __str__(self) -> str:
        return f"MATMUL of {self.window.ifm} and {self.weights}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.window.ifm, self.weights]

    @property
    def magnitude(self) -> int:
        return self.window.ifm.magnitude * self.weights.magnitude * self.weights.shape[2]

    def __call__(self, memory: Memory) -> np.ndarray:
        dtype = _exact_type(self.magnitude)
        windows = self.window.read(memory, dtype)
        samples, height, width, _, _, depth = windows.shape
        sums = windows.reshape(samples, -1, depth) @ self.weights.read(memory, dtype)[:, 0].swapaxes(1, 2)
        return sums.astype(np.int64).reshape(len(sums), height, width, -1)
