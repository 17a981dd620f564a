"""One checkpoint of a run, in Orbax's format: numbered arrays, and JSON that lists their paths.

Version 1 has the same layout, with no record and no checksums.
"""

import contextlib
import json
import logging
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from qjax.errors import QjaxError

from .archive import FORMAT_VERSION, Archive, Unreadable, require_version


def write(folder: Path, archive: Archive) -> None:
    """Orbax renames a checkpoint into place once it is whole, so a kill leaves the one before it."""
    import orbax.checkpoint as ocp  # It takes a second to import.

    arrays = [array for part in archive.parts.values() for array in part.values()]
    contents = {
        "format_version": FORMAT_VERSION,
        "shapes": {name: {path: x.shape for path, x in part.items()} for name, part in archive.parts.items()},
        "checksums": [_checksum(array) for array in arrays],
        "record": archive.record,
    }
    # Orbax takes neither empty arrays nor every path as a name.
    numbered = {str(number): array for number, array in enumerate(arrays) if array.size}
    items = ocp.args.Composite(contents=ocp.args.JsonSave(contents), state=ocp.args.PyTreeSave(numbered))
    # Every host has all the arrays, so one writes them, and waits for no other.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        contents=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        state=ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, multiprocessing_options=alone),
    )
    try:
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)
        # Ctrl-C reaches only the main thread, which then waits for the save to end.
        with _without_logged_errors(), contextlib.closing(checkpointer), ThreadPoolExecutor(1) as thread:
            thread.submit(checkpointer.save, folder, args=items, force=True).result()
    except Exception as error:  # Orbax and TensorStore raise many kinds, and plain Exception too.
        raise QjaxError(f"cannot write {folder} ({_brief(error)})") from None


@contextlib.contextmanager
def _without_logged_errors() -> Iterator[None]:
    """Each of Orbax's threads logs a traceback of the error that it then raises."""

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logging.getLogger("absl").addFilter(is_no_error)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_no_error)


def read(folder: Path) -> Archive:
    try:
        contents = json.loads((folder / "contents" / "metadata").read_bytes())
        require_version(folder, contents["format_version"])
        listed = [(part, *leaf) for part, shapes in contents["shapes"].items() for leaf in shapes.items()]
        parts: dict[str, dict[str, np.ndarray]] = {part: {} for part in contents["shapes"]}
        for number, (part, path, shape) in enumerate(listed):
            array = np.zeros(shape, np.float32) if 0 in shape else _array(folder / "state", number)
            if "checksums" in contents and _checksum(array) != contents["checksums"][number]:
                raise ValueError(f"{part}{path} fails its checksum")
            parts[part][path] = array
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise Unreadable(f"{folder} cannot be read ({_brief(error)})") from None
    return Archive(parts, contents.get("record", {}), contents["format_version"])


def _array(state: Path, number: int) -> np.ndarray:
    """Orbax reads all arrays at once, and when one is damaged each of the others prints a traceback."""
    import tensorstore

    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{state}/"}, "path": f"{number}/"}
    return np.asarray(tensorstore.open({"driver": "zarr", "kvstore": store}).result().read().result())


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _brief(error: Exception) -> str:
    """TensorStore ends its messages with pages of details in brackets."""
    message = re.split(r" \[(?:source|tensorstore|os_error)", str(error))[0]
    return f"{type(error).__name__}: {message}"
