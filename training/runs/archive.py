"""What a checkpoint holds, and the one file of `save`: NumPy's `.npz`, which has checksums."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError

from .trees import Arrays

FORMAT_VERSION = 2
RECORD = "qjax_record"


class Unreadable(QjaxError):
    """A file is damaged, or is not one of qjax's."""


@dataclasses.dataclass(frozen=True)
class Archive:
    parts: Mapping[str, Arrays]
    """Such as "params" and "optimizer"."""
    record: Mapping[str, Any]
    """All that is not an array, as JSON holds it."""
    version: int = FORMAT_VERSION


def write(path: Path, archive: Archive) -> None:
    from qjax.export.atomic import write_atomically  # Training alone loads no exporter.

    arrays, types = {}, {}
    for part, its_arrays in archive.parts.items():
        types[part] = {name: array.dtype.name for name, array in its_arrays.items()}
        for name, array in its_arrays.items():
            # NumPy's files have no bfloat16 and the like, so those are stored as their bits.
            arrays[part + name] = array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
    record = json.dumps({"format_version": FORMAT_VERSION, "types": types, **archive.record})
    buffer = io.BytesIO()
    np.savez(buffer, **arrays, **{RECORD: np.frombuffer(record.encode(), np.uint8)})  # type: ignore[arg-type]
    write_atomically(path, buffer.getvalue())


def read(path: Path) -> Archive:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if damaged := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{damaged} fails its checksum")
            record = json.loads(arrays[RECORD].tobytes())
            require_version(path, record.pop("format_version"))
            parts = {
                part: {name: arrays[part + name].view(jnp.dtype(dtype)) for name, dtype in types.items()}
                for part, types in record.pop("types").items()
            }
    except (OSError, EOFError, LookupError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        raise Unreadable(
            f"{path} cannot be read: it is damaged, or qjax did not write it ({error})"
        ) from None
    return Archive(parts, record)


def require_version(path: Path, found: object) -> None:
    if found not in range(1, FORMAT_VERSION + 1):
        raise QjaxError(
            f"{path} has format version {found}, and this qjax reads versions 1 to {FORMAT_VERSION}; "
            "use the qjax that wrote it"
        )
