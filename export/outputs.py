"""Keeps a write away from the files that were read for it."""

import os
from collections.abc import Iterable
from pathlib import Path

from qjax.errors import QjaxError


def side_files(path: Path) -> tuple[Path, ...]:
    """What else is written with `path`: a `.cc` file's header and self-test."""
    if path.suffix.lower() != ".cc":
        return ()
    return path.with_suffix(".h"), path.with_name(f"{path.stem}_self_test.cc")


def protect(output: str | os.PathLike[str], sources: Iterable[object]) -> None:
    """Raises if writing `output` would replace one of `sources`, under any name. Only paths among them count."""
    read = [path for path in sources if isinstance(path, str | os.PathLike) and os.path.exists(path)]
    for written in (Path(output), *side_files(Path(output))):
        if os.path.exists(written) and any(written.samefile(path) for path in read):
            which = "it" if written == Path(output) else f"{written}, which goes with it,"
            raise QjaxError(f"cannot write {output}: {which} is also read; choose another output")
