"""Compiling within a board's memory, and refusing a file that is not."""

import dataclasses
import difflib
import warnings
from typing import Any

from qjax.errors import QjaxError, QjaxWarning
from qjax.targets import Target
from qjax.targets.budgets import Usage, needs_dram, over_budget
from qjax.targets.footprint import SRAM, Footprint

from . import vela, vela_config

BOARD_OPTIONS = ("memory_mode", "system_config", "config")
VELA_OPTIONS = (*BOARD_OPTIONS, "optimise", "arena_cache_size", "flags", "time_limit")
_LARGEST_CACHE = 2**31 - 1
_RETRIES = 2


def compile_within(model: bytes, target: Target, steps: bool = False, **options: Any) -> vela.Compiled:
    """Compiles in the memory mode of the target's board, and within its SRAM if Vela can.

    `options` are those of `vela.compile_bytes`, and take precedence over the board's.
    """
    for option in options:
        if option not in VELA_OPTIONS:
            close = difflib.get_close_matches(option, VELA_OPTIONS, 1)
            guess = f" (did you mean {close[0]}?)" if close else ""
            raise QjaxError(f"there is no option {option!r}{guess}; Vela's are {', '.join(VELA_OPTIONS)}")
    accelerator = target.accelerator
    if accelerator not in vela.ACCELERATORS:
        raise QjaxError(f"Vela does not compile for {target}; it does for {', '.join(vela.ACCELERATORS)}")
    given = {option: value for option, value in options.items() if value is not None}
    board = dataclasses.replace(target.board, **{key: given[key] for key in BOARD_OPTIONS if key in given})
    given |= {key: getattr(board, key) for key in BOARD_OPTIONS}
    if board.sram is None or "arena_cache_size" in given:
        return vela.compile_bytes(model, accelerator, steps=steps, **given)

    modes_limit = vela_config.configuration(accelerator, board).cache_size
    cache = min(board.sram, _LARGEST_CACHE if modes_limit is None else modes_limit)
    best = vela.compile_bytes(model, accelerator, steps=steps, arena_cache_size=cache, **given)
    # Vela plans only the tensors. Where the rest of the arena, or the weights, do not fit beside them, it gets less.
    for _ in range(_RETRIES):
        excess = best.footprint.sram - board.sram
        if excess <= 0 or best.footprint.arena_in != SRAM or best.summary.sram > cache:
            break
        cache = max(best.summary.sram - excess, 1)
        smaller = vela.compile_bytes(model, accelerator, steps=steps, arena_cache_size=cache, **given)
        best = min(best, smaller, key=lambda compiled: compiled.footprint.sram)
    return best


def require_fit(footprint: Footprint, target: Target) -> None:
    """Raises if the file misses a budget of the target's board, and warns if it needs DRAM besides."""
    if violations := over_budget(Usage(footprint), target.board):
        lines = "".join(f"\n  {finding.message}\n  fix: {finding.fix}" for finding in violations)
        raise QjaxError(
            f"the model does not fit the board of {target}, so nothing is written. "
            f"`qjax.check` names the layers that take the most.{lines}"
        )
    if target.board.has_budget:
        for finding in needs_dram(footprint):
            warnings.warn(f"the model fits its budgets, but {finding.message}", QjaxWarning, stacklevel=3)
