"""One input's data: a file of any kind, or a folder of them."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import QjaxError
from . import arrays, delimited, pictures, recordings
from .folders import Folder, list_folder
from .samples import Samples, Shape
from .tables import table_samples


@dataclasses.dataclass(frozen=True)
class Request:
    """What the readers must be told, since a file does not say it."""

    sample: Shape
    raw_dtype: np.dtype
    as_pcm: bool = False
    columns: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Source:
    path: Path
    files: Sequence[Samples]
    """There is at least one, and all have one form."""
    folder: Folder | None = None

    @property
    def count(self) -> int:
        return sum(file.count for file in self.files)

    def names(self) -> list[str]:
        """Each sample's file, with `#0`, `#1` and so on where a file holds several."""
        return [
            (self.folder.name(file.path) if self.folder else file.path.name)
            + (f"#{i}" if file.count > 1 else "")
            for file in self.files
            for i in range(file.count)
        ]

    def labels(self) -> list[int] | None:
        """The place of each sample's subfolder among the subfolders, if every file lies in one."""
        if self.folder is None:
            return None
        places: dict[str | None, int] = {name: place for place, name in enumerate(self.folder.subfolders)}
        labels = [places.get(self.folder.subfolder(file.path), -1) for file in self.files]
        return None if -1 in labels else np.repeat(labels, [file.count for file in self.files]).tolist()

    def describe(self) -> str:
        remarks = collections.Counter(remark for file in self.files for remark in file.remarks)
        if self.folder is None:
            return "; ".join([f"{self.count:,} sample(s) of {self.files[0].form}", *remarks])
        whole = f"{self.count:,} sample(s) of {self.files[0].form}, from {len(self.files):,} file(s) in natural order"
        return "; ".join([whole, *(f"in {count:,} file(s), {remark}" for remark, count in remarks.items())])

    def pieces(self, size: int) -> Iterator[np.ndarray]:
        """Up to `size` samples at a time. It reads the files anew."""
        for file in self.files:
            done = 0
            for piece in file.pieces(size):
                if piece.dtype.kind == "f" and np.isnan(piece).any():
                    first, *rest = np.argwhere(np.isnan(piece))[0].tolist()
                    raise QjaxError(f"{file.path} contains NaN, first at {(done + first, *rest)}")
                done += len(piece)
                yield piece

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Exactly `size` samples at a time, but for the last batch."""
        waiting: list[np.ndarray] = []
        count = 0
        for piece in self.pieces(size):
            waiting.append(piece)
            count += len(piece)
            if count >= size:
                joined, count = np.concatenate(waiting), count - size
                waiting = [joined[size:]]
                yield joined[:size]
        if count:
            yield np.concatenate(waiting)


def open_source(path: Path, request: Request) -> Source:
    if not path.is_dir():
        return Source(path, [_open_file(path, request)])
    kinds = [recordings.SUFFIXES, arrays.SUFFIXES, arrays.RAW_SUFFIXES, (".csv", ".tsv"), (".txt",)]
    # A folder may hold pictures of its signals, or a table of its pictures' labels.
    is_image = pictures.Geometry.of(request.sample) is not None
    folder = list_folder(path, [pictures.SUFFIXES, *kinds] if is_image else [*kinds, pictures.SUFFIXES])
    first, *others = [_open_file(file, request) for file in folder.files]
    if odd := next((file for file in others if file.form != first.form), None):
        raise QjaxError(
            f"the files in {path} must be alike, but {first.path} is {first.form}, and {odd.path} is {odd.form}"
        )
    return Source(path, [first, *others], folder)


def _open_file(path: Path, request: Request) -> Samples:
    suffix, sample = path.suffix.lower(), request.sample
    if suffix in pictures.SUFFIXES:
        return pictures.picture_samples(path, sample)
    if suffix in recordings.SUFFIXES:
        return recordings.recording_samples(path, sample, request.as_pcm)
    if arrays.is_array_file(path):
        found = list(arrays.stored_arrays(path).values())
        if len(found) != 1:
            raise QjaxError(f"{path} holds {len(found)} arrays, and a file in a folder must hold one")
        return arrays.array_samples(found[0], sample)
    if suffix in delimited.SUFFIXES:
        return table_samples(path, sample, request.columns)
    if suffix in arrays.RAW_SUFFIXES:
        return arrays.raw_samples(path, sample, request.raw_dtype)
    raise QjaxError(
        f"cannot read {path}: its suffix names no kind of data. Give a .npy, .npz, .csv, .wav or raw .bin file, "
        "a picture, or a folder of those"
    )
