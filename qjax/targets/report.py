"""What `check` found, for a terminal, a notebook or a program."""

import collections
import dataclasses
import html
import itertools
from collections.abc import Iterator

from ..graph import Node
from ..text import printable
from .advice import Advice, grouped
from .definition import Target
from .footprint import Footprint
from .toolchain import BY_OPERATOR, COMMAND_STREAM

_PARTS_SHOWN = 10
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
    others: tuple[int, ...] = ()
    """For a warning, the positions of further operators with the same cause."""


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
    footprint: Footprint | None = None
    """The memory that it takes, for a compiled file or a target with budgets."""
    advice: list[Advice] = dataclasses.field(default_factory=list)
    """If a budget is missed: the changes that were measured to help, with those that meet all budgets first."""

    @property
    def fatal(self) -> list[Finding]:
        """The violations at which the target's compiler stops, so that no part of the model is compiled."""
        return [finding for finding in self.violations if finding.rule in self.target.fatal_rules]

    @property
    def ok(self) -> bool:
        return not self.violations

    @property
    def emulation(self) -> str | None:
        return self.target.emulation

    @property
    def placement(self) -> list[str]:
        """For each of `graph.nodes`, "npu" or "cpu". It is "cpu" for all if nothing compiles."""
        devices = {index: part.device for part in self.partition for index in part.indices}
        return [devices[index] for index in sorted(devices)]

    def to_dict(self) -> dict[str, object]:
        """Everything, in types that JSON has."""
        lists = ("violations", "warnings", "pending", "rewrites")
        return {
            "target": self.target.name,
            "ok": self.ok,
            "compiles": not self.fatal,
            "emulation": self.emulation,
            "footprint": None if self.footprint is None else self.footprint.to_dict(),
            **{name: [_as_dict(entry) for entry in getattr(self, name)] for name in lists},
            "advice": [advice.to_dict() for advice in self.advice],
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
        fatal = self.fatal
        operators: dict[tuple[str, ...], list[Finding]] = {}
        for index, group in itertools.groupby(self.violations, lambda finding: finding.index):
            findings = list(group)
            explanation = [line for finding in findings for line in _explain(finding)]
            if index is None:
                if self.advice:  # It is their fix, at length.
                    explanation = [finding.message for finding in findings]
                yield [f"the model does not fit {self.target}", *explanation]
                for heading, listed in grouped(self.advice).items():
                    yield [heading, *(line for advice in listed for line in advice.lines())]
                continue
            if any(finding in fatal for finding in findings):
                verdict = "stops the compiler of"
            elif self.target.npu and findings[0].rule != "compiled":
                verdict = "would run on the CPU of"
            else:
                verdict = "would not run in"
            # Operators of one kind from one line, with the same faults, share a paragraph.
            key = (verdict, findings[0].op, findings[0].source or "", *explanation)
            operators.setdefault(key, []).append(findings[0])
        for (verdict, _op, _source, *explanation), alike in operators.items():
            yield [f"{_place(alike[0])}{_and_others(len(alike) - 1)} {verdict} {self.target}", *explanation]
        for warning in self.warnings:
            place = _place(warning) or "the whole model"
            yield [f"warning: {place}{_and_others(len(warning.others))}", *_explain(warning)]
        if self.pending:
            counts = collections.Counter((finding.rule, finding.message) for finding in self.pending)
            lines = (f"{message} ({_count(count, 'operator')})" for (_, message), count in counts.items())
            yield ["pending until there are scales", *lines]
        if self.rewrites:
            yield ["rewritten to fit", *(f"{_place(entry)}: {entry.message}" for entry in self.rewrites)]

    def _summary(self) -> list[str]:
        placement = self.placement
        total = _count(len(placement), "operator")
        if not self.target.npu:
            running = len(placement) - len({finding.index for finding in self.violations} - {None})
            return [f"{self.target}: {running} of {total} can run", "emulation: none"]
        if self.fatal:
            stopping = len({finding.index for finding in self.fatal})
            return [f"{self.target}: nothing compiles, since the compiler stops at {stopping} of {total}"]
        if any(finding.rule == "compiled" for finding in self.violations):
            return [f"{self.target}: nothing runs, since the file was compiled for another NPU"]
        lines = [f"{self.target}: {placement.count('npu')} of {total} on the NPU"]
        if len(self.partition) > 1:
            parts = [f"{part.device.upper()} ({len(part.nodes)})" for part in self.partition]
            if len(parts) > _PARTS_SHOWN:
                parts[_PARTS_SHOWN:] = [f"{len(parts) - _PARTS_SHOWN} more"]
            lines.append(f"partition: {' > '.join(parts)}")
        if self.footprint is not None:
            lines.append(str(self.footprint))
        return [*lines, f"emulation: {_EMULATIONS.get(self.emulation, self.emulation)}"]


def _place(entry: Finding | Rewrite) -> str:
    return "  ".join(part for part in (entry.source, entry.name, entry.op) if part)


def _explain(finding: Finding) -> list[str]:
    return [finding.message, f"fix: {finding.fix}"] if finding.fix else [finding.message]


def _and_others(count: int) -> str:
    return f" and {_count(count, 'other operator')}" if count else ""


def _as_dict(entry: Finding | Rewrite) -> dict[str, object]:
    fields = dataclasses.asdict(entry)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
