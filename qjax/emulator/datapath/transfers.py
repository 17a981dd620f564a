"""DMA: plain copies, and those that pick their rows from a list."""

from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.operation import Operation
from qjax.emulator.memory import Memory, Span


@dataclass(frozen=True)
class Transfer:
    source: Span
    destination: Span
    constants: np.ndarray | None  # what it moves, where that is the same for every sample
    assumptions = ()

    @property
    def reads(self) -> list[Span]:
        return [self.source]

    @property
    def writes(self) -> list[Span]:
        return [self.destination]

    def run(self, memory: Memory, samples: int) -> None:
        moved = self.source.view(memory) if self.constants is None else self.constants
        self.destination.view(memory)[...] = moved


@dataclass(frozen=True)
class IndexedTransfer:
    """A gather or a scatter. `indices` has planes x rows, and so has the end that they do not index."""

    source: Span
    destination: Span
    indices: Span
    scatters: bool
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        source, destination = ("x".join(map(str, end.shape)) for end in (self.source, self.destination))
        return f"{'SCATTER' if self.scatters else 'GATHER'} of {source} bytes to {destination}"

    @property
    def reads(self) -> list[Span]:
        """A scatter leaves some of its destination as it was."""
        return [self.source, self.indices, *([self.destination] if self.scatters else [])]

    @property
    def writes(self) -> list[Span]:
        return [self.destination]

    def run(self, memory: Memory, samples: int) -> None:
        source, destination = self.source.view(memory), self.destination.view(memory)
        indexed = destination if self.scatters else source
        rows = self.indices.view(memory).clip(0, indexed.shape[2] - 1)
        place = np.arange(len(indexed))[:, None, None], np.arange(indexed.shape[1])[:, None], rows
        if self.scatters:
            destination[place] = source.copy()
        else:
            destination[...] = source[place]


Step = Operation | Transfer | IndexedTransfer
