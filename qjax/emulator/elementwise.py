"""The ten elementwise operations."""

import enum
from dataclasses import dataclass

import numpy as np

from qjax.emulator.memory import FeatureMap, Memory, Shadow, element_type, feature_map, immediate
from qjax.emulator.scaling import Scale, rounding_of
from qjax.emulator.stream import Registers, StreamError


class Mode(enum.IntEnum):
    MUL, ADD, SUB, MIN, MAX, LRELU, ABS, CLZ, SHR, SHL = range(10)


@dataclass(frozen=True)
class Operand:
    source: FeatureMap | int  # a scalar has had its zero point taken off
    factor: int = 1
    scale: Scale | None = None

    def read(self, memory: Memory) -> np.ndarray:
        if isinstance(self.source, FeatureMap):
            values = self.source.read(memory, np.int64)
        else:
            values = np.full((1, 1, 1, 1), self.source, np.int64)
        if self.factor != 1:
            values *= self.factor
        return self.scale(values) if self.scale else values


@dataclass(frozen=True)
class Elementwise:
    mode: Mode
    operands: tuple[Operand, ...]
    scale: Scale
    assumption = None

    def __str__(self) -> str:
        return f"{self.mode.name} of {' and '.join(str(operand.source) for operand in self.operands)}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [operand.source for operand in self.operands if isinstance(operand.source, FeatureMap)]

    def __call__(self, memory: Memory) -> np.ndarray:
        values = [operand.read(memory) for operand in self.operands]
        a, b = values[0], values[-1]
        match self.mode:
            case Mode.MUL:
                return self.scale(a * b)
            case Mode.ADD:
                return self.scale(a + b)
            case Mode.SUB:
                return self.scale(a - b)
            case Mode.MIN:
                return np.minimum(a, b)
            case Mode.MAX:
                return np.maximum(a, b)
            case Mode.LRELU:
                return np.maximum(a, 0) + self.scale(np.minimum(a, 0))
            case Mode.ABS:
                return self.scale(np.abs(a))
            case Mode.CLZ:
                return 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64)
            case Mode.SHR:
                return Scale(1, b & 63, self.scale.rounding)(a + np.zeros_like(b))
            case Mode.SHL:
                return (a << (b & 31)).astype(np.int32).astype(np.int64)


def decode_elementwise(registers: Registers, code: int, ofm: FeatureMap, shadow: Shadow) -> Elementwise:
    if code >= len(Mode):
        raise StreamError(f"there is no elementwise mode {code}")
    mode = Mode(code)
    ifm = feature_map(registers, "IFM", ofm.shape, shadow.sizes)
    multiplier, shift = registers.scale("OFM_SCALE")
    if 4 in (ifm.dtype.itemsize, ofm.dtype.itemsize):  # 32-bit operations only shift
        multiplier = 1
    scale = Scale(multiplier, shift, rounding_of(registers, "OFM"))
    if mode in (Mode.LRELU, Mode.ABS, Mode.CLZ):
        return Elementwise(mode, (Operand(ifm),), scale)
    a: FeatureMap | int = ifm
    b = _second_input(registers, ofm, shadow)
    if registers.field("IFM2_BROADCAST", 6):
        a, b = b, a
    if ofm.dtype.itemsize == 4 or mode not in (Mode.ADD, Mode.SUB):
        return Elementwise(mode, (Operand(a), Operand(b)), scale)
    scaled = registers.choice("IFM_PRECISION", 8, 2, options=3)
    if not scaled:
        factors = registers.field("OPA_SCALE", 0, 16), registers.field("OPB_SCALE", 0, 16)
        return Elementwise(mode, (Operand(a, factors[0]), Operand(b, factors[1])), scale)
    # Both operands get headroom. One is then scaled, and the other halved.
    headroom = 20 if ifm.dtype.itemsize == 1 else 15
    multiplier, shift = registers.scale("OPA_SCALE")
    input_scale = Scale(multiplier, shift + headroom, rounding_of(registers, "IFM"))
    operands = tuple(
        Operand(source, 1 << headroom, input_scale) if index == scaled else Operand(source, 1 << headroom - 1)
        for index, source in ((1, a), (2, b))
    )
    return Elementwise(mode, operands, scale)


def _second_input(registers: Registers, ofm: FeatureMap, shadow: Shadow) -> FeatureMap | int:
    if registers.field("IFM2_BROADCAST", 7):
        dtype = element_type(registers, "IFM2")
        return immediate(registers, "IFM2_SCALAR", dtype) - immediate(registers, "IFM2_ZERO_POINT", dtype)
    height, width, depth = (
        1 if registers.field("IFM2_BROADCAST", axis) else size for axis, size in enumerate(ofm.shape)
    )
    return feature_map(registers, "IFM2", (height, width, depth), shadow.sizes)
