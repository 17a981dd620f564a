"""Holds a model to a board's budgets."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from .board import Board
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
    """The memory that a model takes, and the layers that take the most."""

    footprint: Footprint
    peak: Sequence[Layer] = ()
    """The layers that run while the most SRAM is in use."""
    largest: Sequence[Layer] = ()
    """The layers with weights, from the largest down."""


def over_budget(usage: Usage, board: Board) -> list[Finding]:
    """A violation for each budget that the model exceeds, which names the layers that take the most."""
    footprint, findings = usage.footprint, []
    if board.sram is not None and footprint.sram > board.sram:
        fix = "use a smaller input, fewer channels or an earlier stride where the most is in use"
        if footprint.model_in == SRAM:
            fix = f"keep the weights out of SRAM, as with memory_mode='Shared_Sram'; or {fix}"
        message = _too_large(SRAM, footprint.sram, board.sram) + _named("at the peak", usage.peak)
        message += f"; in {footprint.memory_mode} it holds {footprint.contents(SRAM)}"
        findings.append(_about(usage.peak, "budget.sram", message, fix))
    if board.flash is not None and footprint.flash > board.flash:
        fix = 'use fewer channels, or fewer bits for the largest layers, as in weights="int4"'
        message = _too_large(FLASH, footprint.flash, board.flash)
        message += _named("the largest", usage.largest[:NAMED_LAYERS])
        findings.append(_about(usage.largest, "budget.flash", message, fix))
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
