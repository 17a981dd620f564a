"""NumPy's files, and raw bytes. Nothing is unpickled."""

import contextlib
import dataclasses
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import QjaxError
from .samples import Kind, Samples, Shape, readable, squeezed

SUFFIXES, RAW_SUFFIXES = (".npy",), (".bin", ".raw")
LARGEST_ARCHIVE = 16 << 30
"""Bytes, unpacked."""
_DAMAGED = (zipfile.BadZipFile, RuntimeError, zlib.error, ValueError, EOFError, OverflowError, TokenError)


@dataclasses.dataclass(frozen=True, slots=True)
class StoredArray:
    """An array that stays in its file."""

    path: Path
    member: str | None
    """Its place in an archive."""
    offset: int
    dtype: np.dtype
    shape: Shape
    fortran_order: bool = False

    def count_of(self, sample: Shape) -> int | None:
        """How many samples of that shape it is, if it fits. Axes of size 1 may be missing or added."""
        if squeezed(self.shape) == squeezed(sample):
            return 1
        return self.shape[0] if self.shape and squeezed(self.shape[1:]) == squeezed(sample) else None

    def whole(self) -> np.ndarray:
        if self.member is None and math.prod(self.shape) > 1:
            with readable(self.path):
                return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self._order)
        with _opened(self.path, self.member) as file:
            file.seek(self.offset)
            return np.frombuffer(file.read(), self.dtype, math.prod(self.shape)).reshape(
                self.shape, order=self._order
            )

    def pieces(self, sample: Shape, count: int, size: int) -> Iterator[np.ndarray]:
        native = self.dtype.newbyteorder("=")
        if self.fortran_order:  # Each sample is spread over the whole file.
            whole = self.whole()[None] if count == 1 else self.whole()
            for start in range(0, count, size):
                yield np.array(whole[start : start + size], native, order="C").reshape(-1, *sample)
            return
        with _opened(self.path, self.member) as file:
            file.seek(self.offset)
            for start in range(0, count, size):
                shape = (min(size, count - start), *sample)
                data = file.read(math.prod(shape) * self.dtype.itemsize)
                yield np.frombuffer(data, self.dtype).astype(native).reshape(shape)

    @property
    def _order(self) -> "np._OrderCF":
        return "F" if self.fortran_order else "C"


def is_array_file(path: Path) -> bool:
    """By its suffix, or by its first bytes where the suffix says nothing."""
    if path.suffix.lower() in (".npy", ".npz"):
        return True
    with readable(path), path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    return start == npy.MAGIC_PREFIX or (_is_archive(start) and path.suffix.lower() not in RAW_SUFFIXES)


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a `.npz` by name, or that of a `.npy` under the empty name."""
    with _opened(path, None) as file:
        if not _is_archive(file.read(4)):
            return {"": _from_header(path, None, file, path.stat().st_size)}
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > LARGEST_ARCHIVE:
                raise QjaxError(f"{path} unpacks to {size:,} bytes, and the limit is {LARGEST_ARCHIVE:,}")
            arrays = {}
            for member in archive.infolist():
                with archive.open(member) as inner:
                    name = member.filename.removesuffix(".npy")
                    arrays[name] = _from_header(path, member.filename, inner, member.file_size)
            return arrays


def array_samples(array: StoredArray, sample: Shape) -> Samples:
    count = array.count_of(sample)
    if count is None:
        reordered = sorted(array.shape[-len(sample) :]) == sorted(sample)
        raise QjaxError(
            f"{array.path} has shape {array.shape}, and the input needs {sample}, with or without a batch axis "
            "in front" + ("; transpose it" if reordered else "")
        )
    if 0 in array.shape:
        raise QjaxError(f"{array.path} has shape {array.shape}, and so holds no sample")
    if array.dtype.kind not in "biuf":
        raise QjaxError(f"{array.path} has type {array.dtype}, and must hold real numbers or integers")
    return _samples(array, "array", sample, count, array.dtype.name)


def raw_samples(path: Path, sample: Shape, dtype: np.dtype) -> Samples:
    """Samples one after another, with no header, as a little-endian board keeps them."""
    with readable(path):
        size, each = path.stat().st_size, math.prod(sample) * dtype.itemsize
    if not size or not each or size % each:
        raise QjaxError(
            f"{path} has {size:,} bytes, and must have a multiple of {each:,}: a raw file holds whole samples "
            f"of {dtype}{list(sample)}, with no header"
        )
    array = StoredArray(path, None, 0, dtype.newbyteorder("<"), (size // each, *sample))
    return _samples(array, "raw", sample, size // each, f"raw {dtype}")


def _samples(array: StoredArray, kind: Kind, sample: Shape, count: int, form: str) -> Samples:
    dtype = array.dtype.newbyteorder("=")
    return Samples(array.path, kind, dtype, count, lambda size: array.pieces(sample, count, size), form)


def _is_archive(start: bytes) -> bool:
    return start[:4] in (b"PK\x03\x04", b"PK\x05\x06")


def _from_header(path: Path, member: str | None, file: IO[bytes], size: int) -> StoredArray:
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject or min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise _unreadable(path)
    return StoredArray(path, member, file.tell(), dtype, shape, fortran_order)


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with readable(path), path.open("rb") as file:
            if member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
                    yield inner
    except _DAMAGED:
        raise _unreadable(path) from None


def _unreadable(path: Path) -> QjaxError:
    return QjaxError(
        f"cannot read {path}: it is not a .npy or .npz file, is damaged or cut short, or holds pickled "
        "Python objects, which qjax never opens; write a plain array of numbers with numpy.save"
    )
