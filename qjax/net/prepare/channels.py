"""Sums and extremes over each channel of many arrays, in one reduction for them all."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.portable import joined, scatter
from ...fixedpoint.scales import namespace
from ...graph import Tensor
from ...typing import Array

BLOCK = 32
"""XLA reduces up to this many elements in one kernel."""


class Channels:
    """Cuts every channel into blocks of one size, filled up with zeros, so that all layers make one matrix."""

    def __init__(self, tensors: Sequence[Tensor | Array], axes: Sequence[int | None]) -> None:
        """A tensor whose axis is None is one channel."""
        self._axes = axes
        self.counts = [1 if axis is None else t.shape[axis] for t, axis in zip(tensors, axes, strict=True)]
        blocks = [math.ceil(t.size / count / BLOCK) for t, count in zip(tensors, self.counts, strict=True)]
        self.tensor_of_channel = np.repeat(np.arange(len(tensors), dtype=np.int32), self.counts)
        self._blocks_of_channel = np.array(blocks, int)[self.tensor_of_channel]

    def rows(self, arrays: Sequence[Array]) -> Iterator[Array]:
        """Each tensor with a channel in each row. NumPy takes them in turn, and so copies no whole model."""
        xp = namespace(*arrays)
        for x, axis, count in zip(arrays, self._axes, self.counts, strict=True):
            yield (x if axis is None else xp.moveaxis(x, axis, 0)).reshape(count, x.size // count)

    def blocks(self, arrays: Sequence[Array]) -> Array:
        """The tensors' values, with a block in each row."""
        xp, matrices = namespace(*arrays), [np.zeros((0, BLOCK), np.float32)]
        for rows in self.rows(arrays):
            matrices.append(xp.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)]).reshape(-1, BLOCK))
        return xp.concatenate(matrices)

    def peaks(self, arrays: Sequence[Array]) -> Array:
        """The largest magnitude in each channel."""
        if namespace(*arrays) is np:
            return joined([np.abs(rows).max(axis=1, initial=0) for rows in self.rows(arrays)])
        blocks = self.blocks(arrays)
        return self.maxima(namespace(blocks).abs(blocks))

    def maxima(self, blocks: Array) -> Array:
        """The highest value of each channel, or zero if that is higher."""
        return self._by_channel("max", blocks.max(axis=1))

    def sums(self, blocks: Array) -> Array:
        return self._by_channel("add", blocks.sum(axis=1))

    def _by_channel(self, how: str, by_block: Array) -> Array:
        channels = np.arange(len(self.tensor_of_channel), dtype=np.int32)
        zeros = np.zeros(len(channels), by_block.dtype)
        return scatter(zeros, how, np.repeat(channels, self._blocks_of_channel), by_block)
