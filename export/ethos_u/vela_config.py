"""Reads the `.ini` files in which vendors describe a board to Vela.

Vela reads such a file twice, with two parsers. The second, which compiles, silently drops what follows a `#`
comment and any key in another case. So it is given only a clean copy of the two sections in use.
"""

import configparser
import dataclasses
import difflib
import importlib.util
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import charset_normalizer

from qjax.errors import QjaxError, QjaxWarning
from qjax.targets.board import Board, parse_size
from qjax.targets.footprint import DRAM, FLASH, SRAM

LARGEST_FILE = 2**20
_ENCODINGS = ["utf_8", "utf_16", "latin_1"]
_SYSTEM, _MODE = "System_Config", "Memory_Mode"
_OPTIONS = {_SYSTEM: "system_config", _MODE: "memory_mode"}
_MEMORIES = {"Sram": SRAM, "Dram": DRAM, "OnChipFlash": FLASH, "OffChipFlash": FLASH}
_COUNTS = ("burst_length", "read_latency", "write_latency", "max_reads", "max_writes", "ports_used")
_CHOICES = {
    **dict.fromkeys(("axi0_port", "axi1_port"), tuple(_MEMORIES)),
    **dict.fromkeys(("const_mem_area", "arena_mem_area", "cache_mem_area"), ("Axi0", "Axi1")),
}
_KEYS = {
    _SYSTEM: (
        "core_clock",
        "axi0_port",
        "axi1_port",
        *(f"{memory}_{key}" for memory in _MEMORIES for key in ("clock_scale", *_COUNTS)),
    ),
    _MODE: ("const_mem_area", "arena_mem_area", "cache_mem_area", "arena_cache_size"),
}
_VELAS_DEFAULTS = {
    "u55": {_SYSTEM: "Ethos_U55_High_End_Embedded", _MODE: "Shared_Sram"},
    "u65": {_SYSTEM: "Ethos_U65_Client_Server", _MODE: "Dedicated_Sram_384KB"},
    "u85": {_SYSTEM: "Ethos_U85_SYS_DRAM_Mid", _MODE: "Dedicated_Sram_384KB"},
}


@dataclasses.dataclass(frozen=True)
class Section:
    """A system configuration or a memory mode, with all that it inherits, in Vela's spelling."""

    name: str
    settings: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Configuration:
    """A board's clock and memories, and what Vela puts in each."""

    system: Section
    mode: Section

    @property
    def arena_in(self) -> str:
        return self._memory("arena_mem_area")

    @property
    def model_in(self) -> str:
        return self._memory("const_mem_area")

    @property
    def cache_size(self) -> int | None:
        """The SRAM that the memory mode lets Vela plan with, if it sets a limit."""
        size = self.mode.settings.get("arena_cache_size")
        return None if size is None else int(size)

    def _memory(self, area: str) -> str:
        port = self.mode.settings[area]
        return _MEMORIES[self.system.settings[f"{port.lower()}_port"]]

    def as_ini(self) -> str:
        lines = []
        for kind, section in ((_SYSTEM, self.system), (_MODE, self.mode)):
            lines.append(f"[{kind}.{section.name}]")
            lines += [f"{key}={value}" for key, value in section.settings.items()]
        return "\n".join([*lines, ""])


def configuration(accelerator: str, board: Board) -> Configuration:
    """The sections that `board` names, from its `.ini` file or else from the one that comes with Vela."""
    arms = _IniFile("Arm/vela.ini", _velas_folder() / "Arm" / "vela.ini")
    vendors = None if board.config is None else _IniFile(board.config, _locate(board.config))
    defaults = _VELAS_DEFAULTS[accelerator.split("-")[1]]

    def section(kind: str, name: str | None) -> Section:
        if vendors is None or vendors.path == arms.path or not vendors.names(kind):
            return arms.section(kind, name or defaults[kind])
        return vendors.section(kind, name or vendors.only_name(kind))

    return Configuration(section(_SYSTEM, board.system_config), section(_MODE, board.memory_mode))


def _velas_folder() -> Path:
    package = importlib.util.find_spec("ethosu.vela")
    if package is None or package.origin is None:
        raise QjaxError("Vela is not installed: run `python -m pip install ethos-u-vela`")
    return Path(package.origin).parents[1] / "config_files"


def _locate(config: str) -> Path:
    """Like Vela, this also finds a name such as Arm/vela.ini among Vela's own files."""
    for path in (Path(config).expanduser(), _velas_folder() / config):
        if path.is_file():
            return path
    raise QjaxError(f"there is no file {config}: config must be the path of an .ini file")


def _spelled(word: str, known: Iterable[str]) -> str | None:
    """The entry of `known` that is `word`, or else `word` in another case."""
    known = list(known)
    return word if word in known else next((entry for entry in known if entry.lower() == word.lower()), None)


class _IniFile:
    def __init__(self, label: str, path: Path) -> None:
        self.label, self.path = label, path
        try:
            with path.open("rb") as file:
                data = file.read(LARGEST_FILE + 1)
        except OSError as error:
            raise QjaxError(f"cannot read {label}: {error.strerror}") from None
        if len(data) > LARGEST_FILE:
            raise QjaxError(f"{label} has over {LARGEST_FILE:,} bytes, so it is no configuration for Vela")
        decodings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1)
        text = str(decodings.best())
        # No setting holds a comment mark or runs over two lines, so both can go before parsing.
        lines = [re.split(r"[#;]|//", line)[0].strip() for line in text.splitlines()]
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_file(lines, label)
        except configparser.Error as error:
            raise QjaxError(
                f"{label} is not a valid .ini file: {' '.join(str(error).split())[:300]}"
            ) from None
        self.sections = {name.strip(): dict(parser[name]) for name in parser.sections()}
        if not self.names(_SYSTEM) and not self.names(_MODE):
            raise QjaxError(
                f"{label} has no section [{_SYSTEM}.NAME] or [{_MODE}.NAME], so it is not for Vela"
            )

    def names(self, kind: str) -> list[str]:
        parts = (title.partition(".") for title in self.sections)
        return [name for prefix, _, name in parts if prefix.lower() == kind.lower()]

    def only_name(self, kind: str) -> str:
        names = self.names(kind)
        if len(names) > 1:
            raise QjaxError(f"{self.label} has several, so name a {_OPTIONS[kind]}: {', '.join(names)}")
        return names[0]

    def section(self, kind: str, name: str) -> Section:
        found = _spelled(name, self.names(kind))
        if found is None:
            choices = ", ".join(self.names(kind))
            raise QjaxError(
                f"Section {kind}.{name} not found in {self.label}; {_OPTIONS[kind]} must be one of {choices}"
            )
        # Of the two parsers, only the first has defaults for these.
        settings = {key: choices[0] for key, choices in _CHOICES.items() if key in _KEYS[kind]}
        for word, value in self._inherited(f"{kind}.{found}", ()).items():
            place = f"{word} in [{kind}.{found}] of {self.label}"
            if key := _spelled(word, _KEYS[kind]):
                settings[key] = _clean_value(key, value.strip("\"'"), place)
            elif close := difflib.get_close_matches(word, _KEYS[kind], 1, 0.75):
                raise QjaxError(f"{place} is no setting of Vela's (did you mean {close[0]}?)")
            else:
                warnings.warn(f"{place} is no setting of Vela's, and is ignored", QjaxWarning, stacklevel=2)
        return Section(found, settings)

    def _inherited(self, title: str, heirs: tuple[str, ...]) -> dict[str, str]:
        found = _spelled(title, self.sections)
        if found is None:
            raise QjaxError(f"[{heirs[-1]}] of {self.label} inherits from {title}, which the file lacks")
        if found in heirs:
            raise QjaxError(f"[{found}] of {self.label} inherits from itself")
        settings = dict(self.sections[found])
        if (parent := settings.pop("inherit", None)) is None:
            return settings
        return self._inherited(parent.strip("\"'"), (*heirs, found)) | settings


def _clean_value(key: str, value: str, place: str) -> str:
    if key in _CHOICES:
        if choice := _spelled(value, _CHOICES[key]):
            return choice
        raise QjaxError(f"{place} is {value!r}, and must be one of {', '.join(_CHOICES[key])}")
    if key == "arena_cache_size":
        return str(parse_size(place, value, least=0))
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if key.endswith(_COUNTS):
        if number >= 0 and number.is_integer():
            return str(int(number))
        raise QjaxError(f"{place} is {value!r}, and must be a whole number")
    if not 0 < number < math.inf:
        raise QjaxError(f"{place} is {value!r}, and must be a positive number such as 0.125 or 500e6")
    return repr(number)
