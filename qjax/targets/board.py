"""A board: the memory and the time that a model may take, and how its compiler should use them."""

import dataclasses
import numbers
import os
import re

from ..errors import QjaxError

Size = int | float | str
"""A number of bytes, or text such as "256K" or "1.5 MiB"."""

_SIZE = re.compile(r"(?P<number>0x[0-9a-f]+|\d+(?:\.\d+)?(?:e\d+)?)\s*(?P<unit>[kmg])?(?:i?b|bytes?)?")
_UNITS = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30}
_TIME = re.compile(r"(?P<number>\d*\.?\d+(?:e-?\d+)?)\s*(?P<unit>[mu\u00b5\u03bc]?)s")
SCHEDULES = ("Performance", "Size")


def parse_size(name: str, size: Size, least: int = 1) -> int:
    """The bytes that `size` stands for. K, M and G are powers of 1024, as in a data sheet or a linker script."""
    count: float = -1
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower().replace("_", ""))):
        number = match["number"]
        count = (int(number, 16) if number.startswith("0x") else float(number)) * _UNITS[match["unit"]]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = size
    if not least <= count < 2**63:
        raise QjaxError(
            f"{name} is {size!r}, and must be a positive number of bytes, or a size such as '256K' or '2M'"
        )
    return int(count)


def parse_cycles(cycles: int | float | str) -> int:
    """Text takes no K or M, which in a size are powers of 1024."""
    count: float = -1
    if isinstance(cycles, str) and re.fullmatch(r"\d[\d_,]*(\.\d+)?(e\d+)?", cycles.strip().lower()):
        count = float(re.sub("[_,]", "", cycles))
    elif isinstance(cycles, numbers.Real) and not isinstance(cycles, bool):
        count = cycles
    if not 1 <= count < 2**63:
        raise QjaxError(f"cycles is {cycles!r}, and must be a positive number such as 500000 or 2e6")
    return int(count)


def parse_latency(latency: object) -> float:
    """In seconds. A bare number is refused, since some would mean milliseconds by it."""
    match = _TIME.fullmatch(latency.strip().lower()) if isinstance(latency, str) else None
    seconds = float(match["number"]) * {"": 1, "m": 1e-3}.get(match["unit"], 1e-6) if match else 0
    if not 0 < seconds < 1e6:
        raise QjaxError(
            f"latency is {latency!r}, and must be a time with its unit, such as '20ms' or '500us'"
        )
    return seconds


def parse_schedule(optimise: object) -> str:
    if not isinstance(optimise, str) or optimise.capitalize() not in SCHEDULES:
        raise QjaxError(f"optimise is {optimise!r}, and must be 'Performance' or 'Size'")
    return optimise.capitalize()


@dataclasses.dataclass(frozen=True)
class Board:
    """What a target knows of the board that it is on. `qjax.target` makes one from its arguments."""

    sram: int | None = None
    """The bytes of SRAM that the model may take."""
    flash: int | None = None
    """The bytes of flash that its file may take."""
    memory_mode: str | None = None
    system_config: str | None = None
    config: str | None = None
    """The path of an `.ini` file that defines the memory mode and the system configuration."""
    cycles: int | None = None
    """The NPU's cycles that one inference may take."""
    latency: str | None = None
    """The same as a time, at the clock of the system configuration."""
    optimise: str | None = None
    """Which of the compiler's schedules to use."""

    def __post_init__(self) -> None:
        for budget in ("sram", "flash"):
            if (size := getattr(self, budget)) is not None:
                object.__setattr__(self, budget, parse_size(budget, size))
        if self.cycles is not None:
            object.__setattr__(self, "cycles", parse_cycles(self.cycles))
        if self.latency is not None:
            parse_latency(self.latency)
        if self.optimise is not None:
            object.__setattr__(self, "optimise", parse_schedule(self.optimise))
        if isinstance(self.config, os.PathLike):
            object.__setattr__(self, "config", os.fspath(self.config))
        examples = {
            "memory_mode": "a name such as 'Shared_Sram'",
            "system_config": "a name such as 'Ethos_U55_High_End_Embedded'",
            "config": "the path of an .ini file",
        }
        for field, example in examples.items():
            if not isinstance(getattr(self, field), str | None):
                raise QjaxError(f"{field} is {getattr(self, field)!r}, and must be {example}")

    @property
    def has_budget(self) -> bool:
        return self.sram is not None or self.flash is not None or self.limits_time

    @property
    def limits_time(self) -> bool:
        return self.cycles is not None or self.latency is not None

    def given(self) -> dict[str, int | str]:
        """The fields that are set."""
        return {field: value for field, value in dataclasses.asdict(self).items() if value is not None}
