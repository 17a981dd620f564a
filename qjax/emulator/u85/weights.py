"""Puts weights from the order in which the Ethos-U85 consumes them back into a kernel, and reads their scales.

The loops, outermost first, are: output block, input block, sub-kernel, input group, output micro-block, tap,
step of 8 or 16 inputs, output lane, input lane. The weight decoders take turns on four output lanes each.
Weights in the 2:4 pattern are stored with their zeros, so the pattern changes only these loops' sizes.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qjax.emulator.compression import decompress
from qjax.emulator.stream import StreamError
from qjax.emulator.u85.fast_format import unpack

_TURN = 4  # output channels that one decoder handles before the next takes over
_SUBKERNEL = 8  # rows and columns, dilation included
_MOST_WEIGHTS_PER_BYTE = 64  # a run of zeros costs a bit for every eight
_SCALE_RECORD_SIZE = 10
# The heights and widths that a micro-block can have, by the NPU's MACs per cycle.
_MICRO_BLOCKS = {
    128: ((1, 1), (1, 2)),
    256: ((1, 2), (1, 4), (2, 2)),
    512: ((1, 4), (2, 2)),
    1024: ((1, 4), (2, 2), (2, 4)),
    2048: ((1, 4), (2, 2), (4, 4)),
}


@dataclass(frozen=True)
class Traversal:
    """The order in which the NPU consumes a kernel. Pairs are (vertical, horizontal)."""

    shape: tuple[int, int, int, int]  # outputs, height, width, inputs
    macs: int
    decoders: int
    output_block: int
    micro_block: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    input_bits: int
    depthwise: bool
    part_kernel_first: bool
    sparse: bool
    fast: bool

    def __post_init__(self) -> None:
        if self.micro_block not in _MICRO_BLOCKS[self.macs]:
            height, width = self.micro_block
            raise StreamError(f"an Ethos-U85 with {self.macs} MACs has no micro-block of {height}x{width}")
        if self.depthwise and (self.fast or self.sparse):
            raise StreamError("a depthwise convolution cannot take weights in the fast format or in 2:4")

    @property
    def streams(self) -> int:
        """How many weight streams hold any of the kernel."""
        return 1 if self.fast else min(self.decoders, -(-self.shape[0] // _TURN))

    @property
    def output_lanes(self) -> int:
        """A micro-block's depth, which no register gives: each of its outputs has eight MACs."""
        return self.macs // (8 * math.prod(self.micro_block))

    @property
    def input_block(self) -> int:
        """An input block's depth, which no register gives either."""
        if self.depthwise:
            return 1
        if self.part_kernel_first:
            return 16
        if self.sparse:
            return 128 if self.input_bits == 8 else 64
        return 32 if self.macs <= 256 and self.output_lanes == 16 else 64

    @property
    def input_group(self) -> int:
        is_halved = self.part_kernel_first and self.input_bits == 16 and not self.sparse
        return min(8, self.input_block) if is_halved else self.input_block

    @property
    def input_lanes(self) -> int:
        return 1 if self.depthwise else 16 if self.sparse else 8

    @property
    def tap_group(self) -> tuple[int, int]:
        """How many taps are consumed together, and how many empty ones follow them."""
        if self.depthwise:
            return 10, 0 if self.macs <= 256 and self.input_bits == 8 else 2 if self.macs <= 512 else 6
        if self.part_kernel_first:
            return 10 if self.input_bits == 16 or self.sparse else 5, 0
        return 1, 0


@dataclass(frozen=True)
class _Subkernel:
    rows: np.ndarray  # of each tap, in the kernel
    columns: np.ndarray
    slots: np.ndarray  # of each tap, among those that are stored
    slot_count: int


@dataclass(frozen=True)
class _Block:
    outputs: range
    inputs: range
    taps: _Subkernel
    stored: tuple[int, ...]  # for one decoder: groups, micro-blocks, slots, steps, turns, lanes, input lanes


def _parts(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


@functools.lru_cache(maxsize=256)
def _subkernel(rows: range, columns: range, stride: tuple[int, int], group: int, gap: int) -> _Subkernel:
    """Taps go by their phase of the stride, and within a phase along rows, to and fro."""
    taps = [
        (row, column)
        for down in range(stride[0])
        for across in range(stride[1])
        for number, row in enumerate(rows[down :: stride[0]])
        for column in columns[across :: stride[1]][:: -1 if number % 2 else 1]
    ]
    order = np.arange(len(taps))
    tap_rows, tap_columns = np.array(taps).T
    return _Subkernel(
        tap_rows, tap_columns, order + order // group * gap, -(-len(taps) // group) * (group + gap)
    )


def _blocks(order: Traversal) -> Iterator[_Block]:
    outputs, height, width, inputs = order.shape
    stride = order.stride if order.depthwise or order.part_kernel_first else (1, 1)
    rows = _parts(height, _SUBKERNEL // order.dilation[0])
    columns = _parts(width, _SUBKERNEL // order.dilation[1])
    input_blocks = _parts(inputs, order.input_block)
    group, lanes, tap_group = order.input_group, order.output_lanes, order.tap_group
    innermost = (group // order.input_lanes, lanes // (_TURN * order.decoders), _TURN, order.input_lanes)
    for number, some_outputs in enumerate(_parts(outputs, order.output_block)):
        # Every second output block starts with the input block that the last one ended on.
        for some_inputs in input_blocks[:: -1 if number % 2 else 1]:
            outermost = (-(-len(some_inputs) // group), -(-len(some_outputs) // lanes))
            for some_columns in columns:
                for some_rows in rows:
                    taps = _subkernel(some_rows, some_columns, stride, *tap_group)
                    yield _Block(some_outputs, some_inputs, taps, (*outermost, taps.slot_count, *innermost))


def _shares(streams: tuple[bytes, ...], order: Traversal, count: int) -> np.ndarray:
    """A row of `count` weights for each decoder."""
    if order.fast:  # One stream, in which the decoders take turns on a group of taps.
        share = order.output_lanes // order.decoders * order.input_group * order.tap_group[0]
        weights = unpack(streams[0], count * order.decoders)
        return weights.reshape(-1, order.decoders, share).swapaxes(0, 1).reshape(order.decoders, count)
    shares = np.zeros((order.decoders, count), np.int16)
    for decoder in range(order.streams):
        shares[decoder] = decompress(streams[decoder], count)
    return shares


def decode_kernel(streams: tuple[bytes, ...], order: Traversal) -> np.ndarray:
    """The kernel, as outputs x height x width x inputs, with its zero point already taken off."""
    size = min(map(len, streams[: order.streams]))
    blocks, count = [], 0
    for block in _blocks(order):
        blocks.append((count, block))
        count += math.prod(block.stored)
        if count > _MOST_WEIGHTS_PER_BYTE * size:
            shape = "x".join(map(str, order.shape))
            raise StreamError(f"the weights are truncated: {size} bytes cannot hold a kernel of {shape}")
    shares = _shares(streams, order, count)
    kernel = np.empty(order.shape, np.int16)
    for start, block in blocks:
        outputs, inputs, taps = block.outputs, block.inputs, block.taps
        stored = shares[:, start : start + math.prod(block.stored)].reshape(order.decoders, *block.stored)
        # To micro-blocks, turns, decoders, lanes; slots; groups, steps, input lanes.
        weights = stored.transpose(2, 5, 0, 6, 3, 1, 4, 7)
        weights = weights.reshape(math.prod(weights.shape[:4]), taps.slot_count, -1)
        place = np.s_[outputs.start : outputs.stop, taps.rows, taps.columns, inputs.start : inputs.stop]
        kernel[place] = weights[: len(outputs), taps.slots, : len(inputs)]
    return kernel


def decode_scales(data: bytes, channels: int, accumulator_bits: int) -> np.ndarray:
    """Three rows with an entry for each channel: bias, multiplier and right shift.

    A record's first eight bytes hold a bias as wide as the accumulator, and a multiplier in the rest.
    """
    if len(data) < channels * _SCALE_RECORD_SIZE:
        raise StreamError(f"the scales are truncated: {len(data)} bytes cannot hold {channels} channels")
    records = np.frombuffer(data, [("both", "<i8"), ("shift", "u1"), ("unused", "u1")], channels)
    rest = 64 - accumulator_bits
    bias = records["both"] << rest >> rest
    multiplier = records["both"] >> accumulator_bits & (1 << rest - 1) - 1
    return np.stack([bias, multiplier, records["shift"] & 63])
