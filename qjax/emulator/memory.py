"""Feature maps as strided views of memory, each checked against its region when it is decoded."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from qjax.emulator.stream import StreamError

CONSTANTS = 0
SHRAM = -1
ACCUMULATORS = -2
"""This region and those below it are the NPU's own, for what one operation leaves to the next."""
MAX_ELEMENTS = 1 << 27  # of one feature map of one sample
_BYTE = np.dtype(np.uint8)

# Each region is an array of bytes with a row for each sample, or with one row that all samples share.
Memory = Mapping[int, np.ndarray]
Shape = tuple[int, int, int]  # height, width, depth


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

    shape: Shape
    dtype: np.dtype
    zero_point: int
    pieces: tuple[tuple[tuple[slice, ...], Span], ...]

    @classmethod
    def packed(cls, region: int, shape: Shape, dtype: np.dtype, zero_point: int = 0) -> "FeatureMap":
        """One that lies without gaps at the start of a region."""
        span = Span(region, 0, (math.prod(shape),), (dtype.itemsize,), dtype)
        return cls(shape, dtype, zero_point, (((slice(None),), span),))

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
        if values.shape[1:] != self.shape:
            values = np.broadcast_to(values, (len(values), *self.shape))
        for part, span in self.pieces:
            span.view(memory)[...] = values[part].reshape(len(values), *span.shape)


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

    def values(self, span: Span) -> np.ndarray | None:
        """Its elements, if they are constants."""
        return span.view({span.region: self._content[span.region][None]}) if self.is_constant(span) else None

    def note_read(self, span: Span) -> None:
        if span.region in self._origin:
            origins = span.bytes_in(self._origin[span.region])
            if origins.any():
                self.needed.update(np.unique(origins).tolist())

    def note_step(self, number: int, reads: Iterable[Span], writes: Iterable[Span]) -> None:
        """Notes a step whose results depend on the sample."""
        self.needed.add(number)
        for span in reads:
            self.note_read(span)
        for span in writes:
            if span.region in self._origin:
                span.bytes_in(self._origin[span.region])[...] = 0

    def transfer_constants(self, number: int, source: Span, destination: Span) -> np.ndarray:
        """Notes a transfer, and returns the bytes that it moves."""
        moved = source.bytes_in(self._content[source.region])
        if source.region != CONSTANTS:
            moved = moved.copy()
        destination.bytes_in(self._content[destination.region])[...] = moved
        destination.bytes_in(self._origin[destination.region])[...] = number
        return moved[..., 0]
