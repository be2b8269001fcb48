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
_SAMPLE = 200  # rows, in which the header is looked for
_TOTALS = {"total", "totals", "grand total", "sum", "average"}
_LONGEST_ROW = 1 << 20  # in characters
_END = "\x1a"

Row = tuple[int, list[str]]  # its line, and its cells


class Sheet(NamedTuple):
    source: str
    header: Row
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.header[1] if name]

    def items(self, keys: Collection[str]) -> list[dict[str, str]]:
        """Only these columns, so that an edit of any other costs no result."""
        spelled = [column_key(name) for name in self.header[1]]
        counts, found = Counter(spelled), {key: place for place, key in enumerate(spelled)}
        if twice := [key for key in keys if counts[key] > 1]:
            raise self._bad(self.header[0], f"has more than one column {twice[0]}. Rename one.")
        places, width = {key: found[key] for key in keys}, _width(self.header[1])
        for line, cells in self.rows:
            if _width(cells) > len(spelled) or (
                len(cells) < width and len(cells) <= max([1, *places.values()])
            ):
                raise self._bad(
                    line,
                    f"has {counted(len(cells), 'cell')} ({clip(listed(cells), 200)}), but the header has {width} "
                    f"({listed(self.columns)}). Remove the line, or put a value that holds the separator in "
                    "double quotes.",
                )
        if self.rows and (first := next(filter(None, self.rows[-1][1]))).casefold().rstrip(":") in _TOTALS:
            warn(
                printable(f"line {self.rows[-1][0]} of {self.source} ({first}) looks like a row of totals. ")
                + "It is taken as an item, so remove it if it is not one."
            )
        for key, place in places.items():
            if empty := [str(line) for line, cells in self.rows if not cells[place]]:
                warn(printable(f"{self.source} has no {key} in line {listed(empty)}. It is passed as empty."))
        return [{key: cells[place] for key, place in places.items()} for _, cells in self.rows]

    def _bad(self, line: int, problem: str) -> BadValue:
        return BadValue(printable(f"Line {line} of {self.source} {problem}"))


def parse(data: bytes, source: str, wanted: set[str]) -> Sheet:
    """`wanted` has the keys of the columns that the command may name, by which the header is recognised."""
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BadValue(f"{printable(source)} is a workbook or an archive, not text. Save the sheet as CSV.")
    text = to_text(data, source, if_nul="Save it as CSV in UTF-8.").replace("\ufeff", "")
    text = re.sub(r"\A\"?sep=.\"?(?=[\r\n])", "", text)  # a hint for Excel
    _, delimiter, at = max(
        (_fit(_rows(text, each, source, _SAMPLE), wanted, each) for each in _DELIMITERS),
        key=lambda fit: fit[0],
    )
    rows = _rows(text, delimiter, source, None)
    if not rows:
        raise BadValue(f"{printable(source)} is empty. It needs a header that names its columns.")
    header, keys = rows[at], list(map(column_key, rows[at][1]))
    # Sheets that were joined repeat their header.
    return Sheet(
        source,
        header,
        [row for row in rows[at + 1 :] if len(keys) == 1 or list(map(column_key, row[1])) != keys],
    )


def _rows(text: str, delimiter: str, source: str, most: int | None) -> list[Row]:
    """Those that are not blank. With `most` it is only a trial of this delimiter, in which errors do not count."""
    rows, line, size = [], 1, 0

    def lines() -> Iterator[str]:
        """One at a time, so that a row with no end is refused before it fills the memory."""
        nonlocal size
        for found in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text):
            size += len(found[0])
            if size > _LONGEST_ROW:
                raise csv.Error
            yield f"{found[1]}\n"
        yield _END

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in islice(reader, most):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((line, cells))
            line, size = reader.line_num + 1, 0
    except csv.Error:
        rows.append((line, []))
    if rows and rows[-1][1] == [_END]:
        return rows[:-1]
    if most:
        return rows
    raise BadValue(
        f"Line {rows[-1][0]} of {printable(source)} has a double quote that is not closed, a cell of over "
        f"{csv.field_size_limit():,} characters, or a row of over {_LONGEST_ROW:,}. Correct that line."
    )


def _width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell), default=0)


def _fit(rows: list[Row], wanted: set[str], delimiter: str) -> tuple[tuple[int, ...], str, int]:
    """How well this delimiter explains the sheet, and which row is then the header.

    That is the first of the rows that name most of the wanted columns and are as wide as most rows are.
    """
    if not rows:
        return (), delimiter, 0
    usual = Counter(_width(cells) for _, cells in rows[::-1]).most_common(1)[0][0]
    ranks = [(len(wanted.intersection(map(column_key, cells))), _width(cells) >= usual) for _, cells in rows]
    at = ranks.index(max(ranks))
    width = len(rows[at][1])
    alike = sum(len(cells) == width for _, cells in rows[at:]) if width > 1 else 0
    return (ranks[at][0], alike, width), delimiter, at
