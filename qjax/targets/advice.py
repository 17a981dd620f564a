"""Changes that bring a model nearer to a board's budgets, with the figures that were measured for them."""

import dataclasses
from collections.abc import Mapping, Sequence

UNITS = {"sram": "bytes of SRAM", "dram": "bytes of DRAM", "flash": "bytes of flash", "cycles": "cycles"}
NOTHING_MEETS = "nothing that was tried meets the budget"
NOTABLE = 0.05
"""A figure that was within its budget is mentioned if it moves by this share."""

Value = str | float | Mapping[str, int] | Mapping[str, str] | Sequence[str] | Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Change:
    """One thing that a user can do."""

    kind: str
    """One of optimise, memory_mode, boundary, channels, activations, weights, sparsity and input_shapes."""
    value: Value
    """What it is set to. For channels, the count for each layer; for a boundary, the new ends' names."""
    what: str
    how: str
    """The option or the call that applies it, with code between backticks."""


@dataclasses.dataclass(frozen=True)
class Advice:
    """Changes that were made together, and the compiler's figures with and without them."""

    changes: tuple[Change, ...]
    meets: bool
    """Whether following it meets every budget."""
    before: Mapping[str, int]
    """The model's "sram", "dram", "flash" and "cycles"."""
    after: Mapping[str, int]
    limits: Mapping[str, int]

    @property
    def what(self) -> str:
        return " + ".join(change.what for change in self.changes)

    @property
    def missed(self) -> list[str]:
        """The budgets that are exceeded after the changes."""
        return [name for name, limit in self.limits.items() if self.after[name] > limit]

    @property
    def effect(self) -> str:
        """The figures that were over their budgets, and any other that moves much."""
        held = [
            name for name, limit in self.limits.items() if max(self.before[name], self.after[name]) > limit
        ]
        moved = [n for n in UNITS if abs(self.after[n] - self.before[n]) > NOTABLE * self.before[n]]
        text = ", ".join(map(self._figure, dict.fromkeys([*held, *moved])))
        if not self.meets and not self.missed:
            text += "; so near the budget that calibration or training can take it over"
        return text

    def _figure(self, name: str) -> str:
        before, after = self.before[name], self.after[name]
        notes = ["as before" if after == before else f"{after / before - 1:+.1%}" if before else "from none"]
        if name in self.missed:
            notes.append(f"{after - self.limits[name]:,} too many")
        return f"{after:,} {UNITS[name]} ({', '.join(notes)})"

    def lines(self) -> list[str]:
        return [f"{self.what}: {self.effect}", *(f"  {change.how}" for change in self.changes)]

    def to_dict(self) -> dict[str, object]:
        """Everything, in types that JSON has."""
        return {
            "changes": [dataclasses.asdict(change) for change in self.changes],
            "meets": self.meets,
            "before": dict(self.before),
            "after": dict(self.after),
            "saving": {name: self.before[name] - self.after[name] for name in self.before},
        }


def grouped(advice: Sequence[Advice]) -> dict[str, list[Advice]]:
    """Under headings. A group without advice is left out."""
    meeting, others = ([one for one in advice if one.meets == wanted] for wanted in (True, False))
    lesser = "what helps, but is not enough" if meeting else f"{NOTHING_MEETS}, but these help"
    groups = {
        "what would meet the budget, by Vela's estimates for the changed model": meeting,
        lesser: others,
    }
    return {heading: listed for heading, listed in groups.items() if listed}


def summary(advice: Sequence[Advice]) -> str:
    """As the fix of a violation: only what meets the budgets."""
    ways = [
        f"{one.what} for {one.effect}: {', and '.join(change.how for change in one.changes)}"
        for one in advice
        if one.meets
    ]
    return "; or ".join(ways) or f"{NOTHING_MEETS}: raise it, or make the model smaller"
