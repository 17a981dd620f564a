"""Elementwise operations."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.scaling import Rounding, Scale
from qjax.emulator.memory import FeatureMap, Memory

_UNBOUNDED = 1 << 63


class Mode(enum.IntEnum):
    """Numbered as in the stream. The U55 has the first ten."""

    MUL, ADD, SUB, MIN, MAX, LRELU, ABS, CLZ, SHR, SHL, LSR, DIV = range(12)
    EQUAL, NOT_EQUAL, GREATER_EQUAL, GREATER = range(16, 20)
    AND, OR, XOR, NOT = range(33, 37)
    AND_NOT = 42


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Towards zero, and all ones for a divisor of 0."""
    return np.where(b == 0, -1, np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1)))


def _truth(holds: np.ndarray) -> np.ndarray:
    """All ones where it holds, so that it serves as a mask."""
    return -holds.astype(np.int64)


# One with a single operand gets it twice.
_FUNCTIONS: dict[Mode, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    Mode.MUL: np.multiply,
    Mode.ADD: np.add,
    Mode.SUB: np.subtract,
    Mode.MIN: np.minimum,
    Mode.MAX: np.maximum,
    Mode.LRELU: lambda a, b: np.maximum(a, 0) + np.minimum(b, 0),  # one input, scaled by each of two slopes
    Mode.ABS: lambda a, _: np.abs(a),
    Mode.CLZ: lambda a, _: 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64),
    Mode.SHL: lambda a, b: (a << (b & 31)).astype(np.int32).astype(np.int64),
    Mode.DIV: _divide,
    Mode.EQUAL: lambda a, b: _truth(a == b),
    Mode.NOT_EQUAL: lambda a, b: _truth(a != b),
    Mode.GREATER_EQUAL: lambda a, b: _truth(a >= b),
    Mode.GREATER: lambda a, b: _truth(a > b),
    Mode.AND: np.bitwise_and,
    Mode.OR: np.bitwise_or,
    Mode.XOR: np.bitwise_xor,
    Mode.NOT: lambda a, _: ~a,
    Mode.AND_NOT: lambda a, b: a & ~b,
}


@dataclass(frozen=True)
class Scalar:
    value: int  # with its zero point taken off
    dtype: np.dtype

    def __str__(self) -> str:
        return str(self.value)

    @property
    def magnitude(self) -> int:
        return abs(self.value)

    def read(self, memory: Memory, dtype: type) -> np.ndarray:
        return np.full((1, 1, 1, 1), self.value, dtype)


@dataclass(frozen=True)
class Operand:
    source: FeatureMap | Scalar
    scale: Scale | None = None

    def read(self, memory: Memory) -> np.ndarray:
        values = self.source.read(memory, np.int64)
        return self.scale(values, self.source.magnitude) if self.scale else values


@dataclass(frozen=True)
class Elementwise:
    mode: Mode
    operands: tuple[Operand, ...]
    rounding: Rounding  # of a shift to the right
    magnitude = _UNBOUNDED

    def __str__(self) -> str:
        operands = self.operands[:1] if self.mode == Mode.LRELU else self.operands
        return f"{self.mode.name} of {' and '.join(str(operand.source) for operand in operands)}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [operand.source for operand in self.operands if isinstance(operand.source, FeatureMap)]

    def __call__(self, memory: Memory) -> np.ndarray:
        values = [operand.read(memory) for operand in self.operands]
        a, b = values[0], values[-1]
        if self.mode == Mode.SHR:
            return Scale(1, b & 63, self.rounding)(a + np.zeros_like(b))
        if self.mode == Mode.LSR:
            return (a & (1 << 8 * self.operands[0].source.dtype.itemsize) - 1) >> (b & 63)
        return _FUNCTIONS[self.mode](a, b)
