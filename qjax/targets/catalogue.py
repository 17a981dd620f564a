"""The targets that qjax knows, and a user's own."""

import copyreg
import dataclasses
import difflib
import os
import runpy
import types
from collections.abc import Callable, Mapping
from pathlib import Path

from ..errors import QjaxError
from . import ethos_n
from .board import Board, Size
from .definition import Target
from .ethos_u import u55, u85, vela_2020
from .runtimes import tflite

TARGETS: Mapping[str, Target] = types.MappingProxyType(
    {entry.name: entry for module in (u55, u85, vela_2020, ethos_n, tflite) for entry in module.TARGETS}
)


def known() -> str:
    return ", ".join(TARGETS)


def target(
    name: Target | str | os.PathLike[str],
    sram: Size | None = None,
    flash: Size | None = None,
    memory_mode: str | None = None,
    system_config: str | None = None,
    config: str | os.PathLike[str] | None = None,
    *,
    cycles: int | float | str | None = None,
    latency: str | None = None,
    optimise: str | None = None,
) -> Target:
    """A target on a board. It is accepted wherever a target's name is.

    ```python
    board = qjax.target("ethos-u55-128", sram="256K", flash="1M")
    print(qjax.check(graph, board))
    ```

    Args:
        name: A target's name, a `Target`, or the path of a Python file that defines one, which is run.
        sram: The most that the model may take, in bytes or as text. `compile` writes no file beyond it.
        flash: The same for the compiled file.
        memory_mode: Vela's name for which memory holds what, such as "Shared_Sram".
        system_config: Vela's name for the board's clock and memories.
        config: A vendor's `.ini` file that defines those two.
        cycles: The most that one inference may take on the NPU, by Vela's estimate.
        latency: The same as a time, such as "20ms", at the clock of the system configuration.
        optimise: Vela's schedule, "Performance" or "Size".
    """
    found = _find(name)
    fields = dict(sram=sram, flash=flash, memory_mode=memory_mode, system_config=system_config, config=config)
    timing = dict(cycles=cycles, latency=latency, optimise=optimise)
    board = {field: value for field, value in {**fields, **timing}.items() if value is not None}
    if board and found.accelerator is None:
        able = ", ".join(entry.name for entry in TARGETS.values() if entry.accelerator)
        raise QjaxError(
            f"nothing estimates memory for {found}, so it takes no {next(iter(board))}; these do: {able}"
        )
    return found.replace(**board) if board else found


def _on_board(name: str, board: Board) -> Target:
    return TARGETS[name].replace(board=board)


def _pickled(found: Target) -> tuple[Callable[..., Target], tuple[object, ...]]:
    """A built-in target is stored by its name, since pickle cannot hold the functions in its rules."""
    if found.name in TARGETS and found == _on_board(found.name, found.board):
        return _on_board, (found.name, found.board)
    return Target, tuple(getattr(found, field.name) for field in dataclasses.fields(found))


copyreg.pickle(Target, _pickled)


def _find(name: object) -> Target:
    if isinstance(name, Target):
        return name
    if isinstance(name, os.PathLike) or (isinstance(name, str) and name.endswith(".py")):
        return _from_file(Path(name))
    if isinstance(name, str) and name.lower() in TARGETS:
        return TARGETS[name.lower()]
    close = difflib.get_close_matches(str(name), TARGETS, 1)
    guess = f" (did you mean {close[0]}?)" if close else ""
    raise QjaxError(f"unknown target {name!r}{guess}. The known targets are {known()}, or a .py file's path")


def _from_file(path: Path) -> Target:
    if not path.is_file():
        raise QjaxError(f"there is no file {path} to define a target. The known targets are {known()}")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise QjaxError(f"the target's file {path} failed: {type(error).__name__}: {error}") from error
    if isinstance(names.get("TARGET"), Target):
        return names["TARGET"]
    defined = [value for value in names.values() if isinstance(value, Target)]
    if len(defined) != 1:
        raise QjaxError(f"{path} defines {len(defined)} targets, and must assign one qjax.Target to TARGET")
    return defined[0]
