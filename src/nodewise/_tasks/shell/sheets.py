"""Reads a sample sheet in whichever way it was saved."""

import csv
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.text import clip, counted, listed, printable, warn
from .decoding import to_text
from .template import column_key

_DELIMITERS = ",", ";", "\t"
_SAMPLE = 200  # The header is looked for among this many rows.
_TOTAL = re.compile(r"(grand |sub-? ?)?totals?( \(.*\))?:?", re.IGNORECASE)
_STATISTIC = re.compile(r"(sum|average|mean):?", re.IGNORECASE)  # These are ordinary values too.
_WORD = re.compile(r"(?!n/?a\Z)[^\W\d]", re.IGNORECASE)
_SECTION = re.compile(r"\[[^\W\d][\w .-]*\]")
_UNIT = r"(?:[kKMGTmcnpuµμd]?(?:[gmslLVWABM]|Hz|Wh|Pa|mol|bp?|iB)|min|sec|hr?|days?|years?|ppm|°[CF]|[%$€£¥])[23²³]?"
_UNITS = re.compile(rf"{_UNIT}(?:/{_UNIT})*|[(\[]\D+[)\]]")
_NO_UNIT = re.compile(r"[-\u2013\u2014]*|units?:?", re.IGNORECASE)
_IN_PLACE_OF_A_NUMBER = re.compile(r"n/?a|none|null|auto|default|all|min|max|\w", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,' ]*(?:e[-+]?\d+)?", re.IGNORECASE)
_MOST_TOTALS = 20  # Each is compared with all the rows above it.
_LONGEST_ROW = 1 << 20  # It is counted in characters.
# This is read after the last line. It becomes a row of its own, unless a double quote is still open.
_END = "\x1a"
_ARCHIVES = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"  # Zip, old Excel and gzip files begin with these.


class SheetRow(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool = False  # It begins with a # that is not in quotes.

    @property
    def is_section(self) -> bool:
        return self.width == 1 and bool(_SECTION.fullmatch(self.cells[0]))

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
        self._refuse_units()
        self._refuse_totals()
        self._check_widths(last_place=max([1, *places.values()]))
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

    def _refuse_units(self) -> None:
        if self.rows and _is_units(self.rows[0], self.rows[1:_SAMPLE]):
            row = self.rows[0]
            raise self._bad(
                row,
                f"({clip(', '.join(row.cells), 200)}) is a row of units. Remove it, or put a # in front of it. "
                "If it is an item, move it down.",
            )

    def _refuse_totals(self) -> None:
        last = len(self.rows) - 1
        labelled = [place for place, row in enumerate(self.rows) if _TOTAL.fullmatch(row.cells[0])]
        for place in labelled[:_MOST_TOTALS] + ([last] if self.rows else []):
            if _is_totals(self.rows, place):
                row = self.rows[place]
                raise self._bad(
                    row,
                    f"({clip(', '.join(row.cells), 200)}) is a row of totals. Remove it, or put a # in front of it. "
                    "If it is an item, move it to the top.",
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
    body = _without_comments(_until_next_section(rows, dialect.header_place, source), source)
    keys = header.keys
    if len(keys) > 1:  # Sheets that were joined repeat their header. In a single column, that may be a value.
        body = [row for row in body if row.keys != keys]
    return Sheet(source, header, body)


def _until_next_section(rows: list[SheetRow], header_place: int, source: str) -> list[SheetRow]:
    body = rows[header_place + 1 :]
    has_sections = rows[header_place].width > 1 or any(row.is_section for row in rows[:header_place])
    for place, row in enumerate(body):
        if has_sections and row.is_section:
            warn(printable(f"the table in {source} ends before line {row.line}, at {row.cells[0]}."))
            return body[:place]
    return body


def _without_comments(body: list[SheetRow], source: str) -> list[SheetRow]:
    """If every row begins with #, as colours or tags do, none is a comment."""
    lines = [str(row.line) for row in body if row.is_comment]
    if len(lines) in (0, len(body)):
        return body
    warn(
        printable(
            f"leaving out {counted(len(lines), 'row')} of {source} with a # in front: line {listed(lines)}."
        )
    )
    return [row for row in body if not row.is_comment]


def _is_units(row: SheetRow, below: list[SheetRow]) -> bool:
    """Whether it has no number, and over columns of numbers has words that can hardly be an item's values."""
    if any(map(_NUMBER.fullmatch, row.cells)):
        return False
    over_numbers = []
    over_text = []
    for place, cell in enumerate(row.cells):
        column = [value for other in below for value in other.cells[place : place + 1] if value]
        numbers = sum(bool(_NUMBER.fullmatch(value)) for value in column)
        if 2 * numbers > len(column):  # A few may be missing, as "n/a".
            over_numbers.append(cell)
        elif column:
            over_text.append(cell)
    if not any(over_numbers):
        return False
    words = [cell for cell in over_numbers if not _NO_UNIT.fullmatch(cell)]
    unusual = [word for word in words if not _IN_PLACE_OF_A_NUMBER.fullmatch(word)]
    are_known = all(map(_UNITS.fullmatch, words))
    if not over_text:
        return are_known and words != ["min"]
    has_a_name = not all(map(_NO_UNIT.fullmatch, over_text))
    return (are_known and bool(unusual)) if has_a_name else (are_known or bool(unusual))


def _is_totals(rows: list[SheetRow], place: int) -> bool:
    """Its label is no proof alone, since a sample may be called total, and a method sum."""
    cells = rows[place].cells
    first, *rest = filter(None, cells)
    is_total = bool(_TOTAL.fullmatch(first))
    if place < len(rows) - 1:
        return is_total and _adds_up(rows[:place], cells)
    if any(map(_WORD.match, rest)):
        return is_total and _adds_up(rows[:place], cells)
    has_no_label = not cells[0] and not _WORD.match(first)
    return is_total or (bool(has_no_label or _STATISTIC.fullmatch(first)) and _adds_up(rows[:place], cells))


def _adds_up(above: list[SheetRow], cells: list[str]) -> bool:
    """Whether one of the cells is the sum or the mean of the differing numbers above it."""
    for place, cell in enumerate(cells):
        with swallow(ValueError, IndexError):
            value = float(cell.replace(",", "."))
            numbers = [float(row.cells[place].replace(",", ".")) for row in above]
            total = sum(numbers)
            is_mean = len(set(numbers)) > 1 and math.isclose(value, total / len(numbers), rel_tol=0.005)
            if is_mean or (len(numbers) > 1 and total and math.isclose(value, total)):
                return True
    return False


def _rows(text: str, delimiter: str, most: int | None) -> tuple[list[SheetRow], bool]:
    """Those that are not blank, and whether the end was reached. If it was not, the last row is where it stopped."""
    row_size = 0
    is_comment = False

    def lines() -> Iterator[str]:
        """One at a time, so that a row with no end is refused before it fills the memory."""
        nonlocal row_size, is_comment
        for found in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text):
            if not row_size:
                is_comment = found[1].lstrip(" ").startswith("#")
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
                rows.append(SheetRow(line, cells, is_comment))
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
    plain_rows = [row for row in rows if not row.is_comment] or rows
    # Of equally common widths, that of the later rows wins, since a title comes first.
    [(usual_width, _)] = Counter(row.width for row in reversed(plain_rows)).most_common(1)
    merits = []
    for row in rows:
        named = len(wanted.intersection(row.keys))
        # A header may begin with # too, so that counts against a row only where another names as much.
        merits.append((named, row.width >= usual_width, named > 0 and not row.is_comment))
    place = merits.index(max(merits))
    named_columns, _, _ = merits[place]
    columns = len(rows[place].cells)
    rows_alike = 0
    if columns > 1:
        rows_alike = sum(len(row.cells) == columns for row in rows[place:])
    return _Dialect((named_columns, rows_alike, columns), delimiter, place)
