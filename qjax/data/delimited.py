"""The rows and cells of a CSV file, whichever separator and encoding it has."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ..errors import QjaxError
from .samples import readable

SUFFIXES = (".csv", ".tsv", ".txt")
SEPARATORS = "\t;|, "
"""In order of preference: beside a tab or a semicolon, a comma is a decimal mark."""
PROBED_ROWS = 64
_PROBED_BYTES = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of preference: a file of numbers has too few letters for statistics to tell."""
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(([0-9]+([.,][0-9]+)*\.?|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.I)


class Row(NamedTuple):
    line: int
    cells: list[str]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


class Delimited:
    """A text file of cells, with the separator that makes the most of them numbers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with readable(path), path.open("rb") as file:
            start = file.read(_PROBED_BYTES)
        if len(start) == _PROBED_BYTES:
            start = start.rstrip(bytes(range(128, 256)))  # It may end in the middle of a character.
        found = charset_normalizer.from_bytes(start, cp_isolation=_ENCODINGS, threshold=1)
        possible = [encoding for match in found for encoding in match.could_be_from_charset]
        if not possible:
            raise QjaxError(f"cannot read {path}: it is no text in UTF-8, UTF-16 or Windows-1252")
        self._encoding = min(possible, key=_ENCODINGS.index)
        probe = list(itertools.islice(filter(str.strip, self.lines()), PROBED_ROWS))
        self.separator = max(SEPARATORS, key=lambda separator: self._merit(probe, separator))

    def rows(self) -> Iterator[Row]:
        """Without empty rows, comments after `# `, spaces round a cell, and empty cells at a row's end."""
        return self._rows(self.lines(), self.separator)

    def lines(self) -> Iterator[str]:
        with readable(self.path), self.path.open(encoding=self._encoding, errors="replace") as file:
            # Files that were joined have a byte-order mark further down too; DOS ended a file with 0x1a.
            yield from (line.strip("\ufeff\x1a") for line in file)

    def _merit(self, probe: list[str], separator: str) -> tuple[int, int]:
        try:
            rows = list(self._rows(probe, separator))
        except QjaxError:  # A long row is one huge cell under the wrong separator.
            return -1, 0
        numbers = sum(is_number(cell) for row in rows for cell in row.cells[:PROBED_ROWS])
        # Without numbers, a space is more likely part of a name.
        return numbers, 0 if numbers or separator == " " else sum(len(row.cells) > 1 for row in rows)

    def _rows(self, lines: Iterable[str], separator: str) -> Iterator[Row]:
        lines = ("" if line.split(maxsplit=1)[:1] == ["#"] else line for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(reader.line_num, cells)
        except csv.Error as error:
            raise QjaxError(f"cannot read {self.path}, line {reader.line_num}: {error}") from None
