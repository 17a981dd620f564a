"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from pathlib import Path

from qjax.errors import QjaxError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Put `data` at `path` in one step. A link is followed, and an old file's permissions are kept."""
    destination = Path(os.path.realpath(path))
    if destination.exists() and not destination.is_file():
        raise QjaxError(f"cannot write {path}: it is not a regular file")
    temporary = destination.with_name(f".qjax-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if destination.exists():
            shutil.copymode(destination, temporary)
        temporary.replace(destination)
    except OSError as error:
        raise QjaxError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if temporary.exists():
            temporary.unlink()
