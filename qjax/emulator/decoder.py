"""Turns the registers that all Ethos-U NPUs share into feature maps, windows and transfers."""

import abc
import math
from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar

import numpy as np

from qjax.emulator.datapath.convolution import Kernel
from qjax.emulator.datapath.operation import Operation
from qjax.emulator.datapath.transfers import Step, Transfer
from qjax.emulator.datapath.windows import Upscale, Window
from qjax.emulator.memory import MAX_ELEMENTS, SHRAM, FeatureMap, Shadow, Shape, Span
from qjax.emulator.registers import Registers, signed
from qjax.emulator.stream import NotEmulated, Npu, StreamError

MAX_PRODUCTS = 1 << 36  # of one operation on one sample: minutes on the fastest NPU
_BRICK = 16


class Decoder(abc.ABC):
    """Makes a step of the datapath from the registers as an operation finds them."""

    OPERATIONS: ClassVar[Mapping[int, str]]
    REGISTERS: ClassVar[Mapping[int, str]]
    ELEMENT_SIZES: ClassVar[int]  # how many of 8, 16, 32 and 64 bits the NPU has

    def __init__(self, npu: Npu, shadow: Shadow) -> None:
        self.npu, self.shadow = npu, shadow
        self.registers = Registers(npu, self.REGISTERS)
        self.buffer_sizes: dict[int, int] = {}
        """The bytes that the steps need in each of the NPU's own regions."""
        self._kernels: dict[Hashable, Kernel] = {}

    @abc.abstractmethod
    def operation(self, name: str, parameter: int) -> Operation:
        """Any command that computes."""

    @abc.abstractmethod
    def transfer(self, number: int) -> Step:
        """A DMA_START, which is the stream's operation of that number."""

    @property
    def ofm_shape(self) -> Shape:
        height, width, depth = (self.registers[f"OFM_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH"))
        return height, width, depth

    def broadcast_shape(self, name: str) -> Shape:
        """The OFM's shape, with 1 on the axes along which an input is repeated."""
        height, width, depth = (
            1 if self.registers.field(f"{name}_BROADCAST", axis) else size
            for axis, size in enumerate(self.ofm_shape)
        )
        return height, width, depth

    def element_type(self, name: str) -> np.dtype:
        precision = f"{name}_PRECISION"
        size = 1 << self.registers.choice(precision, 1 if name == "OFM" else 2, 2, self.ELEMENT_SIZES)
        return np.dtype(f"<{'ui'[self.registers.field(precision, 0)]}{size}")

    def immediate(self, name: str, dtype: np.dtype) -> int:
        """A 16-bit register that holds a value of an element type."""
        return signed(self.registers[name], 16) if dtype.kind == "i" else self.registers[name]

    def zero_point(self, name: str) -> int:
        dtype = self.element_type(name)
        is_wide_input = name != "OFM" and dtype.itemsize >= 4
        return 0 if is_wide_input else self.immediate(f"{name}_ZERO_POINT", dtype)

    def limits(self, dtype: np.dtype) -> tuple[int, int]:
        """What the activation clamps values of a type to."""
        limits = np.iinfo(dtype)
        low, high = (
            min(max(self.immediate(f"ACTIVATION_{end}", dtype), limits.min), limits.max)
            for end in ("MIN", "MAX")
        )
        return min(low, high), high

    def feature_map(self, name: str, shape: Shape) -> FeatureMap:
        """The feature map that the `IFM`, `IFM2` or `OFM` registers describe."""
        registers, (height, width, depth) = self.registers, shape
        if min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
            raise StreamError(f"the {name} would be {height}x{width}x{depth}")
        dtype = self.element_type(name)
        region = registers.field(f"{name}_REGION", 0, 3)
        stride_y, stride_x, stride_c = (registers.stride(f"{name}_STRIDE_{axis}") for axis in "YXC")
        if registers.choice(f"{name}_PRECISION", 6, 2, options=2):  # NHCWB16
            stride_x = _BRICK * dtype.itemsize
            bricks, rest = divmod(depth, _BRICK)
            channels = [(0, bricks, _BRICK), (bricks, 1, rest)]
        else:
            channels = [(0, 1, depth)]
        # Up to four tiles: the left and the right column are each cut at a height of their own.
        x, y0, y1 = (
            min(registers[f"{name}_{cut}_M1"] + 1, limit)
            for cut, limit in (("WIDTH0", width), ("HEIGHT0", height), ("HEIGHT1", height))
        )
        tiles = [(0, y0, 0, x), (0, y1, x, width), (y0, height, 0, x), (y1, height, x, width)]
        pieces = []
        for tile, (top, bottom, left, right) in enumerate(tiles):
            for first, count, lanes in channels:
                extent = (bottom - top, right - left, count, lanes)
                if min(extent) == 0:
                    continue
                address = registers.address(f"{name}_BASE{tile}") + first * stride_c
                span = Span(region, address, extent, (stride_y, stride_x, stride_c, dtype.itemsize), dtype)
                (span.check_writable if name == "OFM" else span.check)(f"the {name}", self.shadow.sizes)
                depths = slice(first * _BRICK, first * _BRICK + count * lanes)
                pieces.append(((slice(None), slice(top, bottom), slice(left, right), depths), span))
        return FeatureMap(shape, dtype, self.zero_point(name), tuple(pieces))

    def window(self, depth: int) -> Window:
        """How the kernel moves over an IFM of that depth."""
        registers, (height, width, _) = self.registers, self.ofm_shape

        def axis(size: int, name: str, first: str, last: str, bit: int, high_bit: int) -> tuple[int, ...]:
            extent = registers[f"KERNEL_{name}_M1"] + 1
            stride = 1 + registers.field("KERNEL_STRIDE", bit)
            stride += 2 * registers.field("KERNEL_STRIDE", high_bit, 3)
            before, after = registers[f"IFM_PAD_{first}"], registers[f"IFM_PAD_{last}"]
            padded = (size - 1) * stride + extent
            dilation = 1 + registers.field("KERNEL_STRIDE", 3 + bit)
            return extent, stride, dilation, before, padded - before - after, padded

        extent, stride, dilation, before, inside, padded = zip(
            axis(height, "HEIGHT", "TOP", "BOTTOM", 1, 9),
            axis(width, "WIDTH", "LEFT", "RIGHT", 0, 6),
            strict=True,
        )
        products = height * width * math.prod(extent) * depth
        if math.prod(padded) * depth > MAX_ELEMENTS or products > MAX_PRODUCTS:
            raise NotEmulated(
                f"a kernel of {extent[0]}x{extent[1]} on {padded[0]}x{padded[1]}x{depth} is too large"
            )
        upscale = Upscale(registers.choice("IFM_UPSCALE", 0, 2, options=3))
        rows, columns = (-(-size // 2) if upscale else size for size in inside)
        ifm = self.feature_map("IFM", (rows, columns, depth))
        return Window(ifm, extent, stride, dilation, before, inside, padded, upscale)

    def convolution_window(self, depthwise: bool) -> Window:
        window = self.window(self.ofm_shape[2] if depthwise else self.registers["IFM_DEPTH_M1"] + 1)
        if window.ifm.dtype.itemsize >= 4:
            raise StreamError(f"a convolution cannot take a {8 * window.ifm.dtype.itemsize}-bit IFM")
        return window

    def constants(self, kind: str, number: int = 0) -> bytes:
        """One of the streams of weights or of scales, as `kind` is `WEIGHT` or `SCALE`."""
        registers, name = self.registers, f"{kind}{number or ''}"
        region, address = registers.field(f"{kind}_REGION", 0, 3), registers.address(f"{name}_BASE")
        size = registers.field(f"{name}_LENGTH", 0, 32)
        return self.shadow.constant(f"the {kind.lower()} stream", region, address, size)

    def kernel(self, ifm: FeatureMap, decode: Callable[..., np.ndarray], *arguments: Hashable) -> Kernel:
        """Decodes weights once, since the stripes of a cascade share them."""
        key = (ifm.magnitude, *arguments)
        if key not in self._kernels:
            self._kernels[key] = Kernel.of(decode(*arguments), ifm.magnitude)
        return self._kernels[key]

    def transfer_shape(self, dimensions: int) -> Shape:
        """The planes, rows and bytes of a transfer in one, two or three dimensions."""
        length = self.registers.address("DMA0_LEN")
        rows = self.registers["DMA0_SIZE0"] if dimensions > 1 else 1
        planes = self.registers["DMA0_SIZE1"] if dimensions > 2 else 1
        if not length * rows * planes:
            raise StreamError("the transfer is empty")
        return planes, rows, length

    def transfer_end(self, end: str, shape: Shape, plane_stride: int, row_stride: int) -> Span:
        """What a transfer reads or writes, as `end` is `SRC` or `DST`."""
        registers = self.registers
        internal = registers.field(f"DMA0_{end}_REGION", 8)
        region = SHRAM if internal else registers.field(f"DMA0_{end}_REGION", 0, 3)
        span = Span(region, registers.address(f"DMA0_{end}"), shape, (plane_stride, row_stride, 1))
        if end == "SRC":
            span.check("the source", self.shadow.sizes)
        else:
            span.check_writable("the destination", self.shadow.sizes)
        return span

    def copy(self, number: int, source: Span, destination: Span) -> Transfer:
        if self.shadow.is_constant(source):
            return Transfer(source, destination, self.shadow.transfer_constants(number, source, destination))
        if SHRAM in (source.region, destination.region):
            raise StreamError("only constants can pass through SHRAM")
        return Transfer(source, destination, None)
