"""The samples that a file holds, counted at once and read piece by piece."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import QjaxError

Shape = tuple[int, ...]
Kind = Literal["array", "raw", "picture", "recording", "table"]


@dataclasses.dataclass(frozen=True, slots=True)
class Samples:
    """What a reader found in one file. No values are kept, so a data set may be larger than the memory."""

    path: Path
    kind: Kind
    dtype: np.dtype
    count: int
    pieces: Callable[[int], Iterator[np.ndarray]]
    """Reads the file anew, and yields arrays of up to that many samples along axis 0."""
    form: str
    """How it is read, in words. The files of one folder must agree in it."""
    remarks: tuple[str, ...] = ()
    """What was left out or added to make samples of it."""


def squeezed(shape: Shape) -> Shape:
    """Axes of size 1 do not change the order of the values."""
    return tuple(size for size in shape if size != 1)


@contextlib.contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turns the system's errors into one that names the file."""
    try:
        yield
    except OSError as error:
        raise QjaxError(f"cannot read {path}: {error.strerror or error}") from None
