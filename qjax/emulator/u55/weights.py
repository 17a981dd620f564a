"""Puts weights from the order in which the NPU consumes them back into a kernel, and reads their scales."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qjax.emulator.compression import decompress
from qjax.emulator.stream import StreamError

SCALE_RECORD = np.dtype([("bias_low", "<u4"), ("bias_high", "i1"), ("multiplier", "<u4"), ("shift", "u1")])
_MOST_WEIGHTS_PER_BYTE = 64  # a run of zeros costs a bit for every eight


@dataclass(frozen=True)
class Traversal:
    """The order in which one core consumes the weights of its output channels."""

    shape: tuple[int, int, int, int]  # outputs, height, width, inputs
    output_block: int
    output_lanes: int
    subkernel: tuple[int, int]
    input_bits: int
    depthwise: bool
    part_kernel_first: bool

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], tuple[int, ...]]]:
        """Each block's place in the kernel, and its size as stored.

        The size is output groups, output lanes, kernel elements, input groups, input lanes.
        """
        input_block = 16 if self.part_kernel_first or self.input_bits == 16 else 32
        element_step = 4 if self.depthwise else 32 // self.input_bits if self.part_kernel_first else 1
        steps = (self.output_block, *self.subkernel, input_block)
        outputs, rows, columns, inputs = (
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self.shape, steps, strict=True)
        )
        for o, i, y, x in itertools.product(outputs, inputs, rows, columns):
            elements = -(-_length(y) * _length(x) // element_step) * element_step
            if self.depthwise:
                depth = (1, 1)
            else:
                depth = (-(-_length(i) // 8) if self.part_kernel_first else input_block // 8, 8)
            yield (o, y, x, i), (-(-_length(o) // self.output_lanes), self.output_lanes, elements, *depth)


def _length(part: slice) -> int:
    return part.stop - part.start


def joined_kernel(streams: tuple[tuple[bytes, Traversal], ...]) -> np.ndarray:
    """The kernel of all cores, which take turns on the output channels."""
    parts = [decode_kernel(*stream) for stream in streams]
    kernel = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), np.int16)
    for core, part in enumerate(parts):
        kernel[core :: len(parts)] = part
    return kernel


def decode_kernel(data: bytes, traversal: Traversal) -> np.ndarray:
    """The kernel, as outputs x height x width x inputs, with its zero point already taken off."""
    if np.prod(traversal.shape, dtype=np.float64) > _MOST_WEIGHTS_PER_BYTE * len(data):
        shape = "x".join(map(str, traversal.shape))
        raise StreamError(f"the weights are truncated: {len(data)} bytes cannot hold a kernel of {shape}")
    blocks = list(traversal.blocks())
    ends = np.cumsum([np.prod(size) for _, size in blocks])
    stored = np.split(decompress(data, int(ends[-1])), ends[:-1])
    kernel = np.empty(traversal.shape, np.int16)
    for (place, size), block in zip(blocks, stored, strict=True):
        groups, lanes, elements, input_groups, input_lanes = size
        if traversal.part_kernel_first:
            block = block.reshape(input_groups, groups, elements, lanes, input_lanes).transpose(1, 3, 2, 0, 4)
        else:
            block = block.reshape(groups, elements, input_groups, lanes, input_lanes).transpose(0, 3, 1, 2, 4)
        outputs, height, width, inputs = map(_length, place)
        block = block.reshape(groups * lanes, elements, -1)[:outputs, : height * width, :inputs]
        kernel[place] = block.reshape(outputs, height, width, inputs)
    return kernel


def decode_scales(data: bytes, channels: int) -> np.ndarray:
    """Three rows with an entry for each channel: bias, multiplier and right shift."""
    if len(data) < channels * SCALE_RECORD.itemsize:
        raise StreamError(f"the scales are truncated: {len(data)} bytes cannot hold {channels} channels")
    records = np.frombuffer(data, SCALE_RECORD, channels)
    bias = records["bias_high"].astype(np.int64) << 32 | records["bias_low"]
    return np.stack([bias, records["multiplier"], records["shift"] & 63])
