"""What running a compiled file showed, and what was done about it."""

import dataclasses

from qjax.graph import Node
from qjax.text import printable

EQUAL, DIFFERS, UNVERIFIED = "equal", "differs", "cannot be verified"


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first tensor on which the emulated NPU and the graph disagree."""

    tensor: str
    op: str
    name: str
    """The layer that computes it."""
    source: str | None
    count: int
    """Of the `size` values of the whole batch."""
    size: int
    largest: float
    """In steps of the tensor's integers."""

    @property
    def amount(self) -> str:
        return f"{self.count:,} of {self.size:,} values differ, by up to {self.largest:g}"

    def __str__(self) -> str:
        place = "  ".join(part for part in (self.source, self.name, self.op) if part)
        return printable(f"{place}: the first tensor to differ is {self.tensor}; {self.amount}")


@dataclasses.dataclass(frozen=True)
class Fault:
    """A layer that Vela compiles to other integers than the graph's."""

    op: str
    name: str
    source: str | None
    """The user's `file:line`, if traced."""
    message: str
    fix: str = ""
    """What was done about it or, if nothing could be, what the user can do."""
    stream: tuple[str, ...] = ()
    """The operations that Vela made of the layer, decoded from their registers."""

    @classmethod
    def at(cls, node: Node, message: str, fix: str = "", stream: tuple[str, ...] = ()) -> "Fault":
        return cls(node.op, node.name, node.source, " ".join(message.split()), fix, stream)

    def describe(self, label: str) -> str:
        """A few indented lines. `label` stands before the fix."""
        place = "  ".join(part for part in (self.source, self.name, self.op) if part)
        lines = [f"  {place}: {self.message}"]
        lines += [f"    Vela's stream: {operation}" for operation in self.stream]
        lines += [f"    {label}: {self.fix}"] if self.fix else []
        return "\n".join(map(printable, lines))


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a compiled file gives its graph's integers."""

    status: str
    """One of "equal", "differs" and "cannot be verified"."""
    reason: str
    """What was run, or why nothing was."""
    roundings: tuple[Fault, ...] = ()
    """Layers that Vela can round by one step otherwise, in whatever form. The file is written."""
    faults: tuple[Fault, ...] = ()
    """Wrong results that nothing repairs. The file is not written."""

    def __str__(self) -> str:
        # A uint8 model has the same rounding in every layer.
        first_of_kind: dict[str, Fault] = {}
        for fault in self.roundings:
            first_of_kind.setdefault(fault.message, fault)
        lines = [f"{self.status}: {printable(self.reason)}"]
        lines += [fault.describe("fix") for fault in (*self.faults, *first_of_kind.values())]
        if others := len(self.roundings) - len(first_of_kind):
            lines.append(f"  and {others} more like these")
        return "\n".join(lines)
