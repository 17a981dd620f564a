"""Changes to how Vela compiles, which leave the model's integers as they are."""

from collections.abc import Iterator

from qjax.targets.advice import UNITS, Change
from qjax.targets.footprint import SRAM

from .steps import Ladder, Step, Subject


def ladders(subject: Subject) -> Iterator[Ladder]:
    board, footprint = subject.target.board, subject.estimate.footprint
    other = "Performance" if board.optimise == "Size" else "Size"
    # With all the SRAM that it wants, the schedule for performance is the faster.
    moves = {"sram", "flash"} if other == "Size" and board.sram is None else set(UNITS)
    yield Ladder([_option("optimise", other, f"Vela's schedule for {other.lower()}")], moves)
    if board.config is not None:
        return  # A vendor's memory modes are its own.
    if footprint.model_in == SRAM:
        yield Ladder([_option("memory_mode", "Shared_Sram", "the weights out of SRAM")], {"sram"})
    elif board.sram is not None:  # Without that budget, nothing says that the board has room.
        yield Ladder([_option("memory_mode", "Sram_Only", "everything in SRAM")], {"cycles"})


def _option(name: str, value: str, what: str) -> Step:
    how = f'`{name}="{value}"` in `qjax.target`, or `--{name.replace("_", "-")} {value}`'
    return Step(Change(name, value, what, how), board={name: value})
