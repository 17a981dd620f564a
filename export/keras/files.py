"""Takes a Keras file apart, into a folder of our own. Keras only ever opens what has been checked there."""

import dataclasses
import json
import math
import shutil
import zipfile
from pathlib import Path
from typing import Any

import h5py

from qjax.errors import QjaxError
from qjax.text import printable

from ..tflite import limits

Config = dict[str, Any]
"""An object as Keras stores it: its `class_name`, and its own `config`."""

CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.weights.h5"
_CONFIG_BYTES = 2**26
_SAVE_WHOLE = '  fix: save the whole model, with `model.save("model.keras")`'


@dataclasses.dataclass(frozen=True)
class Contents:
    config: Config
    weights: Path
    """An HDF5 file."""
    values: int
    """How many numbers that holds."""
    is_archive: bool
    """It was a `.keras` file, which arranges the weights in another way than an `.h5` does."""
    is_keras_2: bool


def unpacked(path: Path, folder: Path) -> Contents:
    return _from_hdf5(path, folder) if h5py.is_hdf5(path) else _from_archive(path, folder)


def _from_archive(path: Path, folder: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:
        for name in (CONFIG_FILE, "metadata.json", _WEIGHTS_FILE):
            if name not in archive.namelist():
                raise QjaxError(f"it is a zip archive without the {name} of a .keras file\n{_SAVE_WHOLE}")
            member = archive.getinfo(name)
            # Python unpacks the other methods without a bound on the size.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise QjaxError(f"its {name} is compressed in a way that Keras does not use\n{_SAVE_WHOLE}")
            limit = _most_bytes(path) if name == _WEIGHTS_FILE else _CONFIG_BYTES
            limits.require(member.file_size, limit, f"the size in bytes of its {name} when unzipped")
            archive.extract(member, folder)
    version = json.loads((folder / "metadata.json").read_bytes()).get("keras_version")
    is_keras_2 = str(version).startswith("2.")
    with h5py.File(folder / _WEIGHTS_FILE, "r+") as file:
        values = _checked_values(file, _most_bytes(path))
        if is_keras_2:
            _rename_projections(file)
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    return Contents(config, folder / _WEIGHTS_FILE, values, True, is_keras_2)


def _from_hdf5(path: Path, folder: Path) -> Contents:
    copy = Path(shutil.copyfile(path, folder / "model.h5"))
    with h5py.File(copy, "r") as file:
        values = _checked_values(file, _most_bytes(path))
        if "model_config" not in file.attrs or "model_weights" not in file:
            raise QjaxError(
                "it is an HDF5 file without a Keras model's layers, such as `save_weights` writes\n"
                f"{_SAVE_WHOLE}"
            )
        text, version, back_end = (_text(file, name) for name in ("model_config", "keras_version", "backend"))
    if version.startswith(("0.", "1.")) or back_end == "theano":
        raise QjaxError(
            "it is from Keras 1 or Theano, whose layers mean something else\n"
            "  fix: load it in Keras 2 with TensorFlow, and save it again"
        )
    limits.require(len(text), _CONFIG_BYTES, "the size in bytes of its config")
    return Contents(json.loads(text, object_hook=_decoded), copy, values, False, not version.startswith("3."))


def _most_bytes(path: Path) -> int:
    return max(path.stat().st_size, limits.UNZIPPED_BYTES)


def _text(file: h5py.File, name: str) -> str:
    value = file.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _decoded(entry: Config) -> object:
    """An `.h5` spells tuples, shapes and `...` in its own way."""
    if entry.get("class_name") in ("__tuple__", "TensorShape") and "items" in entry:
        return entry["items"]
    return {**entry, "config": {}} if entry.get("class_name") == "__ellipsis__" else entry


def _checked_values(file: h5py.File, most_bytes: int) -> int:
    """How many numbers the file holds, if it holds them all itself and they fit. None of them is read."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    values = size = 0
    for name, link in links.items():
        item = file[name] if isinstance(link, h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise QjaxError(
                f"its entry {printable(name)} is a link or refers to another file, and qjax follows neither\n"
                f"{_SAVE_WHOLE}"
            )
        if isinstance(item, h5py.Dataset):
            shape = item.shape or ()
            limits.require_shape(shape, printable(name))
            values += math.prod(shape)
            size += max(math.prod(shape), math.prod(item.chunks or ())) * item.dtype.itemsize
            limits.require(size, most_bytes, "the size in bytes of its weights when unpacked")
    return values


def _rename_projections(file: h5py.File) -> None:
    """Keras 2 stores those of attention as `_query_dense`, and Keras 3 looks for `query_dense`."""
    names: list[str] = []
    file.visit(names.append)
    for name in names:
        layer, _, last = name.rpartition("/")
        if last in ("_query_dense", "_key_dense", "_value_dense", "_output_dense"):
            file.move(name, f"{layer}/{last[1:]}")
