"""Runs Arm's Vela compiler in a process of its own, because some models make it die of a signal."""

import argparse
import csv
import functools
import numbers
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from qjax.errors import QjaxError
from qjax.targets.board import Board, parse_size
from qjax.targets.footprint import Footprint
from qjax.text import printable

from ..options import VelaOptions
from ..tflite import boolean_ports
from . import vela_config
from .footprint import footprint

ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)
TIME_LIMIT = 600.0
_LONGEST_WAIT = 1e6  # seconds; the system call takes no infinity
_SCALE_BYTES = 10  # the bias, multiplier and shift of one channel

# A name is quoted but not escaped in Vela's table, so a row is known by the numbers around it.
_PERFORMANCE_ROW = re.compile(
    r'^(\d+),(\d+),\d+,"(\w*)",(".*?"|\d+),(\d+),(\d+),\d+,(\d+)(?:,\d+)*$', re.M | re.S
)
_SOURCE_ROW = re.compile(r'^(\d+),.*,"?(-?\d+)"?$', re.M)


class VelaError(QjaxError):
    """Vela refused a model, crashed on it, or ran out of time."""


class VelaTimeout(VelaError):
    """Vela ran out of time."""


@dataclass(frozen=True)
class Summary:
    """Vela's estimates for a whole model. Memory is in bytes; operators on the CPU count no cycles."""

    system_config: str
    memory_mode: str
    clock_hz: float
    cycles: int
    macs: int
    sram: int
    flash: int


@dataclass(frozen=True)
class Step:
    """Vela's estimates for one of the operations that it lowered an operator to."""

    operator: int | None  # its index in the model's main subgraph
    tensor: str
    on_npu: bool
    cycles: int
    macs: int
    sram: int  # all that is in use while it runs
    weights: int  # compressed, with their scales; 0 if an earlier step of the operator has the same


@dataclass(frozen=True)
class Compiled:
    """A compiled `.tflite` file, and Vela's figures for it."""

    model: bytes
    summary: Summary
    steps: tuple[Step, ...]
    configuration: vela_config.Configuration

    @functools.cached_property
    def footprint(self) -> Footprint:
        """What firmware must reserve for it, which is more than Vela counts."""
        return footprint(self.model, self.configuration)


def compile_bytes(
    model: bytes, accelerator: str, steps: bool = True, **options: Unpack[VelaOptions]
) -> Compiled:
    """Compiles a `.tflite` or `.tosa` flatbuffer. Options left at `None` keep Vela's defaults.

    Without `steps` the result has none, which is quicker for a large model.
    """
    if accelerator not in ACCELERATORS:
        raise QjaxError(f"Vela does not compile for {accelerator!r}; it knows {', '.join(ACCELERATORS)}")
    suffix = {b"TFL3": ".tflite", b"TOSA": ".tosa"}.get(bytes(model[4:8]))
    if suffix is None:
        raise QjaxError("Vela takes a .tflite or .tosa flatbuffer, and these bytes are neither")
    optimise, flags, time_limit = options.get("optimise"), options.get("flags"), options.get("time_limit")
    flags = () if flags is None else flags
    time_limit = TIME_LIMIT if time_limit is None else time_limit
    _require_valid(optimise, flags, time_limit)
    named, flags = _board_among(flags)
    config, cache = options.get("config"), options.get("arena_cache_size")
    board = Board(
        memory_mode=named.memory_mode or options.get("memory_mode"),
        system_config=named.system_config or options.get("system_config"),
        config=named.config or (os.fspath(config) if isinstance(config, os.PathLike) else config),
    )
    configuration = vela_config.configuration(accelerator, board)
    settings = {
        "accelerator-config": accelerator,
        "config": "./board.ini",
        "memory-mode": configuration.mode.name,
        "system-config": configuration.system.name,
        "optimise": None if optimise is None else optimise.capitalize(),
        "arena-cache-size": None if cache is None else parse_size("arena_cache_size", cache, least=0),
    }
    arguments = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    arguments += ["--verbose-performance", "--enable-debug-db"] if steps else []
    arguments += [*flags, "--output-dir=.", f"model{suffix}"]
    hidden = boolean_ports.find(model) if suffix == ".tflite" and "u85" not in accelerator else []
    try:
        with tempfile.TemporaryDirectory(prefix="qjax-vela-") as name:
            folder = Path(name)
            (folder / f"model{suffix}").write_bytes(boolean_ports.with_type(model, hidden, "INT8"))
            (folder / "board.ini").write_text(configuration.as_ini(), encoding="utf-8")
            log = _run(arguments, folder, accelerator, time_limit)
            result = folder / "model_vela.tflite"
            if not result.exists():
                raise VelaError(f"Vela wrote no .tflite file for {accelerator}:{_end_of(log)}")
            compiled = boolean_ports.with_type(result.read_bytes(), hidden, "BOOL")
            return Compiled(compiled, _read_summary(folder), _read_steps(folder), configuration)
    except OSError as error:
        raise VelaError(f"Vela could not be run in a temporary folder: {error}") from error


def _require_valid(optimise: object, flags: object, time_limit: object) -> None:
    if optimise is not None and str(optimise).capitalize() not in ("Performance", "Size"):
        raise QjaxError(f"optimise is {optimise!r}, and must be 'Performance' or 'Size'")
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise QjaxError(f"flags is {flags!r}, and must be a list of strings")
    if isinstance(time_limit, bool) or not isinstance(time_limit, numbers.Real) or not float(time_limit) > 0:
        raise QjaxError(f"time_limit is {time_limit!r}, and must be a positive number of seconds")


def _board_among(flags: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags that describe the board, which the footprint has to know of, and all others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--memory-mode", "--system-config", "--config"):
        parser.add_argument(flag, nargs="?")
    return parser.parse_known_args(flags)


def _run(arguments: list[str], folder: Path, accelerator: str, time_limit: float) -> str:
    try:
        done = subprocess.run(
            [sys.executable, "-m", "ethosu.vela", *arguments],
            cwd=folder,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=min(time_limit, _LONGEST_WAIT),
        )
    except subprocess.TimeoutExpired:
        raise VelaTimeout(
            f"Vela did not finish for {accelerator} within {time_limit:g} s; pass a larger time_limit"
        ) from None
    log = done.stdout.decode(errors="replace")
    if done.returncode < 0:
        cause = signal.strsignal(-done.returncode) or f"signal {-done.returncode}"
        raise VelaError(f"Vela crashed ({cause}) while compiling for {accelerator}:{_end_of(log)}")
    if done.returncode:
        raise VelaError(f"Vela could not compile the model for {accelerator}:{_end_of(log)}")
    return log


def _end_of(log: str) -> str:
    """The end of Vela's output, without its traceback and its notes about defaults."""
    log = re.sub(r"^Traceback \(most recent call last\):\n(?: .*\n)*", "", log, flags=re.M)
    log = re.sub(r"^usage: .*\n(?: .*\n)*", "", log, flags=re.M)
    lines = [line for line in log.splitlines() if line.strip() and "Using a default of" not in line]
    return "".join(f"\n  {printable(line[:400])}" for line in lines[-12:]) or " it gave no reason"


def _read_summary(folder: Path) -> Summary:
    (path,) = folder.glob("model_summary_*.csv")
    row = next(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))

    def count(column: str, unit: int = 1) -> int:
        return round(float(row[column] or 0) * unit)

    return Summary(
        system_config=row["system_config"],
        memory_mode=row["memory_mode"],
        clock_hz=float(row["core_clock"]),
        cycles=count("cycles_total"),
        macs=count("nn_macs"),
        sram=count("sram_memory_used", 1024),
        flash=count("on_chip_flash_memory_used", 1024) + count("off_chip_flash_memory_used", 1024),
    )


def _read_steps(folder: Path) -> tuple[Step, ...]:
    path = folder / "model_debug.xml"
    database = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    tables = dict(re.findall(r'^<table name="(\w+)">\n(.*?)\n\]\]>\n</table>$', database, re.M | re.S))
    operators: dict[str, int] = {}
    last = -1
    for source, key in _SOURCE_ROW.findall(tables.get("source", "")):
        if 0 <= int(key) <= last:  # the next subgraph counts from 0 again
            break
        if int(key) >= 0:
            operators[source] = last = int(key)
    details = {row["id"]: row for row in csv.DictReader(tables.get("perf_debug", "").splitlines()[1:])}
    steps, counted = [], set()
    for step, source, kind, name, sram, cycles, macs in _PERFORMANCE_ROW.findall(tables.get("perf", "")):
        row, weights = details.get(step, {}), 0
        identity = (source, row.get("weight_total_bytes"), row.get("weight_zero"))
        if row.get("weight_total_bytes") and identity not in counted:
            counted.add(identity)
            channels = int(row["ofm_slice_c"]) or int(row["ofm_shape_c"])
            weights = int(row["weight_total_bytes"]) + _SCALE_BYTES * channels
        tensor = name[1:-1] if name.startswith('"') else name
        on_npu = kind != "Passthrough"
        steps.append(Step(operators.get(source), tensor, on_npu, int(cycles), int(macs), int(sram), weights))
    return tuple(steps)
