"""The files that a command was given, matched with a model's inputs and read in batches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from qjax.data import arrays
from qjax.data.arrays import StoredArray
from qjax.data.samples import readable
from qjax.data.sources import Source, open_source
from qjax.errors import QjaxError
from qjax.graph import Tensor
from qjax.graph.batches import is_batched

from .printing import tell
from .values import Conversion, Reading, sample_shape, warn_of_idle_options

Batch = tuple[np.ndarray, ...]


class DataSet:
    """The data for a model's inputs. Opening it checks what can be checked without decoding pictures.

    Args:
        paths: A file or a folder for each input, or one `.npz` for all.
        tensors: The inputs.
        reading: The options.
        origins: The inputs that the data was made for, if those are another model's.
        shared_pixels: Pixels too stand for what they do in `origins`, where an 8-bit input would have its own range.
    """

    def __init__(
        self,
        paths: Sequence[Path] | None,
        tensors: Sequence[Tensor],
        reading: Reading,
        origins: Sequence[Tensor] | None = None,
        shared_pixels: bool = True,
    ) -> None:
        if not paths and tensors:
            raise QjaxError("there is no data to run on: pass --input X.npy")
        self._tensors, self._reading, origins = tensors, reading, origins or tensors
        self.sources = _sources(paths or [], tensors, origins, reading)
        self.count = _count(self.sources, tensors)
        self._conversions = [
            Conversion(*each, reading, shared_pixels)
            for each in zip(self.sources, tensors, origins, strict=True)
        ]
        self.listing = next((source for source in self.sources if source.folder), None)
        """The first folder. Its files name the samples, and its subfolders label them."""

    @property
    def files(self) -> list[Path]:
        return [file.path for source in self.sources for file in source.files]

    @property
    def skipped(self) -> list[str]:
        folders = [source.folder for source in self.sources if source.folder]
        return [str(folder.root / name) for folder in folders for name in folder.skipped]

    def notes(self) -> list[str]:
        """How the data is read, unless it is an array that is taken as it is."""
        return [
            "; ".join(filter(None, [f"{source.path}: {source.describe()}", conversion.note]))
            for source, conversion in zip(self.sources, self._conversions, strict=True)
            if source.folder or source.files[0].kind != "array" or conversion.note
        ]

    def announce(self) -> "DataSet":
        for note in self.notes():
            tell(note)
        for source in self.sources:
            if source.folder:
                source.folder.warn_of_skipped()
        warn_of_idle_options(self._reading, self.sources, self._conversions)
        return self

    def batches(self, size: int, progress: bool = True) -> Iterator[Batch]:
        """Up to `size` samples at a time, in the inputs' types. A terminal shows a progress bar."""
        streams = [
            map(convert, source.batches(size))
            if is_batched(tensor)
            else itertools.repeat(convert(next(source.batches(1))).reshape(tensor.shape))
            for source, convert, tensor in zip(self.sources, self._conversions, self._tensors, strict=True)
        ]
        hidden = None if progress and self.count > size else True
        with tqdm(total=self.count, unit="sample", leave=False, disable=hidden) as bar:
            for start in range(0, self.count, size):
                yield tuple(next(stream) for stream in streams)
                bar.update(min(size, self.count - start))

    def whole(self) -> Batch:
        return next(self.batches(self.count))


def _sources(
    paths: Sequence[Path], tensors: Sequence[Tensor], origins: Sequence[Tensor], reading: Reading
) -> list[Source]:
    if len(paths) == 1:
        (path,) = paths
        with readable(path):
            if path.exists() and not (path.is_file() or path.is_dir()):
                raise QjaxError(
                    f"cannot read {path}: data is read more than once, so it must be a file or a folder"
                )
        if not path.is_dir() and arrays.is_array_file(path):
            chosen = zip(_in_order(path, arrays.stored_arrays(path), tensors, origins), tensors, strict=True)
            return [Source(path, [arrays.array_samples(x, sample_shape(tensor))]) for x, tensor in chosen]
        if len(tensors) == 1:
            return [open_source(path, reading.request(tensors[0], origins[0]))]
    if len(paths) != len(tensors):
        raise QjaxError(
            f"{_needs(tensors)}, and {len(paths)} were given: give one file for each, or one .npz"
        )
    each = zip(paths, tensors, origins, strict=True)
    return [_sources([path], [tensor], [origin], reading)[0] for path, tensor, origin in each]


def _needs(tensors: Sequence[Tensor]) -> str:
    return f"the model takes {len(tensors)} input(s) ({', '.join(tensor.name for tensor in tensors)})"


def _in_order(
    path: Path, stored: Mapping[str, StoredArray], tensors: Sequence[Tensor], origins: Sequence[Tensor]
) -> list[StoredArray]:
    """By the inputs' names, or by position if they were saved without names."""
    for named in (origins, tensors):
        if all(tensor.name in stored for tensor in named):
            return [stored[tensor.name] for tensor in named]
    if list(stored) == [f"arr_{i}" for i in range(len(tensors))] or len(stored) == len(tensors) == 1:
        return list(stored.values())
    # An archive of samples and their labels, or of inputs under other names, is clear if the shapes are.
    fitting = [_fitting(stored, tensor) for tensor in tensors]
    if all(len(names) == 1 for names in fitting) and len({names[0] for names in fitting}) == len(tensors):
        return [stored[names[0]] for names in fitting]
    held = ", ".join(f"{name} {x.shape}".strip() for name, x in stored.items()) or "nothing"
    raise QjaxError(
        f"{_needs(tensors)}, and {path} holds {held}: use those names in a .npz, or one file for each"
    )


def _fitting(stored: Mapping[str, StoredArray], tensor: Tensor) -> list[str]:
    """The arrays of the very shape, or else those that differ from it by axes of size 1."""
    shapes = (sample_shape(tensor), tensor.shape)
    exact = [
        name
        for name, x in stored.items()
        if x.shape in shapes or (is_batched(tensor) and x.shape[1:] in shapes)
    ]
    return exact or [name for name, x in stored.items() if x.count_of(shapes[0]) is not None]


def _count(sources: Sequence[Source], tensors: Sequence[Tensor]) -> int:
    batched = []
    for source, tensor in zip(sources, tensors, strict=True):
        if is_batched(tensor):
            batched.append((source, tensor))
        elif source.count != 1:
            raise QjaxError(
                f"{source.path} holds {source.count:,} samples, and input {tensor.name}, which has no batch axis "
                f"of size 1, needs {tensor.shape} once"
            )
    if len({source.count for source, _ in batched}) > 1:
        counts = ", ".join(
            f"{source.count:,} for {tensor.name} in {source.path}" for source, tensor in batched
        )
        raise QjaxError(f"the inputs must have one number of samples, and there are {counts}")
    return batched[0][0].count if batched else 1
