"""What defines a rule and a target."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ..core.operator import FixedScale
from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from .board import Board
from .rules.spelling import require_operators

Predicate = Callable[..., str | bool | None]
Producers = Mapping[Tensor, Node]
Fusion = Callable[[Graph], Iterable[tuple[Sequence[Node], Sequence[Node]]]]
"""Finds groups of nodes that a toolchain replaces, each with the nodes that it judges in their place."""

COMMAND_STREAM = "command stream"
BY_OPERATOR = "by operator"


def names(ops: str | Iterable[str]) -> frozenset[str]:
    return frozenset(ops.split() if isinstance(ops, str) else ops)


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """One limit of a target.

    ```python
    Rule(
        "conv.stride", "CONV_2D DEPTHWISE_CONV_2D", "The stride is 1.",
        lambda node: node.attrs["stride"] == (1, 1) or f"stride is {node.attrs['stride']}, and must be 1",
        fix="pool after a stride-1 convolution",
    )
    ```
    """

    id: str
    ops: Collection[str] | None
    """TensorFlow Lite's names of the operators that it is about, or None for all."""
    sentence: str
    predicate: Predicate
    """True or None if a node keeps the rule. Otherwise the value found and the value required, or False."""
    fix: str = ""
    needs_scales: bool | Callable[[Node], bool] = False
    """The verdict on a node depends on trained scales, so it is pending until there are some."""
    needs_producers: bool = False
    """The predicate also takes a mapping from each tensor to the node that writes it."""
    fatal: bool = False
    """The target's compiler does not leave such a node to the CPU: it stops, and compiles nothing."""

    def __post_init__(self) -> None:
        if not callable(self.predicate):
            raise QjaxError(f"the predicate of rule {self.id} is {self.predicate!r}, and must be a function")
        if self.ops is not None:
            object.__setattr__(self, "ops", names(self.ops))
            require_operators(f"rule {self.id}", self.ops)

    def applies_to(self, node: Node) -> bool:
        return self.ops is None or node.op in self.ops

    def waits(self, node: Node) -> bool:
        return self.needs_scales(node) if callable(self.needs_scales) else self.needs_scales

    def complaint(self, node: Node, producers: Producers | None = None) -> str | None:
        """How a node breaks the rule, if it does."""
        verdict = self.predicate(node, producers or {}) if self.needs_producers else self.predicate(node)
        if isinstance(verdict, str):
            return verdict or None
        return None if verdict is None or verdict else f"it breaks the rule: {self.sentence}"


def rule(
    id: str,
    ops: Collection[str] | None,
    sentence: str,
    fix: str = "",
    needs_scales: bool | Callable[[Node], bool] = False,
) -> Callable[[Predicate], Rule]:
    """Decorate a predicate to make it a `Rule`."""
    return lambda predicate: Rule(id, ops, sentence, predicate, fix, needs_scales)


@dataclasses.dataclass(frozen=True)
class ScalePolicy:
    """What `trace` follows when it chooses scales for a target, beyond each operator's own scale rule."""

    per_tensor_weights: Collection[str] = frozenset()
    """Operators whose weights have one scale."""
    fixed: Mapping[str, FixedScale] = dataclasses.field(default_factory=dict)
    """By operator and type, the scale and zero point of the result."""
    shared: Collection[str] = frozenset()
    """Operators whose real-valued operands and results share one scale and zero point."""
    max_ratio: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By operator, what input scale (times weight scale, if it has weights) / output scale stays below."""

    def __post_init__(self) -> None:
        for field in ("per_tensor_weights", "shared"):
            object.__setattr__(self, field, names(getattr(self, field)))
        require_operators(
            "the scale policy", [*self.per_tensor_weights, *self.shared, *self.fixed, *self.max_ratio]
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Target:
    """An NPU or a runtime: the operators that it has, and the rules that they must keep.

    ```python
    target = qjax.Target("my-npu", operators="CONV_2D ADD RESHAPE", rules=[stride_is_one])
    print(qjax.check(graph, target))
    ```
    """

    name: str
    operators: Collection[str]
    rules: Sequence[Rule] = ()
    warnings: Sequence[Rule] = ()
    """Rules about the operators that run on the NPU, which do not change where they run."""
    avoid: Sequence[Rule] = ()
    """Rules about forms that the NPU runs, but that `trace` replaces where it can."""
    scales: ScalePolicy = dataclasses.field(default_factory=ScalePolicy)
    fusions: Sequence[Fusion] = ()
    npu: bool = True
    """False for a runtime, which has no CPU to fall back to."""
    emulation: str | None = BY_OPERATOR
    """How `export.emulate` runs it: "command stream", "by operator" or None."""
    accelerator: str | None = None
    """Vela's name for it, if Vela compiles for it."""
    estimator: str | None = None
    """`module:function`, which gives the `budgets.Usage` of a graph on it. Budgets need one."""
    board: Board = dataclasses.field(default_factory=Board)
    cpu_rules: Sequence[Rule] = ()
    """Rules of the kernels on the board's CPU. `check` warns of a breach there, and `trace` avoids one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "operators", names(self.operators))
        require_operators(f"target {self.name}", self.operators)
        for field in ("rules", "warnings", "avoid", "fusions", "cpu_rules"):
            object.__setattr__(self, field, tuple(getattr(self, field)))
        for entry in (*self.rules, *self.warnings, *self.avoid, *self.cpu_rules):
            if not isinstance(entry, Rule):
                raise QjaxError(f"target {self.name} lists {entry!r}, which must be a qjax.Rule")

    def __hash__(self) -> int:
        return hash((self.name, self.board))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        given = "".join(f", {key}={value!r}" for key, value in self.board.given().items())
        return f"Target({self.name!r}{given})"

    @property
    def sram(self) -> int | None:
        return self.board.sram

    @property
    def flash(self) -> int | None:
        return self.board.flash

    @property
    def memory_mode(self) -> str | None:
        return self.board.memory_mode

    def replace(self, **changes: Any) -> "Target":
        """The same target with other values for some fields, its own or its board's."""
        of_board = {
            field.name: changes.pop(field.name)
            for field in dataclasses.fields(Board)
            if field.name in changes
        }
        board = dataclasses.replace(changes.pop("board", self.board), **of_board)
        return dataclasses.replace(self, board=board, **changes)
