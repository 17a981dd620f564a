"""What `check` found, for a terminal, a notebook or a program."""

import dataclasses
import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..graph import Node
from ..text import printable
from .definition import BY_OPERATOR, COMMAND_STREAM, Target

_EMULATIONS = {
    COMMAND_STREAM: "Vela's command stream is executed",
    BY_OPERATOR: "by operator, over the target's partition",
    None: "none",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """A rule that an operator breaks, warns of, or waits to be judged by."""

    op: str
    rule: str
    """The rule's id."""
    message: str
    source: str | None = None
    """The user's `file:line`, if traced."""
    fix: str = ""
    name: str = ""
    """The layer's."""
    index: int | None = None
    """The operator's position in `graph.nodes`, or None for a finding about the whole model."""


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """An operator that `trace` replaced by an equivalent that suits the target."""

    op: str
    rule: str
    """The id of the rule that it broke."""
    message: str
    source: str | None = None
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Part:
    """Operators that run one after another on one device, "npu" or "cpu"."""

    device: str
    nodes: tuple[Node, ...]
    indices: tuple[int, ...]
    """Their positions in `graph.nodes`."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict on a model for a target. `ok` means that there are no violations.

    ```python
    report = qjax.check(net)
    for violation in report.violations:
        print(violation.source, violation.op, violation.message, violation.fix)
    ```
    """

    target: Target
    violations: list[Finding]
    warnings: list[Finding]
    pending: list[Finding]
    """Rules that wait for scales."""
    partition: list[Part]
    """In an order in which the parts can run."""
    rewrites: list[Rewrite]

    @property
    def ok(self) -> bool:
        return not self.violations

    @property
    def emulation(self) -> str | None:
        return self.target.emulation

    @property
    def placement(self) -> list[str]:
        """For each of `graph.nodes`, "npu" or "cpu"."""
        devices = {index: part.device for part in self.partition for index in part.indices}
        return [devices[index] for index in sorted(devices)]

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON has."""
        lists = ("violations", "warnings", "pending", "rewrites")
        return {
            "target": self.target.name,
            "ok": self.ok,
            "emulation": self.emulation,
            **{name: [dataclasses.asdict(entry) for entry in getattr(self, name)] for name in lists},
            "partition": [
                {
                    "device": part.device,
                    "operators": [
                        {"index": index, "op": node.op, "name": node.name}
                        for index, node in zip(part.indices, part.nodes, strict=True)
                    ],
                }
                for part in self.partition
            ],
        }

    def __str__(self) -> str:
        return "\n\n".join("\n  ".join(map(printable, block)) for block in self._blocks())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def section(heading: str, *lines: str) -> str:
            items = "".join(f"<li>{html.escape(printable(line))}</li>" for line in lines)
            return f"<p><b>{html.escape(printable(heading))}</b></p><ul>{items}</ul>"

        return f"<div>{''.join(section(*block) for block in self._blocks())}</div>"

    def _blocks(self) -> Iterator[list[str]]:
        """Paragraphs, each a heading and its lines."""
        yield self._summary()
        verdict = "would run on the CPU of" if self.target.npu else "would not run in"
        for index, group in itertools.groupby(self.violations, lambda finding: finding.index):
            findings = list(group)
            heading = "the model does not fit" if index is None else f"{_place(findings[0])} {verdict}"
            yield [f"{heading} {self.target}", *(line for f in findings for line in _explain(f))]
        for findings in _grouped(self.warnings):
            others = f" and {_count(len(findings) - 1, 'other operator')}" if findings[1:] else ""
            yield [f"warning: {_place(findings[0])}{others}", *_explain(findings[0])]
        if self.pending:
            lines = (
                f"{group[0].message} ({_count(len(group), 'operator')})" for group in _grouped(self.pending)
            )
            yield ["pending until there are scales", *lines]
        if self.rewrites:
            yield ["rewritten to fit", *(f"{_place(entry)}: {entry.message}" for entry in self.rewrites)]

    def _summary(self) -> list[str]:
        placement = self.placement
        total = _count(len(placement), "operator")
        if not self.target.npu:
            running = len(placement) - len({finding.index for finding in self.violations} - {None})
            return [f"{self.target}: {running} of {total} can run", "emulation: none"]
        lines = [f"{self.target}: {placement.count('npu')} of {total} on the NPU"]
        if len(self.partition) > 1:
            parts = (f"{part.device.upper()} ({len(part.nodes)})" for part in self.partition)
            lines.append(f"partition: {' > '.join(parts)}")
        return [*lines, f"emulation: {_EMULATIONS.get(self.emulation, self.emulation)}"]


def _place(entry: Finding | Rewrite) -> str:
    return "  ".join(part for part in (entry.source, entry.name, entry.op) if part)


def _explain(finding: Finding) -> list[str]:
    return [finding.message, f"fix: {finding.fix}"] if finding.fix else [finding.message]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.rule, finding.message), []).append(finding)
    return list(groups.values())
