"""The software between a graph and a device: the vendor's compiler, and the kernels on the board's CPU."""

import dataclasses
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
