"""Holds a model to a board's budgets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Protocol

from .footprint import DRAM, FLASH, SRAM, Footprint
from .report import Finding

NAMED_LAYERS = 4


class Layer(Protocol):
    """What a violation says of a layer that takes much memory."""

    @property
    def name(self) -> str: ...
    @property
    def op(self) -> str: ...
    @property
    def source(self) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class Usage:
    """The memory and the time that a model takes, and the layers that take the most."""

    footprint: Footprint
    peak: Sequence[Layer] = ()
    """The layers that run while the most SRAM is in use."""
    largest: Sequence[Layer] = ()
    """The layers with weights, from the largest down."""
    slowest: Sequence[Layer] = ()
    cycles: int | None = None
    """None for a compiled file, which holds no estimate."""
    clock_hz: float = 1.0


def over_budget(usage: Usage, limits: Mapping[str, int], fix: str) -> list[Finding]:
    """A violation for each budget that the model exceeds, which names the layers that take the most."""
    footprint, findings = usage.footprint, []
    if "sram" in limits and footprint.sram > limits["sram"]:
        message = _too_large(SRAM, footprint.sram, limits["sram"]) + _named("at the peak", usage.peak)
        message += f"; in {footprint.memory_mode} it holds {footprint.contents(SRAM)}"
        findings.append(_about(usage.peak, "budget.sram", message, fix))
    if "flash" in limits and footprint.flash > limits["flash"]:
        message = _too_large(FLASH, footprint.flash, limits["flash"])
        message += _named("the largest", usage.largest[:NAMED_LAYERS])
        findings.append(_about(usage.largest, "budget.flash", message, fix))
    if "cycles" in limits and usage.cycles is None:
        message = "a compiled file holds no estimate of its cycles, so that budget cannot be held"
        findings.append(Finding("", "budget.unknown", message, fix=fix))
    elif "cycles" in limits and usage.cycles is not None and usage.cycles > limits["cycles"]:
        taken, allowed = (
            f"{cycles} cycles ({1e3 * cycles / usage.clock_hz:.3g} ms)"
            for cycles in (usage.cycles, limits["cycles"])
        )
        message = f"an inference takes an estimated {taken}, and must take at most {allowed}"
        message += _named("the slowest", usage.slowest[:NAMED_LAYERS])
        findings.append(_about(usage.slowest, "budget.cycles", message, fix))
    return findings


def needs_dram(footprint: Footprint) -> list[Finding]:
    """A warning if part of the model is in DRAM, which no budget covers and many boards lack."""
    if not footprint.dram:
        return []
    contents = footprint.contents(DRAM)
    message = f"it also needs {footprint.dram:,} bytes of DRAM in {footprint.memory_mode}: {contents}"
    fix = "for a board without DRAM, name its memory_mode and system_config, or pass its vendor's config"
    return [Finding("", "budget.dram", message, fix=fix)]


def _too_large(memory: str, found: int, budget: int) -> str:
    return f"{memory} is an estimated {found} bytes, and must be at most {budget}"


def _named(which: str, layers: Sequence[Layer]) -> str:
    return f"; {which}: {', '.join(f'{layer.name} ({layer.op})' for layer in layers)}" if layers else ""


def _about(layers: Sequence[Layer], rule: str, message: str, fix: str) -> Finding:
    if not layers:
        return Finding("", rule, message, fix=fix)
    return Finding(layers[0].op, rule, message, layers[0].source, fix, layers[0].name)
