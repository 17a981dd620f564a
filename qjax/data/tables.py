"""A CSV file of numbers as samples: below any title and header, a row is a sample or a step of one."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import QjaxError
from .delimited import PROBED_ROWS, Delimited, Row, is_number
from .folders import some_of
from .samples import Samples, Shape

_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MISSING = re.compile(r"n/?a|null|none|\?|#(n/a|[a-z/0]+[!?])", re.I)
"""What programs and spreadsheets write for a value that they lack."""
_TOO_WIDE_FOR_CHANCE = 8


class Table:
    """The numbers in a file.

    Args:
        path: The file.
        columns: Those to read, each a name in the header, a number from 1, or a span such as `2-4`.
    """

    def __init__(self, path: Path, columns: Sequence[str] = ()) -> None:
        self.path, self._text = path, Delimited(path)
        self.remarks: list[str] = []
        probe = list(itertools.islice(self._text.rows(), PROBED_ROWS))
        numeric = [row for row in probe if any(map(is_number, row.cells))]
        if not numeric:
            raise QjaxError(
                f"{path} holds no numbers" + (" near its top" if len(probe) == PROBED_ROWS else "")
            )
        # A title may hold a number too, so the rows further down say what data looks like.
        patterns = collections.Counter(tuple(map(is_number, row.cells)) for row in reversed(numeric))
        pattern = max(patterns, key=lambda each: patterns[each] * sum(each))
        headings = list(itertools.takewhile(lambda row: _is_heading(row, pattern), probe))
        headings += self._numbered_header(probe[len(headings) :])
        self._first_line, self._width = probe[len(headings)].line, len(pattern)
        if columns and headings:  # A last column, such as one of remarks, may be empty in most rows.
            self._width = max(self._width, len(headings[-1].cells))
        headers = [row.cells for row in headings if len(row.cells) == self._width]
        self._header = next(
            (cells for cells in headers if set(cells) & set(columns)), headers[-1] if headers else []
        )
        if headings:
            self.remarks.append(
                f"the numbers start on line {self._first_line}, below {headings[-1].cells[0][:40]!r}"
            )
        self.columns = [index for each in columns for index in self._named(each)] or self._unnamed(probe)

    def describe_columns(self) -> str:
        names = f" ({some_of([self._header[index] for index in self.columns])})" if self._header else ""
        return f"{len(self.columns):,} column(s){names}"

    def rows(self) -> Iterator[np.ndarray]:
        point = comma = None  # The first lines with each decimal mark
        comma_is_clear = self._text.separator == ";"
        for line, cells in self._text.rows():
            if line < self._first_line or cells == self._header:
                continue
            cells += [""] * (self._width - len(cells))
            if len(cells) > self._width:
                raise QjaxError(f"{self.path}, line {line}, has {len(cells)} cells, and others {self._width}")
            chosen = [cells[index] for index in self.columns]
            text = "".join(chosen)
            point = point or (line if "." in text else None)
            if "," in text:
                comma = comma or line
                comma_is_clear = comma_is_clear or any(
                    "," in c and not _THOUSANDS.fullmatch(c) for c in chosen
                )
            if point and comma:
                raise QjaxError(
                    f"{self.path} has numbers with a point (line {point}) and with a comma (line {comma}): "
                    "write them without separators of thousands"
                )
            yield self._numbers(line, chosen, respelled="," in text or not text.isascii())
        if comma and not comma_is_clear:
            raise QjaxError(
                f"{self.path}, line {comma}: a comma before three digits may mark decimals or thousands; "
                "write decimals with a point, and thousands with nothing"
            )

    def _numbers(self, line: int, cells: list[str], respelled: bool) -> np.ndarray:
        plain = [c.replace(",", ".").replace("\N{MINUS SIGN}", "-") for c in cells] if respelled else cells
        try:
            numbers = np.array(plain, np.float64)
            if not np.isnan(numbers).any():
                return numbers
        except ValueError:
            pass  # The cell is named below.
        place = next(
            i
            for i, cell in enumerate(plain)
            if not is_number(cell) or cell.count(".") > 1 or "nan" in cell.lower()
        )
        found = f"holds {cells[place][:40]!r}, which is no number" if cells[place] else "is empty"
        raise QjaxError(
            f"{self.path}, line {line}, column {self.columns[place] + 1}, {found}: repair or remove that line, "
            "or pick other columns with --columns"
        )

    def _numbered_header(self, rows: list[Row]) -> list[Row]:
        """pandas calls unnamed columns 0, 1, 2. That is a header if it is not written as the rows below are."""
        first, *others = rows
        names = list(filter(is_number, first.cells))
        if not others or not names or names != [str(index) for index in range(len(names))]:
            return []
        if not first.cells[0] and others[0].cells[0]:
            return [first]
        if len(names) < 2:
            return []
        is_wide = len(names) >= _TOO_WIDE_FOR_CHANCE
        has_decimals = not any(cell.lstrip("-").isdigit() for row in others for cell in row.cells)
        if has_decimals or (is_wide and len(names) < len(first.cells)):
            return [first]
        if is_wide:
            raise QjaxError(
                f"{self.path}, line {first.line}, counts from 0, and may be a header or data: remove the line if "
                "it is a header, and write its 0 as 0.0 if it is data"
            )
        self.remarks.append(f"line {first.line} counts from 0 as a header might, and is read as data")
        return []

    def _unnamed(self, probe: list[Row]) -> list[int]:
        """All columns but an empty margin, and the row numbers that pandas writes under an empty name."""
        data = [row.cells for row in probe if row.line >= self._first_line]
        margin = min(next(index for index, cell in enumerate(cells) if cell) for cells in data)
        if len(self._header) > margin + 1 and not self._header[margin] and all(self._header[margin + 1 :]):
            self.remarks.append("the first column has no name, and is left out as an index")
            margin += 1
        return list(range(margin, self._width))

    def _named(self, column: str) -> Sequence[int]:
        if column in self._header:
            return [self._header.index(column)]
        if span := re.fullmatch(r"([0-9]{1,9})(?:(-)([0-9]{0,9}))?", column):
            first, last = int(span[1]), int(span[3] or self._width) if span[2] else int(span[1])
            if 1 <= first <= last <= self._width:
                return range(first - 1, last)
        names = f", called {some_of(self._header)}" if self._header else ""
        raise QjaxError(f"{self.path} has no column {column!r}: it has columns 1 to {self._width}{names}")


def _is_heading(row: Row, data: tuple[bool, ...]) -> bool:
    """A row of data with a slip in it must be refused, and not pass for a header."""
    numbers = [is_number(cell) for cell in row.cells]
    if all(_MISSING.fullmatch(cell) for cell in row.cells) and len(numbers) == len(data):
        return False
    if len(numbers) == len(data):
        return not any(is_one and should_be for is_one, should_be in zip(numbers, data, strict=True))
    return not is_number(next(filter(None, row.cells))) and (
        len(numbers) < len(data) or 2 * sum(numbers) <= len(numbers)
    )


def table_samples(path: Path, sample: Shape, columns: Sequence[str] = ()) -> Samples:
    table = Table(path, columns)
    width, size = len(table.columns), math.prod(sample)
    if width not in {math.prod(sample[axis:]) for axis in range(len(sample) + 1)}:
        steps = f", or {sample[-1]:,} for each step" if sample and 1 < sample[-1] < size else ""
        way_out = ": pick them with --columns, as in 2-4 or x,y,z" if width > math.prod(sample[-1:]) else ""
        raise QjaxError(
            f"{path} has {table.describe_columns()}, and the input, of shape {sample}, needs {size:,} for each "
            f"sample{steps}{way_out}"
        )
    rows, each = sum(1 for _ in table.rows()), size // width
    if rows % each:
        raise QjaxError(
            f"{path} has {rows:,} rows of {table.describe_columns()}, and a sample of shape {sample} takes "
            f"{each:,} such rows: give a multiple of that"
        )

    def pieces(count: int) -> Iterator[np.ndarray]:
        stream = table.rows()
        while piece := list(itertools.islice(stream, count * each)):
            yield np.reshape(piece, (-1, *sample))

    form = f"text, each {each:,} row(s) of {table.describe_columns()}"
    return Samples(path, "table", np.dtype(np.float64), rows // each, pieces, form, tuple(table.remarks))
