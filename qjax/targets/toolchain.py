"""The software between a graph and a device: the vendor's compiler, and the kernels on the board's CPU."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from ..graph import Graph, Node
from ..typing import Array
from .rules.rule import Rule

COMMAND_STREAM = "command stream"
BY_OPERATOR = "by operator"

Fusion = Callable[[Graph], Iterable[tuple[Sequence[Node], Sequence[Node]]]]
"""Finds groups of nodes that a compiler replaces, each with the nodes that it judges in their place."""

MovedScale = Literal["result", "operand", "weights"]


@dataclasses.dataclass(frozen=True)
class ScaleMatching:
    """How to choose scales for a compiler that rounds some multipliers otherwise than the runtime does."""

    shared: Collection[str]
    """Operators that keep their input's scale, so that they need no multiplier."""
    scale_to_move: Callable[[Node, int], MovedScale | None]
    """For a quantized node and a version of `params`: which scale moves until the multipliers match."""
    output_scale: Callable[[Array, Array, Array], Array]
    """From the scales of two operands and their product, the scale to give the product."""
    weight_scale: Callable[[Array, Array, Array], Array]
    """From the scales of data, weights (or a second matrix) and result, the scale to give the weights."""


@dataclasses.dataclass(frozen=True)
class Costs:
    """What decides between forms that all run on an NPU, for which a reshape is free whatever zero point it gives."""

    slow: Sequence[Rule]
    """Rules about forms that take far more cycles than others with the same integers."""
    depth_block: int
    """Fewer channels than this take as long as this many."""

    def pixels_to_join(self, width: int, depth: int) -> int:
        """The fewest pixels of a row whose channels together nearly fill whole blocks."""

        def waste(count: int) -> float:
            return math.ceil(count * depth / self.depth_block) * self.depth_block / (count * depth)

        counts = (count for count in range(1, min(width, 1024) + 1) if width % count == 0)
        return min(counts, key=lambda count: (max(waste(count), 1.15), count))


@dataclasses.dataclass(frozen=True)
class Toolchain:
    """What qjax knows of the tools that take a graph to a target."""

    accelerator: str | None = None
    """The compiler's name for the NPU, if `export.compile` can run that compiler. Budgets need one."""
    emulation: str | None = BY_OPERATOR
    """How `export.emulate` runs the target: "command stream", "by operator" or None."""
    fusions: Sequence[Fusion] = ()
    matching: ScaleMatching | None = None
    inexact_types: Collection[tuple[str, str]] = ()
    """Operators, each with a type in which the compiler gives it other integers than the runtime."""
    cpu_rules: Sequence[Rule] = ()
    """Rules of the kernels on the board's CPU. `check` warns of a breach there, and `trace` avoids one."""
    cautious_flags: Sequence[str] = ()
    """Flags with which the compiler takes another way. `export.compile` tries each as a last repair."""
    costs: Costs | None = None
