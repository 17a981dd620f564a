"""Writing files so that a failure leaves the old ones whole."""

import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from qjax.errors import QjaxError

Contents = bytes | Callable[[BinaryIO], None]
"""A file's bytes, or a function that writes them where they are too many to hold."""


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Put `data` at `path` in one step. A link is followed, and an old file's permissions are kept."""
    write_together({Path(path): data})


def write_together(files: Mapping[Path, Contents]) -> None:
    """As `write_atomically`, but no file is replaced until all are on the disk."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in files.items():
            destination = Path(os.path.realpath(path))
            if destination.exists() and not destination.is_file():
                raise QjaxError(f"cannot write {path}: it is not a regular file")
            temporary = destination.with_name(f".qjax-{secrets.token_hex(8)}.tmp")
            with temporary.open("xb") as file:
                staged[path] = temporary
                if callable(data):
                    data(file)
                else:
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if destination.exists():
                shutil.copymode(destination, temporary)
        for path, temporary in staged.items():
            temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise QjaxError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)
