"""The compiled file: a graph, the very bytes that Vela made of it, and whether the two agree."""

import dataclasses

from qjax.graph import Graph
from qjax.targets import Target
from qjax.targets.budgets import Footprint

from .revision import Revision
from .verdict import Fault, Verdict
from .verification import Binary

_SHOWN_SAVINGS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class CompiledFile:
    """What `compile` writes, `emulate` runs and `estimate` describes. Printing it shows the verdict."""

    target: Target
    revision: Revision
    """The user's graph, and what Vela was given in its place."""
    binary: Binary
    verdict: Verdict
    extra_cycles: int | None = 0
    """What the repairs cost, by Vela's estimate. None if Vela compiles nothing without them."""

    @property
    def graph(self) -> Graph:
        return self.revision.original

    @property
    def model(self) -> bytes:
        """The bytes that a board loads."""
        return self.binary.compiled.model

    @property
    def repairs(self) -> tuple[Fault, ...]:
        return self.revision.repairs

    @property
    def savings(self) -> tuple[Fault, ...]:
        """The layers that Vela was given in a cheaper form. Each `message` has the cycles, and `fix` the form."""
        return self.revision.savings

    @property
    def is_revised(self) -> bool:
        """Whether it differs from what Vela makes of the graph as it is."""
        return bool(self.repairs or self.savings)

    @property
    def cycles(self) -> int:
        return self.binary.compiled.summary.cycles

    @property
    def footprint(self) -> Footprint:
        return self.binary.compiled.footprint

    def to_dict(self) -> dict[str, object]:
        """The verdict, the repairs and the savings, in types that JSON has."""
        return {
            "verdict": dataclasses.asdict(self.verdict),
            "repairs": [dataclasses.asdict(repair) for repair in self.repairs],
            "extra_cycles": self.extra_cycles,
            "savings": [dataclasses.asdict(saving) for saving in self.savings],
            "saved_cycles": self.revision.saved_cycles,
        }

    @property
    def findings(self) -> str:
        """The verdict, the repairs and the savings, in words."""
        lines = [str(self.verdict)]
        if self.repairs:
            cost = f"the file takes {self.cycles:,} cycles"
            if self.extra_cycles is not None:
                cost += f", {self.extra_cycles:+,} for the repairs"
            lines.append(f"Vela would have given other integers for these layers; {cost}")
            lines += [repair.describe("repaired") for repair in self.repairs]
        if self.savings:
            lines.append(f"other forms with the same integers save {self.revision.saved_cycles:,} cycles")
            lines += [saving.describe("form") for saving in self.savings[:_SHOWN_SAVINGS]]
            if others := self.savings[_SHOWN_SAVINGS:]:
                lines.append(f"  and {len(others)} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"{self.target}: {self.findings}\n{self.footprint}"
