"""The instruction set of kernels/interpreter.h, and the arrays that instructions work on."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...typing import Array

Shape = tuple[int, ...]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
TYPES = {
    np.dtype(name): code
    for code, name in enumerate(("float32", "float64", "int32", "int64", "uint8", "int8", "int16"))
} | {BOOL: 4}
"""The codes of `Type`. Arithmetic has only the first four, and a boolean is a byte."""

MOST_AXES = 5
"""Of a strided view, after its contiguous axes have been merged."""

Op = enum.IntEnum(
    "Op",
    "JUMP JUMP_UNLESS READ WRITE TAKE PUT TRANSPOSE CONVERT SELECT "
    "SET ADD MAX MIN SUB MUL DIV REM EQ NE LT LE NEG ABS SIGN "
    "AND OR XOR SHIFT_LEFT SHIFT_RIGHT_ARITHMETIC SHIFT_RIGHT_LOGICAL "
    "FLOOR CEIL ROUND_AWAY ROUND_EVEN SQRT EXP EXPM1 LOG LOG1P TANH ERF ERFC SIN COS POW",
    start=0,
)


class Unsupported(Exception):
    """The interpreter has no instructions for an operation, so XLA gets it."""


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    dtype: np.dtype
    size: int
    data: np.ndarray | None = None
    """The values of a constant."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


def strides_of(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """An array within a buffer. Slices, broadcasts and transposes of one cost no instruction."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    """In elements, like the strides."""

    @classmethod
    def new(cls, dtype: np.dtype, shape: Shape, data: np.ndarray | None = None) -> "View":
        return cls(Buffer(dtype, math.prod(shape), data), dtype, shape, strides_of(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axes(self) -> list[tuple[int, int]]:
        """The size and the stride of as few axes as give the same elements in the same order."""
        merged: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size != 1:
                merged.append((size, stride))
        return merged or [(1, 1)]

    @property
    def is_contiguous(self) -> bool:
        return self.size < 2 or self.axes() == [(self.size, 1)]

    @property
    def value(self) -> np.ndarray | None:
        """Of a constant."""
        if self.buffer.data is None or not self.size:
            return None
        size, strides = self.dtype.itemsize, [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, self.buffer.data, self.offset * size, strides)

    def once(self) -> "View":
        """Without the repeats of a broadcast."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else min(size, 1) for size, stride in pairs))

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> "View":
        """Its axes become these `axes` of `shape`, by default the last."""
        axes = range(len(shape) - len(self.shape), len(shape)) if axes is None else axes
        strides = [0] * len(shape)
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            strides[axis] = stride if size != 1 else 0
        return self._replace(shape=shape, strides=tuple(strides))

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(part[axis] for axis in order) for part in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def window(
        self, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None
    ) -> "View":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = self.strides if steps is None else (a * b for a, b in zip(steps, self.strides, strict=True))
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def along(self, axis: int, start: int, size: int) -> "View":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])


@dataclasses.dataclass(eq=False, slots=True)
class Instruction:
    """One operation on `count` elements. They lie in order in each view but `scattered`."""

    op: Op
    dtype: np.dtype
    count: int
    result: View | None
    operands: tuple[View, ...]
    scattered: View | None = None
    """The result or the first operand, if it is strided or is reached through indices."""
    detail: int = 0
    """How WRITE and PUT combine, or the type that CONVERT gives."""
    target: "Instruction | None" = None
    """The jump after which a jump goes on. Each of a loop's two has the other."""

    @property
    def views(self) -> tuple[View, ...]:
        return self.operands if self.result is None else (self.result, *self.operands)


@dataclasses.dataclass(eq=False)
class InXla:
    """An operation that XLA runs, between two native calls."""

    function: Callable[..., Sequence[Array]]
    operands: Sequence[View]
    results: Sequence[View]
    has_effects: bool
