"""Compiling within a board's memory, and refusing a file that is not."""

import difflib
import functools
import warnings

from qjax.errors import QjaxError, QjaxWarning
from qjax.targets import Target, catalogue
from qjax.targets.budgets import Usage, needs_dram, over_budget
from qjax.targets.footprint import SRAM, Footprint

from ..options import VelaOptions
from . import vela, vela_config

_LARGEST_CACHE = 2**31 - 1
_RETRIES = 2


def compile_within(model: bytes, target: Target, options: VelaOptions, steps: bool = False) -> vela.Compiled:
    """Compiles in the memory mode of the target's board, and within its SRAM if Vela can.

    `options` take precedence over the board's.
    """
    known = list(VelaOptions.__annotations__)
    for option in options:
        if option not in known:
            close = difflib.get_close_matches(option, known, 1)
            guess = f" (did you mean {close[0]}?)" if close else ""
            raise QjaxError(f"there is no option {option!r}{guess}; Vela's are {', '.join(known)}")
    accelerator = target.accelerator
    if accelerator not in vela.ACCELERATORS:
        raise QjaxError(f"Vela does not compile for {target}; it does for {', '.join(vela.ACCELERATORS)}")
    board = catalogue.target(
        target,
        memory_mode=options.get("memory_mode"),
        system_config=options.get("system_config"),
        config=options.get("config"),
    ).board
    options = {
        **options,
        "memory_mode": board.memory_mode,
        "system_config": board.system_config,
        "config": board.config,
    }
    compile = functools.partial(vela.compile_bytes, model, accelerator, steps=steps, **options)
    if board.sram is None or options.get("arena_cache_size") is not None:
        return compile()

    modes_limit = vela_config.configuration(accelerator, board).cache_size
    cache = min(board.sram, _LARGEST_CACHE if modes_limit is None else modes_limit)
    best = compile(arena_cache_size=cache)
    # Vela plans only the tensors. Where the rest of the arena, or the weights, do not fit beside them, it gets less.
    for _ in range(_RETRIES):
        excess = best.footprint.sram - board.sram
        if excess <= 0 or best.footprint.arena_in != SRAM or best.summary.sram > cache:
            break
        cache = max(best.summary.sram - excess, 1)
        smaller = compile(arena_cache_size=cache)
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
