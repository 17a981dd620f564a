"""The files in a folder, in the order in which a person would list them."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..errors import QjaxError, QjaxWarning
from .samples import readable

MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Folder:
    root: Path
    files: list[Path]
    skipped: list[str]
    """The names of everything else in it."""
    subfolders: list[str]
    """Those directly in it, empty ones too."""

    def name(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def subfolder(self, file: Path) -> str | None:
        first, *rest = file.relative_to(self.root).parts
        return first if rest else None

    def warn_of_skipped(self) -> None:
        if self.skipped:
            warnings.warn(
                f"{self.root}: skipped {len(self.skipped):,} as hidden, or of another kind than "
                f"{self.name(self.files[0])}: {some_of(self.skipped)}",
                QjaxWarning,
                stacklevel=3,
            )


def list_folder(root: Path, kinds: Sequence[Collection[str]]) -> Folder:
    """The files under `root` of the first of `kinds` that it holds. A kind is a set of lower-case suffixes."""
    entries = list(_walk(root, ()))
    for suffixes in kinds:
        files = [path for path, is_data in entries if is_data and path.suffix.lower() in suffixes]
        if files:
            chosen = set(files)
            skipped = [path.relative_to(root).as_posix() for path, _ in entries if path not in chosen]
            subfolders = [p.name for p in _children(root) if p.is_dir() and p.name not in skipped]
            return Folder(root, files, skipped, subfolders)
    held = some_of([path.relative_to(root).as_posix() for path, _ in entries]) or "nothing"
    wanted = ", ".join(suffix for suffixes in kinds for suffix in sorted(suffixes))
    raise QjaxError(f"{root} holds no data that can be read ({wanted}); it holds {held}")


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key that puts `frame2` before `frame10`, and `a` before `B`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def _children(folder: Path) -> list[Path]:
    def order(path: Path) -> tuple[object, ...]:
        # The suffix comes last, so that `frame.png` stands before `frame1.png`.
        return natural_order(path.name if path.is_dir() else path.stem), path.name

    with readable(folder):
        return sorted(folder.iterdir(), key=order)


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, bool]]:
    """Each file, and each folder that is not entered, with whether it may be data."""
    above = (*above, folder.resolve())
    for path in _children(folder):
        with readable(path):
            if path.name.startswith(".") or path.name == "__MACOSX":
                yield path, False
            elif not path.is_dir():
                # A broken link counts, so that reading it says what is missing. A pipe would block.
                yield path, path.is_file() or not path.exists()
            elif any(outer.is_relative_to(path.resolve()) for outer in above):
                yield path, False  # This link leads back up, and would be followed for ever.
            else:
                yield from _walk(path, above)
