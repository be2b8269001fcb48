"""Reads a sample sheet in whichever way it was saved."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from ..._base.errors import BadValue
from ..._base.text import clip, counted, listed, printable, warn
from .decoding import to_text
from .template import column_key

_DELIMITERS = ",", ";", "\t"
_SAMPLE = 200  # The header is looked for among this many rows.
_TOTALS = {"total", "totals", "grand total", "sum", "average"}
_LONGEST_ROW = 1 << 20  # It is counted in characters.
# This is read after the last line. It becomes a row of its own, unless a double quote is still open.
_END = "\x1a"
_ARCHIVES = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"  # Zip, old Excel and gzip files begin with these.


class SheetRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def keys(self) -> list[str]:
        """Its cells, as the names of columns."""
        return list(map(column_key, self.cells))

    @property
    def width(self) -> int:
        """Empty cells at its end do not count."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell), default=0)


class Sheet(NamedTuple):
    source: str
    header: SheetRow
    rows: list[SheetRow]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.header.cells if name]

    def items(self, keys: Collection[str]) -> list[dict[str, str]]:
        """Only these columns, so that an edit of any other costs no result."""
        places = self._places(keys)
        self._check_widths(last_place=max([1, *places.values()]))
        self._warn_of_totals()
        for key, place in places.items():
            empty = [str(row.line) for row in self.rows if not row.cells[place]]
            if empty:
                warn(printable(f"{self.source} has no {key} in line {listed(empty)}. It is passed as empty."))
        return [{key: row.cells[place] for key, place in places.items()} for row in self.rows]

    def _places(self, keys: Collection[str]) -> dict[str, int]:
        all_keys = self.header.keys
        counts = Counter(all_keys)
        for key in keys:
            if counts[key] > 1:
                raise self._bad(self.header, f"has more than one column {key}. Rename one.")
        places = {key: place for place, key in enumerate(all_keys)}
        return {key: places[key] for key in keys}

    def _check_widths(self, last_place: int) -> None:
        """A row may leave out cells at its end, if they lie after `last_place`, which is the last one in use."""
        width = self.header.width
        for row in self.rows:
            is_too_long = row.width > len(self.header.cells)
            is_too_short = len(row.cells) < width and len(row.cells) <= last_place
            if is_too_long or is_too_short:
                raise self._bad(
                    row,
                    f"has {counted(len(row.cells), 'cell')} ({clip(listed(row.cells), 200)}), but the header has "
                    f"{width} ({listed(self.columns)}). Remove the line, or put a value that holds the separator in "
                    "double quotes.",
                )

    def _warn_of_totals(self) -> None:
        if not self.rows:
            return
        last = self.rows[-1]
        first_value = next(cell for cell in last.cells if cell)
        if first_value.casefold().rstrip(":") in _TOTALS:
            warn(
                printable(f"line {last.line} of {self.source} ({first_value}) looks like a row of totals. ")
                + "It is taken as an item, so remove it if it is not one."
            )

    def _bad(self, row: SheetRow, problem: str) -> BadValue:
        return BadValue(printable(f"Line {row.line} of {self.source} {problem}"))


class _Dialect(NamedTuple):
    """One way to read a sheet."""

    score: tuple[int, ...]  # The higher it is, the better this way explains the sheet.
    delimiter: str
    header_place: int


def parse(data: bytes, source: str, wanted: set[str]) -> Sheet:
    """`wanted` has the keys of the columns that the command may name, by which the header is recognised."""
    if data.startswith(_ARCHIVES):
        raise BadValue(f"{printable(source)} is a workbook or an archive, not text. Save the sheet as CSV.")
    text = to_text(data, source, if_nul="Save it as CSV in UTF-8.").replace("\ufeff", "")
    text = re.sub(r"\A\"?sep=.\"?(?=[\r\n])", "", text)  # That line is a hint for Excel.
    dialects = [_try_delimiter(text, delimiter, wanted) for delimiter in _DELIMITERS]
    dialect = max(dialects, key=lambda dialect: dialect.score)
    rows, is_whole = _rows(text, dialect.delimiter, None)
    if not is_whole:
        raise BadValue(
            f"Line {rows[-1].line} of {printable(source)} has a double quote that is not closed, a cell of over "
            f"{csv.field_size_limit():,} characters, or a row of over {_LONGEST_ROW:,}. Correct that line."
        )
    if not rows:
        raise BadValue(f"{printable(source)} is empty. It needs a header that names its columns.")
    header = rows[dialect.header_place]
    body = rows[dialect.header_place + 1 :]
    keys = header.keys
    if len(keys) > 1:  # Sheets that were joined repeat their header. In a single column, that may be a value.
        body = [row for row in body if row.keys != keys]
    return Sheet(source, header, body)


def _rows(text: str, delimiter: str, most: int | None) -> tuple[list[SheetRow], bool]:
    """Those that are not blank, and whether the end was reached. If it was not, the last row is where it stopped."""
    row_size = 0

    def lines() -> Iterator[str]:
        """One at a time, so that a row with no end is refused before it fills the memory."""
        nonlocal row_size
        for found in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text):
            row_size += len(found[0])
            if row_size > _LONGEST_ROW:
                raise csv.Error
            yield f"{found[1]}\n"
        yield _END

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line = 1
    try:
        for raw_cells in islice(reader, most):
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                rows.append(SheetRow(line, cells))
            line = reader.line_num + 1
            row_size = 0
    except csv.Error:
        rows.append(SheetRow(line, []))
    if rows and rows[-1].cells == [_END]:
        return rows[:-1], True
    return rows, False


def _try_delimiter(text: str, delimiter: str, wanted: set[str]) -> _Dialect:
    """The header is the first of the rows that name most of the wanted columns and are as wide as most rows are."""
    rows, _ = _rows(text, delimiter, _SAMPLE)
    if not rows:
        return _Dialect((), delimiter, 0)
    # Of equally common widths, that of the later rows wins, since a title comes first.
    [(usual_width, _)] = Counter(row.width for row in reversed(rows)).most_common(1)
    merits = [(len(wanted.intersection(row.keys)), row.width >= usual_width) for row in rows]
    place = merits.index(max(merits))
    named_columns, _ = merits[place]
    columns = len(rows[place].cells)
    rows_alike = 0
    if columns > 1:
        rows_alike = sum(len(row.cells) == columns for row in rows[place:])
    return _Dialect((named_columns, rows_alike, columns), delimiter, place)
