"""Where each element of a result lies in the operands: broadcasts, transpositions and slices as strides."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

AXES = 5
"""The most that a view has, after neighbours that can count as one have been merged."""

Shape = Sequence[int]


@dataclass(frozen=True)
class View:
    """`View` in kernels/step.h: the result's axes, and each operand's strides along them, in elements."""

    sizes: Shape = (1,) * AXES
    input_strides: Shape = (0,) * AXES
    second_strides: Shape = (0,) * AXES
    start: int = 0
    """Of the input."""

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def fields(self) -> list[int]:
        return [*self.sizes, *self.input_strides, *self.second_strides, self.start]


def _merged(sizes: Shape, input_strides: Shape, second_strides: Shape, start: int = 0) -> View | None:
    """The view with the fewest axes, or None if those are still too many."""
    axes: list[tuple[int, int, int]] = []
    for size, stride, second_stride in zip(sizes, input_strides, second_strides, strict=True):
        if size == 1:
            continue
        continues = axes and axes[-1][1:] == (size * stride, size * second_stride)
        axes.append((size * axes.pop()[0] if continues else size, stride, second_stride))
    if len(axes) > AXES:
        return None
    sizes, input_strides, second_strides = zip(*[(1, 0, 0)] * (AXES - len(axes)), *axes, strict=True)
    return View(sizes, input_strides, second_strides, start)


def _broadcast_strides(shape: Shape, rank: int, element: int) -> list[int]:
    strides = [0 if size == 1 else element * math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return [0] * (rank - len(shape)) + strides


def of_broadcast(first: Shape, second: Shape, elements: tuple[int, int] = (1, 1)) -> View | None:
    """Of two arrays whose entries have so many `elements` each. None if they do not broadcast."""
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))[::-1]
    if any(1 != a != b != 1 for a, b in pairs):
        return None
    sizes = [max(pair) for pair in pairs]
    first_strides = _broadcast_strides(first, len(sizes), elements[0])
    return _merged(sizes, first_strides, _broadcast_strides(second, len(sizes), elements[1]))


def of_numpy_view(whole: np.ndarray, part: np.ndarray) -> View | None:
    """Of `part`, which NumPy has made of the contiguous bytes `whole` without a copy."""
    return _merged(part.shape, part.strides, (0,) * part.ndim, part.ctypes.data - whole.ctypes.data)
