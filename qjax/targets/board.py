"""The memory of a board: how much there is, and how its compiler should use it."""

import dataclasses
import numbers
import os
import re

from ..errors import QjaxError

Size = int | float | str
"""A number of bytes, or text such as "256K" or "1.5 MiB"."""

_SIZE = re.compile(r"(?P<number>0x[0-9a-f]+|\d+(?:\.\d+)?(?:e\d+)?)\s*(?P<unit>[kmg])?(?:i?b|bytes?)?")
_UNITS = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30}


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

    def __post_init__(self) -> None:
        for budget in ("sram", "flash"):
            if (size := getattr(self, budget)) is not None:
                object.__setattr__(self, budget, parse_size(budget, size))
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
        return self.sram is not None or self.flash is not None

    def given(self) -> dict[str, int | str]:
        """The fields that are set."""
        return {field: value for field, value in dataclasses.asdict(self).items() if value is not None}
