"""Where a tensor has its time, and what every layer that works along time can say of itself."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import ClassVar

from ..graph import Node, Tensor
from .rows import Row, RowBuilder


@dataclasses.dataclass(frozen=True)
class Timeline:
    """How the rows of a tensor move when the clip moves on."""

    axis: int
    rate: Fraction
    """Rows for each frame of the model's input."""
    steady: range
    """The rows that keep their values as they grow older. The others see padding, which stays at the clip's edge."""
    end: int
    """The rows from here on are padding, in the place of frames that have not arrived."""


def overlap(*ranges: range) -> range:
    return range(max(part.start for part in ranges), min(part.stop for part in ranges))


class Stage(abc.ABC):
    """Computes any rows of a node's result, from some rows of its operands."""

    is_worth_keeping: ClassVar[bool] = True
    """False where the rows cost nothing, so that it is better to keep those of the operands."""

    def __init__(self, node: Node, timeline: Timeline) -> None:
        self.node, self.timeline = node, timeline

    @property
    def length(self) -> int:
        return self.node.output.shape[self.timeline.axis]

    @abc.abstractmethod
    def reads(self, rows: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """The rows of each operand that `emit` takes for these `rows`, which ascend."""

    @abc.abstractmethod
    def emit(self, b: RowBuilder, rows: Sequence[int]) -> list[Row]:
        """Add the nodes that compute `rows`, and say where each of them is."""
