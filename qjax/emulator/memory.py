"""Feature maps as strided views of memory, each checked against its region when it is decoded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qjax.emulator.stream import Registers, StreamError, signed

CONSTANTS = 0
SHRAM = -1
MAX_ELEMENTS = 1 << 27  # of one feature map of one sample
_BRICK = 16
_BYTE = np.dtype(np.uint8)

# Each region is an array of bytes with a row for each sample, or with one row that all samples share.
Memory = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Span:
    """Evenly spaced elements of one region."""

    region: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = (1,)
    dtype: np.dtype = _BYTE

    def check(self, what: str, sizes: Mapping[int, int]) -> None:
        if self.region not in sizes:
            raise StreamError(f"{what} is in region {self.region}, which the model does not provide")
        start, end = self.address, self.address + self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        if start < 0 or end > sizes[self.region]:
            region = "SHRAM" if self.region == SHRAM else f"region {self.region}"
            raise StreamError(
                f"{what} covers bytes {start} to {end} of {region}, which has {sizes[self.region]}"
            )

    def check_writable(self, what: str, sizes: Mapping[int, int]) -> None:
        self.check(what, sizes)
        if self.region == CONSTANTS:
            raise StreamError(f"{what} would overwrite the constants in region {CONSTANTS}")
        if math.prod(self.shape) * self.dtype.itemsize > sizes[self.region]:
            raise StreamError(f"{what} is larger than region {self.region}, and so would overwrite itself")

    def view(self, memory: Memory) -> np.ndarray:
        rows = memory[self.region]
        strides = (rows.shape[1], *self.strides)
        return np.ndarray((len(rows), *self.shape), self.dtype, rows, self.address, strides)

    def bytes_in(self, row: np.ndarray) -> np.ndarray:
        """The entries of `row`, which has one for each byte of the region, that this span covers."""
        strides = [stride * row.itemsize for stride in (*self.strides, 1)]
        shape = (*self.shape, self.dtype.itemsize)
        return np.ndarray(shape, row.dtype, row, self.address * row.itemsize, strides)


@dataclass(frozen=True)
class FeatureMap:
    """Height x width x depth elements. Each piece is a part of them and where that lies in memory."""

    shape: tuple[int, int, int]
    dtype: np.dtype
    zero_point: int
    pieces: tuple[tuple[tuple[slice, ...], Span], ...]

    def __str__(self) -> str:
        return f"{self.dtype} {'x'.join(map(str, self.shape))}"

    @property
    def spans(self) -> list[Span]:
        return [span for _, span in self.pieces]

    @property
    def magnitude(self) -> int:
        """The most that an element can differ from the zero point."""
        limits = np.iinfo(self.dtype)
        return max(limits.max - self.zero_point, self.zero_point - limits.min)

    def read(self, memory: Memory, dtype: type) -> np.ndarray:
        """The elements less their zero point, for each sample."""
        values: np.ndarray = np.empty((len(memory[self.spans[0].region]), *self.shape), dtype)
        for part, span in self.pieces:
            values[part].reshape(len(values), *span.shape)[...] = span.view(memory)
        if self.zero_point:
            values -= self.zero_point
        return values

    def write(self, memory: Memory, values: np.ndarray) -> None:
        values = np.broadcast_to(values.astype(self.dtype, copy=False), (len(values), *self.shape))
        for part, span in self.pieces:
            span.view(memory)[...] = values[part].reshape(len(values), *span.shape)


def element_type(registers: Registers, name: str) -> np.dtype:
    size = 1 << registers.choice(f"{name}_PRECISION", 1 if name == "OFM" else 2, 2, options=3)
    return np.dtype(f"<{'ui'[registers.field(f'{name}_PRECISION', 0)]}{size}")


def immediate(registers: Registers, name: str, dtype: np.dtype) -> int:
    """A 16-bit register that holds a value of an element type."""
    return signed(registers[name], 16) if dtype.kind == "i" else registers[name]


def feature_map(
    registers: Registers, name: str, shape: tuple[int, int, int], sizes: Mapping[int, int]
) -> FeatureMap:
    """The feature map that the `IFM`, `IFM2` or `OFM` registers describe."""
    height, width, depth = shape
    if min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise StreamError(f"the {name} would be {height}x{width}x{depth}")
    dtype = element_type(registers, name)
    region = registers.field(f"{name}_REGION", 0, 3)
    stride_y, stride_x, stride_c = (registers.stride(f"{name}_STRIDE_{axis}") for axis in "YXC")
    if registers.choice(f"{name}_PRECISION", 6, 2, options=2):  # NHCWB16
        stride_x = _BRICK * dtype.itemsize
        bricks, rest = divmod(depth, _BRICK)
        channels = [(0, bricks, _BRICK), (bricks, 1, rest)]
    else:
        channels = [(0, 1, depth)]
    # Up to four tiles: the left and the right column are each cut at a height of their own.
    x, y_left, y_right = (
        min(registers[f"{name}_{cut}_M1"] + 1, limit)
        for cut, limit in (("WIDTH0", width), ("HEIGHT0", height), ("HEIGHT1", height))
    )
    tiles = [(0, y_left, 0, x), (0, y_right, x, width), (y_left, height, 0, x), (y_right, height, x, width)]
    pieces = []
    for tile, (top, bottom, left, right) in enumerate(tiles):
        for first, count, lanes in channels:
            extent = (bottom - top, right - left, count, lanes)
            if min(extent) == 0:
                continue
            address = registers.address(f"{name}_BASE{tile}") + first * stride_c
            span = Span(region, address, extent, (stride_y, stride_x, stride_c, dtype.itemsize), dtype)
            (span.check_writable if name == "OFM" else span.check)(f"the {name}", sizes)
            depths = slice(first * _BRICK, first * _BRICK + count * lanes)
            pieces.append(((slice(None), slice(top, bottom), slice(left, right), depths), span))
    wide_input = name != "OFM" and dtype.itemsize == 4
    zero_point = 0 if wide_input else immediate(registers, f"{name}_ZERO_POINT", dtype)
    return FeatureMap(shape, dtype, zero_point, tuple(pieces))


class Shadow:
    """Follows constants through DMA while a stream is decoded.

    Weights, scales and tables are then decoded once, wherever they are staged, and a transfer that stages
    nothing else need not be repeated for every sample.
    """

    def __init__(self, constants: bytes, sizes: Mapping[int, int]) -> None:
        self.sizes = {**sizes, CONSTANTS: len(constants)}
        self._content = {region: np.zeros(size, np.uint8) for region, size in sizes.items()}
        self._content[CONSTANTS] = np.frombuffer(constants, np.uint8)
        # For each byte, the number of the transfer that brought a constant there, or 0.
        self._origin = {region: np.zeros(size, np.int32) for region, size in sizes.items()}
        self.needed: set[int] = set()

    def is_constant(self, span: Span) -> bool:
        return span.region == CONSTANTS or bool(span.bytes_in(self._origin[span.region]).all())

    def constant(self, what: str, region: int, address: int, size: int) -> bytes:
        span = Span(region, address, (size,))
        span.check(what, self.sizes)
        if not self.is_constant(span):
            raise StreamError(f"{what} is read from memory that no DMA has filled with constants")
        return self._content[region][address : address + size].tobytes()

    def note_read(self, span: Span) -> None:
        if span.region != CONSTANTS:
            origins = span.bytes_in(self._origin[span.region])
            if origins.any():
                self.needed.update(np.unique(origins).tolist())

    def note_write(self, span: Span) -> None:
        span.bytes_in(self._origin[span.region])[...] = 0

    def transfer_constants(self, number: int, source: Span, destination: Span) -> np.ndarray:
        """Notes a transfer, and returns the bytes that it moves."""
        moved = source.bytes_in(self._content[source.region])
        if source.region != CONSTANTS:
            moved = moved.copy()
        destination.bytes_in(self._content[destination.region])[...] = moved
        destination.bytes_in(self._origin[destination.region])[...] = number
        return moved[..., 0]
