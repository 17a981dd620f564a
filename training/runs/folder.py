"""A run's folder: a subfolder for each checkpoint, and a lock."""

import contextlib
import dataclasses
import os
import re
import shutil
import sqlite3
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from qjax.errors import QjaxError, QjaxWarning

from . import orbax_format
from .archive import Archive, Unreadable

STEP = re.compile(r"qjax_step_(0|[1-9][0-9]*)")


def local_path(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise QjaxError(f"{path!r} is no path; give one such as 'run'")
    # One slash is enough, since `Path` merges the two.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", text):
        raise QjaxError(
            f"{text} is a URI, and qjax keeps checkpoints only in the file system: give a local path, "
            "or that of a mounted bucket"
        )
    return Path(os.path.expanduser(text)).absolute()


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    def at(self, step: int) -> Path:
        return self.path / f"qjax_step_{step}"

    def steps(self) -> list[int]:
        """Those with a checkpoint, in order."""
        names = (STEP.fullmatch(entry.name) for entry in self.path.glob("qjax_step_*") if entry.is_dir())
        return sorted(int(name[1]) for name in names if name)

    def read(self, step: int) -> Archive:
        return orbax_format.read(self.at(step))

    def latest(self) -> tuple[int, Archive] | None:
        """The last checkpoint that can be read, and its step."""
        faults = []
        for step in reversed(self.steps()):
            try:
                found = self.read(step)
            except Unreadable as error:
                faults.append(error)
                continue
            if faults:
                warnings.warn(f"{faults[0]}; taking step {step} instead", QjaxWarning, stacklevel=2)
            return step, found
        if faults:
            raise QjaxError(
                f"{faults[0]}. No earlier checkpoint can be read either: put back a copy, or use another folder"
            )
        return None

    def write(self, step: int, contents: Archive) -> None:
        self._require_room(contents)
        orbax_format.write(self.at(step), contents)

    def _require_room(self, contents: Archive) -> None:
        """When Orbax runs out of room it prints a traceback for each array."""
        size = sum(array.nbytes for part in contents.parts.values() for array in part.values())
        with self._explained():
            usage = shutil.disk_usage(self.path)
            if usage.total and usage.free < size:  # Some mounts report no size at all.
                raise OSError(f"a checkpoint takes {size:,} bytes, and {usage.free:,} are free")

    def remove_before(self, step: int, keep: Collection[int | None]) -> None:
        """Later steps stay: they are damaged ones, which the run has gone back from."""
        old = [self.at(found) for found in self.steps() if found < step and found not in keep]
        unfinished = self.path.glob("qjax_step_*.orbax-checkpoint-tmp*")
        with self._explained():
            for path in (*old, *unfinished):
                shutil.rmtree(path)

    def try_out(self, contents: Archive) -> None:
        """Write a checkpoint of full size and read it back, which verifies its checksums."""
        trial = self.path / ".qjax_trial"
        self._require_room(contents)
        try:
            orbax_format.write(trial / "step", contents)
            orbax_format.read(trial / "step")
        except QjaxError as error:
            raise self._unusable(error) from None
        finally:
            shutil.rmtree(trial, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it.

        SQLite's lock is the operating system's, on any platform, so it ends with its process. Unlike `flock`
        it does not pass to a data loader's forked workers, which can outlive a killed run.
        """
        if "[" in str(self.path):
            raise QjaxError(
                f"Orbax takes the `[` in {self.path} for a pattern, and what it writes there cannot be read "
                "back: use a path without one"
            )
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = sqlite3.connect(self.path / ".qjax_lock", timeout=0)
        with contextlib.closing(lock):
            with self._explained():
                lock.execute("PRAGMA journal_mode = OFF")
                lock.execute("BEGIN EXCLUSIVE")
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise QjaxError(
                    f"{self.path} is locked, since another run is training in it: wait for that run, stop it, "
                    "or use another folder"
                ) from None
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> QjaxError:
        return QjaxError(
            f"cannot keep checkpoints in {self.path} ({error}); use a folder that can be written and has room"
        )
