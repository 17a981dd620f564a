"""The support tables of the docs, made from the rules: `python -m qjax.targets.tables > docs/support.md`."""

from collections.abc import Iterable, Iterator, Sequence

from .catalogue import TARGETS
from .definition import Target
from .rules.rule import Rule
from .runtimes.tflite import TFLM, padding_value

INTRODUCTION = """# Support tables

What each target runs, and under which rules. [targets.md](targets.md) explains how to use them.
This page is generated from the rules: `python -m qjax.targets.tables > docs/support.md`."""
CPU_INTRODUCTION = """## A board's CPU

For `tflm`, and for what stays on the CPU of an Ethos-U. `trace` keeps these rules, and `check` warns of a breach."""


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _rule_table(rules: Sequence[Rule], target: Target) -> Iterator[str]:
    yield from (_row(["Rule", "Operators", "Limit", "Fix"]), _row(["---"] * 4))
    for rule in rules:
        ops = ["all"] if rule.ops is None else sorted(set(rule.ops) & set(target.operators))
        if ops:
            waits = " Pending until there are scales." if rule.needs_scales is True else ""
            yield _row([f"`{rule.id}`", ", ".join(ops), rule.sentence + waits, rule.fix])


def _section(family: Sequence[Target]) -> Iterator[str]:
    first = family[0]
    yield from (f"## {_title(family)}", "", f"For {', '.join(f'`{target}`' for target in family)}.", "")
    yield from (f"Operators: {', '.join(sorted(first.operators))}.", "")
    yield from _rule_table(first.rules, first)
    if first.warnings:
        yield from ("", "These give warnings, and do not move an operator to the CPU:", "")
        yield from _rule_table(first.warnings, first)


def _title(family: Sequence[Target]) -> str:
    stems = (target.name.rpartition("-")[0] if len(family) > 1 else target.name for target in family)
    return " and ".join(dict.fromkeys(stems))


def markdown(targets: Iterable[Target] = TARGETS.values()) -> str:
    """A section for each family of targets with the same rules."""
    families: dict[tuple[str, ...], list[Target]] = {}
    for target in targets:
        families.setdefault(tuple(rule.sentence for rule in target.rules), []).append(target)
    sections = ["\n".join(_section(family)) for family in families.values()]
    cpu_table = "\n".join(_rule_table([*TFLM.toolchain.cpu_rules, padding_value], TFLM))
    return "\n\n".join([INTRODUCTION, *sections, CPU_INTRODUCTION, cpu_table])


if __name__ == "__main__":
    print(markdown())
