"""The class of each sample: from an array, from a text file, or from the subfolders."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from qjax.data import arrays
from qjax.data.delimited import Delimited, Row, is_number
from qjax.data.folders import natural_order, some_of
from qjax.data.sources import Source
from qjax.errors import QjaxError

from .inputs import DataSet
from .printing import tell

USUAL_NAMES = ("labels", "label", "y", "target", "targets", "class")
"""Of the array or the column that holds the labels."""


class Classes:
    """Turns the classes' names into the model's numbers for them.

    Args:
        count: How many the model has, if its output says so.
        path: A file that lists them in the model's order, one a line.
    """

    def __init__(self, count: int | None, path: Path | None) -> None:
        self._count, self._path = count, path
        self.names = (
            [_composed(line.strip()) for line in Delimited(path).lines() if line.strip()] if path else []
        )
        if path and count not in (None, len(self.names)):
            raise QjaxError(f"{path} lists {len(self.names):,} classes, and the model has {count:,}")

    def numbers(self, names: Sequence[str], place: Path) -> list[int]:
        """For distinct `names`, in natural order."""
        names = list(map(_composed, names))
        are_numbers = all(re.fullmatch("[0-9]{1,9}", name) for name in names)
        if self._path and not (are_numbers and set(names).isdisjoint(self.names)):
            if unknown := [name for name in names if name not in self.names]:
                raise QjaxError(f"{place} has classes that {self._path} does not list: {some_of(unknown)}")
            return [self.names.index(name) for name in names]
        if are_numbers and len(names) != self._count:
            return [int(name) for name in names]
        if self._count not in (None, len(names)):
            raise QjaxError(
                f"{place} has {len(names):,} classes ({some_of(names)}), and the model has {self._count:,}: pass "
                "--classes FILE, with the model's classes in order, one a line"
            )
        listed = some_of([f"{number} is {name}" for number, name in enumerate(names)])
        tell(f"{place}: the classes are numbered in natural order: {listed} (--classes changes that)")
        if list(names) != sorted(names) and not are_numbers:
            tell(f"Keras and torchvision would sort them otherwise: {some_of(sorted(names))}")
        return list(range(len(names)))


def _composed(name: str) -> str:
    """macOS may store an accent in a file's name apart from its letter."""
    return unicodedata.normalize("NFC", name)


def from_subfolders(source: Source, classes: Classes) -> np.ndarray:
    assert source.folder is not None
    if (places := source.labels()) is None:
        loose = some_of([path.name for path in source.folder.files if source.folder.subfolder(path) is None])
        raise QjaxError(
            f"subfolders are the labels in {source.path}, and none holds {loose}: or pass --labels"
        )
    return np.array(classes.numbers(source.folder.subfolders, source.path))[places]


def from_file(path: Path, data: DataSet, classes: Classes) -> np.ndarray:
    """A label for each sample along axis 0: a number, a one-hot row, or a map of those."""
    labels = _from_arrays(path, data.count) if arrays.is_array_file(path) else _from_text(path, data, classes)
    if len(labels) != data.count:
        raise QjaxError(f"{path} has {len(labels):,} labels, and there are {data.count:,} samples")
    return (
        _numbered(labels.tolist(), classes, path) if labels.dtype.kind == "U" and labels.ndim == 1 else labels
    )


def _from_arrays(path: Path, count: int) -> np.ndarray:
    stored = arrays.stored_arrays(path)
    usual = [name for name in USUAL_NAMES if name in stored][:1]
    names = usual or [
        name for name, x in stored.items() if len(stored) == 1 or x.shape in ((count,), (count, 1))
    ]
    if len(names) != 1:
        raise QjaxError(
            f"{path} holds {some_of(list(stored)) or 'nothing'}: call the array of labels `labels`"
        )
    return np.atleast_1d(stored[names[0]].whole())


def _from_text(path: Path, data: DataSet, classes: Classes) -> np.ndarray:
    rows = list(Delimited(path).rows())
    if not rows:
        raise QjaxError(f"{path} holds no labels")
    ((width, _),) = collections.Counter(len(row.cells) for row in reversed(rows)).most_common(1)
    rows = list(itertools.dropwhile(lambda row: len(row.cells) != width, rows))
    if odd := next((row for row in rows if len(row.cells) != width), None):
        raise QjaxError(f"{path}, line {odd.line}, has {len(odd.cells)} cells, and others {width}")
    header = [cell.lower() for cell in rows[0].cells]
    column = next((header.index(name) for name in USUAL_NAMES if name in header), None)
    if column is None and width > 2:
        return _from_wide_rows(path, rows, data.count)
    column = width - 1 if column is None else column
    if not header[0] and any(row.cells[0] for row in rows):
        del rows[0]  # pandas gives its index no name, and may call the labels 0.
    if data.listing and width > 1:
        rows = _by_file(path, rows, 1 if column == 0 else 0, data.listing)
    cells = [row.cells[column] for row in rows]
    # A title or a header is a word above numbers, or a word too many that no sample has as its class.
    while cells and not is_number(cells[0]) and cells[0] not in (*cells[1:], *classes.names):
        if len(cells) <= data.count and not is_number(cells[-1]):
            break
        del cells[0]
    return np.array(cells, str)


def _from_wide_rows(path: Path, rows: list[Row], count: int) -> np.ndarray:
    """All labels on one line, or a one-hot row for each sample."""
    rows = list(itertools.dropwhile(lambda row: not is_number(row.cells[0]), rows))
    if len(rows) == 1 and len(rows[0].cells) == count:
        return np.array(rows[0].cells)
    if rows and all(re.fullmatch(r"[01](\.0*(e\+0+)?)?", cell) for row in rows for cell in row.cells):
        return np.array([row.cells for row in rows], float)
    raise QjaxError(f"{path} has several columns: give it a header that calls one of them `label`")


def _by_file(path: Path, rows: list[Row], column: int, source: Source) -> list[Row]:
    """The row of each sample, if `column` holds the files' names, with or without their folders and suffixes."""
    named = collections.defaultdict(list)
    for row in rows:
        named[_composed(row.cells[column]).replace("\\", "/").removeprefix("./")].append(row)
    assert source.folder is not None
    found = []
    for file in source.files:
        name = PurePosixPath(_composed(source.folder.name(file.path)))
        spellings = (str(name), f"{source.path.resolve().name}/{name}", name.name, name.stem)
        matches = next((named[each] for each in spellings if each in named), [])
        if len(matches) != 1:
            if is_number(rows[-1].cells[column]):
                return rows  # The column only counts the rows.
            raise QjaxError(f"{path} must have one row for {name}, and has {len(matches)}")
        found += matches * file.count
    return found


def _numbered(cells: list[str], classes: Classes, path: Path) -> np.ndarray:
    names = sorted(set(cells), key=natural_order)
    words = [name for name in names if not is_number(name)]
    if not words and not set(names) <= set(classes.names):
        return np.array([_class_number(cell, path) for cell in cells])
    if len(words) < len(names) and not classes.names:
        raise QjaxError(f"{path} has both numbers and words as labels, such as {words[0]!r}")
    numbers = dict(zip(names, classes.numbers(names, path), strict=True))
    return np.array([numbers[cell] for cell in cells])


def _class_number(cell: str, path: Path) -> int:
    plain = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if plain.count(".") > 1 or not float(plain).is_integer() or not 0 <= float(plain) < 2**31:
        raise QjaxError(f"{path} has the label {cell}, and a class is a whole number from 0, or a name")
    return int(float(plain))
