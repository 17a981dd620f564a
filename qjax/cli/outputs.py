"""A model's outputs over a data set. They wait on the disk, and are then stored or printed."""

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from qjax.data.sources import Source
from qjax.errors import QjaxError
from qjax.export.atomic import Contents, write_together
from qjax.export.outputs import protect
from qjax.graph.names import Names
from qjax.text import printable

from .inputs import DataSet
from .printing import to_json, wrote

ELEMENTS_AT_ONCE = 1 << 16
NAMES_SHOWN = 20


class _Spool:
    """An array that grows along axis 0, in a temporary file."""

    def __init__(self, file: IO[bytes], first: np.ndarray) -> None:
        self._file, self.dtype, self.shape = file, first.dtype.newbyteorder("<"), first.shape
        self._write(first)

    def append(self, rows: np.ndarray) -> None:
        self._write(rows)
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def _write(self, rows: np.ndarray) -> None:
        self._file.write(rows.astype(self.dtype).tobytes())
        self._file.flush()

    def write_raw(self, file: IO[bytes]) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def write_npy(self, file: IO[bytes]) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(file, header)
        self.write_raw(file)

    def mapped(self) -> np.ndarray:
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        return np.memmap(self._file, self.dtype, "r", shape=math.prod(self.shape)).reshape(self.shape)


class Outputs(contextlib.ExitStack):
    """`add` each batch's outputs inside a `with`, and then `deliver` them.

    Args:
        names: The outputs' names.
        path: Where to store them, or None to print them.
        data: What the model runs on, or None for random samples.
        read: The other files that the command reads.
    """

    def __init__(
        self, names: Sequence[str], path: Path | None, data: DataSet | None, read: Sequence[object]
    ) -> None:
        super().__init__()
        self._names, self._path, self._spools = names, path, list[_Spool]()
        self._about = _about_samples(data.listing) if data and data.listing else {}
        self._skipped = {"skipped": data.skipped} if data and data.listing else {}
        if path:
            allowed = (".npz", ".npy", ".bin") if len(names) == 1 else (".npz",)
            if path.suffix.lower() not in allowed:
                raise QjaxError(
                    f"cannot write {path}: for {len(names)} output(s) the suffix must be {' or '.join(allowed)}"
                )
            for written in filter(None, (path, self._list_of_names(path))):
                protect(written, [*read, *(data.files if data else ())])

    def add(self, outputs: Sequence[np.ndarray]) -> None:
        with self._writing():
            if self._spools:
                for spool, y in zip(self._spools, outputs, strict=True):
                    spool.append(y)
                return
            # The system's temporary folder may be small, or held in memory.
            folder = self._path.resolve().parent if self._path else None
            for y in outputs:
                file = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
                self._spools.append(_Spool(file, y))

    def deliver(self, as_json: bool, **more: object) -> None:
        files = self._contents(self._path) if self._path else {}
        write_together(files)
        if as_json:
            for text in self._json({**self._about, **self._skipped, **more}):
                print(text, end="")
        else:
            print("\n".join(map(wrote, files) if files else self._preview()))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise QjaxError(f"cannot write {self._path or 'a temporary file'}: {error.strerror}") from None

    def _list_of_names(self, path: Path) -> Path | None:
        return path.with_suffix(".names.txt") if self._about and path.suffix.lower() != ".npz" else None

    def _contents(self, path: Path) -> dict[Path, Contents]:
        if path.suffix.lower() == ".npz":
            return {path: self._write_archive}
        (spool,) = self._spools
        files: dict[Path, Contents] = {
            path: spool.write_npy if path.suffix.lower() == ".npy" else spool.write_raw
        }
        if names := self._list_of_names(path):
            files[names] = "".join(f"{printable(name)}\n" for name in self._about["names"]).encode()
        return files

    def _write_archive(self, file: IO[bytes]) -> None:
        members = [(name, spool.write_npy) for name, spool in zip(self._names, self._spools, strict=True)]
        members += [(name, functools.partial(np.save, arr=np.array(x))) for name, x in self._about.items()]
        taken = Names(first=1)
        with zipfile.ZipFile(file, "w") as archive:
            for name, write in members:
                # The name must stay inside the folder if someone unzips the archive.
                safe_name = taken.unique(printable(name).replace("..", "__").lstrip("/"))
                with archive.open(f"{safe_name}.npy", "w", force_zip64=True) as member:
                    write(member)

    def _json(self, more: Mapping[str, object]) -> Iterator[str]:
        """The text in pieces: as Python's lists, the values would take tens of times their own size."""
        yield '{"outputs": ['
        for index, (name, spool) in enumerate(zip(self._names, self._spools, strict=True)):
            entry = to_json({"name": name, "dtype": spool.dtype.name, "shape": spool.shape})
            yield (", " if index else "") + entry.removesuffix("}")
            if not self._path:
                yield ', "values": '
                yield from _json_values(spool.mapped())
            yield "}"
        yield "]" + "".join(f', "{key}": {to_json(value)}' for key, value in more.items()) + "}\n"

    def _preview(self) -> Iterator[str]:
        for name, spool in zip(self._names, self._spools, strict=True):
            yield f"{printable(name)}: {spool.dtype.name}{list(spool.shape)}"
            yield np.array2string(spool.mapped(), threshold=200, max_line_width=110)
        if self._about:
            yield f"names: {np.array2string(np.array(self._about['names']), threshold=NAMES_SHOWN, max_line_width=110)}"


def _about_samples(source: Source) -> dict[str, Sequence[str | int]]:
    about: dict[str, Sequence[str | int]] = {"names": source.names()}
    if source.folder and (labels := source.labels()) is not None:
        about |= {"labels": labels, "classes": source.folder.subfolders}
    return about


def _json_values(y: np.ndarray) -> Iterator[str]:
    if y.size <= ELEMENTS_AT_ONCE:
        yield to_json(y.tolist())
        return
    rows = max(1, ELEMENTS_AT_ONCE * len(y) // y.size)
    for start in range(0, len(y), rows):
        yield (", " if start else "[") + to_json(y[start : start + rows].tolist())[1:-1]
    yield "]"
