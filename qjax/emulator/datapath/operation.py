"""One pass through the NPU: compute, accumulate, scale, activate and write."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.activation import Activation
from qjax.emulator.datapath.convolution import Convolution, MatrixProduct
from qjax.emulator.datapath.elementwise import Elementwise
from qjax.emulator.datapath.pooling import Load, Pool
from qjax.emulator.datapath.resizing import Resize
from qjax.emulator.datapath.scaling import Scale
from qjax.emulator.memory import CONSTANTS, FeatureMap, Memory, Span

_ELEMENTS_IN_CACHE = 1 << 16
_LONG_ROW = 512  # elements; NumPy is slow on shorter ones
AXES = (0, 1, 2)

Compute = Convolution | MatrixProduct | Pool | Load | Resize | Elementwise


@dataclass(frozen=True)
class Accumulators:
    bits: int | None = None  # they wrap beyond that, if it is given
    start: FeatureMap | None = None  # what they hold before the operation


@dataclass(frozen=True)
class Output:
    """What becomes of the accumulators."""

    ofm: FeatureMap
    scale: Scale
    activation: Activation
    axes: tuple[int, int, int] = AXES  # for each axis of the OFM, that of the result
    reversed_axis: int | None = None

    def __str__(self) -> str:
        transposed = f", as {''.join('HWC'[axis] for axis in self.axes)}" if self.axes != AXES else ""
        flipped = "" if self.reversed_axis is None else f", with {'HWC'[self.reversed_axis]} reversed"
        return f"{self.ofm}{transposed}{flipped}"

    @functools.cached_property
    def _scale_and_row(self) -> tuple[Scale, int | None]:
        """The scale as it is run, and how many values it takes at once if it is one for each channel."""
        scale = self.scale.for_positive_results() if self.activation.drops_negative_values else self.scale
        if not isinstance(scale.multiplier, np.ndarray):
            return scale, None
        channels = len(scale.multiplier)
        pixels = math.prod(self.ofm.shape) // channels
        times = next(n for n in range(-(-_LONG_ROW // channels), 0, -1) if pixels % n == 0)
        return scale.repeated(times), times * channels

    def write(self, memory: Memory, values: np.ndarray, magnitude: int) -> None:
        scale, row = self._scale_and_row
        rows = values.reshape(-1, row) if row else values
        values = (
            self.activation(scale(rows, magnitude)).astype(self.ofm.dtype, copy=False).reshape(values.shape)
        )
        if self.reversed_axis is not None:
            values = np.flip(values, 1 + self.reversed_axis)
        self.ofm.write(memory, values.transpose(0, *(1 + axis for axis in self.axes)))


@dataclass(frozen=True)
class Operation:
    compute: Compute
    output: Output
    accumulators: Accumulators = Accumulators()
    assumptions: tuple[str, ...] = ()  # what its result depends on, and no public source defines

    def __str__(self) -> str:
        start = f" onto {self.accumulators.start}" if self.accumulators.start else ""
        return f"{self.compute}{start} to {self.output}"

    @property
    def _inputs(self) -> list[FeatureMap]:
        return [*self.compute.inputs, *filter(None, [self.accumulators.start])]

    @property
    def reads(self) -> list[Span]:
        return [span for feature_map in self._inputs for span in feature_map.spans]

    @property
    def writes(self) -> list[Span]:
        return self.output.ofm.spans

    def run(self, memory: Memory, samples: int) -> None:
        elements = max(math.prod(each.shape) for each in (self.output.ofm, *self._inputs))
        step = max(1, _ELEMENTS_IN_CACHE // elements)
        start, bits = self.accumulators.start, self.accumulators.bits
        magnitude = self.compute.magnitude + (start.magnitude if start else 0)
        combine = self.compute.combine if isinstance(self.compute, Pool) else np.add
        for first in range(0, samples, step):
            some = {region: rows[first : first + step] for region, rows in memory.items()}
            some[CONSTANTS] = memory[CONSTANTS]
            values = self.compute(some)
            if start:
                values = combine(values, start.read(some, np.int64))
            if bits and magnitude >= 1 << bits - 1:
                values = values << 64 - bits >> 64 - bits
            self.output.write(some, values, magnitude)
