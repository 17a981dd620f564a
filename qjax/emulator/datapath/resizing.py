"""Nearest and bilinear resizing."""

from dataclasses import dataclass

import numpy as np

from qjax.emulator.memory import FeatureMap, Memory

_FRACTION_BITS = 16  # of the result, which the output's shift takes off again


@dataclass(frozen=True)
class Sampling:
    """Along one axis, output `i` of `count` lies at `(offset + i * step) / unit` in the input."""

    count: int
    offset: int
    step: int
    unit: int

    def neighbours(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inputs before and after each output, and how many units it lies past the first. Edges repeat."""
        before, past = np.divmod(self.offset + np.arange(self.count) * self.step, self.unit)
        return before.clip(0, size - 1), (before + 1).clip(0, size - 1), past


@dataclass(frozen=True)
class Resize:
    ifm: FeatureMap
    rows: Sampling
    columns: Sampling
    bilinear: bool  # its results are not divided by the two units

    def __str__(self) -> str:
        steps = " and ".join(f"{s.step}/{s.unit} from {s.offset}/{s.unit}" for s in (self.rows, self.columns))
        return f"{'BILINEAR' if self.bilinear else 'NEAREST'} RESIZE of {self.ifm} (steps of {steps})"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.ifm]

    @property
    def magnitude(self) -> int:
        return self.ifm.magnitude * self.rows.unit * self.columns.unit << _FRACTION_BITS

    def __call__(self, memory: Memory) -> np.ndarray:
        values = self.ifm.read(memory, np.int64) << _FRACTION_BITS
        # The axis that grows less goes first, so that no array is larger than both the IFM and the OFM.
        axes = sorted(
            [(1, self.rows), (2, self.columns)], key=lambda each: each[1].count / values.shape[each[0]]
        )
        for axis, sampling in axes:
            before, after, past = sampling.neighbours(values.shape[axis])
            if self.bilinear:
                past = past.reshape(-1, *[1] * (3 - axis))
                values = values.take(before, axis) * (sampling.unit - past) + values.take(after, axis) * past
            else:
                values = values.take(np.where(2 * past >= sampling.unit, after, before), axis)
        return values
