"""A target: its operators and rules, with a scale policy, a toolchain and a board."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..errors import QjaxError
from .board import Board
from .rules.rule import Rule, names
from .rules.spelling import require_operators
from .scale_policy import ScalePolicy
from .toolchain import Toolchain


@dataclasses.dataclass(frozen=True, repr=False)
class Target:
    """An NPU or a runtime: the operators that it has, and the rules that they must keep.

    ```python
    target = qjax.Target("my-npu", operators="CONV_2D ADD RESHAPE", rules=[stride_is_one])
    print(qjax.check(graph, target))
    ```

    Args:
        name: What reports call it.
        operators: TensorFlow Lite's names, as a collection or with spaces between them.
        rules: An operator that breaks one of these runs on the CPU.
        warnings: Rules that warn, and leave the operator on the NPU.
        avoid: Rules about forms that the NPU runs, but that `trace` replaces where it can.
        scales: What `trace` follows when it chooses scales.
        toolchain: Its compiler, and the kernels on the board's CPU.
        board: The memory of the board that it is on. `qjax.target` sets it.
        npu: False for a runtime, which has no CPU to fall back to.
        for_version_1: Gives the target that planned version 1 of `params`, if that avoided other forms.
    """

    name: str
    operators: Collection[str]
    rules: Sequence[Rule] = ()
    warnings: Sequence[Rule] = ()
    avoid: Sequence[Rule] = ()
    scales: ScalePolicy = dataclasses.field(default_factory=ScalePolicy)
    toolchain: Toolchain = dataclasses.field(default_factory=Toolchain)
    board: Board = dataclasses.field(default_factory=Board)
    npu: bool = True
    for_version_1: "Callable[[Target], Target] | None" = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "operators", names(self.operators))
        require_operators(f"target {self.name}", self.operators)
        for field in ("rules", "warnings", "avoid"):
            object.__setattr__(self, field, tuple(getattr(self, field)))
        for entry in (*self.rules, *self.warnings, *self.avoid, *self.toolchain.cpu_rules):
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

    @property
    def accelerator(self) -> str | None:
        return self.toolchain.accelerator

    @property
    def emulation(self) -> str | None:
        return self.toolchain.emulation

    @property
    def fatal_rules(self) -> set[str]:
        """The ids of the rules at whose breach the compiler stops."""
        return {rule.id for rule in self.rules if rule.fatal}

    def replace(self, **changes: Any) -> "Target":
        """The same target with other values for some fields.

        ```python
        qjax.target("ethos-n78").replace(name="mine", rules=[stride_is_one])
        ```

        Args:
            changes: Fields of the target, of its board or of its toolchain.
        """
        for part in ("board", "toolchain"):
            old = changes.pop(part, getattr(self, part))
            own = [field.name for field in dataclasses.fields(old) if field.name in changes]
            changes[part] = dataclasses.replace(old, **{name: changes.pop(name) for name in own})
        return dataclasses.replace(self, **changes)
