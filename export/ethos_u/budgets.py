"""A board's budgets in Vela's terms, and compiling within its memory."""

import difflib
import functools

from qjax.errors import QjaxError
from qjax.targets import Target, catalogue
from qjax.targets.board import parse_latency
from qjax.targets.footprint import SRAM

from ..options import VelaOptions
from . import vela, vela_config

_LARGEST_CACHE = 2**31 - 1
_RETRIES = 2


def limits(target: Target) -> dict[str, int]:
    """Those of "sram", "flash" and "cycles" that the target's board has a budget for."""
    board = target.board
    cycles = [] if board.cycles is None else [board.cycles]
    if board.latency is not None and target.accelerator is not None:
        system = vela_config.configuration(target.accelerator, board).system
        if "core_clock" not in system.settings:
            raise QjaxError(f"{system.name} has no core_clock, so give the latency as a budget of cycles")
        cycles.append(round(parse_latency(board.latency) * float(system.settings["core_clock"])))
    found = {"sram": board.sram, "flash": board.flash, "cycles": min(cycles, default=None)}
    return {name: limit for name, limit in found.items() if limit is not None}


def with_options(target: Target, options: VelaOptions) -> tuple[Target, VelaOptions]:
    """The target with those of Vela's options that a board holds, and the other options."""
    rest = options.copy()
    merged = catalogue.target(
        target,
        memory_mode=rest.pop("memory_mode", None),
        system_config=rest.pop("system_config", None),
        config=rest.pop("config", None),
        optimise=rest.pop("optimise", None),
    )
    return merged, rest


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
    board = with_options(target, options)[0].board
    options = {
        **options,
        "memory_mode": board.memory_mode,
        "system_config": board.system_config,
        "config": board.config,
        "optimise": board.optimise,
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
