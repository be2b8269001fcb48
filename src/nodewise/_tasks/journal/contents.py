"""Where each item of one run has its result or its failure, in bounded memory however many there are."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path

from ..._base.errors import NodewiseError
from ..._base.text import printable
from . import records
from .records import DAMAGE, FAILURE, LISTED, PROGRESS, REUSED, REUSED_FIELDS, TASK, Place

_PAGE = 1 << 14  # items
_PAGE_BYTES = 16 * _PAGE
_MOST_PAGES = 64
_MOST_PASSED_OVER = 100_000_000  # items with no record, before the last that has one
_FAILED = 1 << 32  # This is added to the number of a run.


class _Table:
    """Has a run and an offset for each index, or two zeros. Pages that do not fit in memory go to a nameless file."""

    def __init__(self) -> None:
        self._pages: dict[int, array[int]] = {}
        self._written: dict[int, int] = {}  # This has each page's offset in that file.
        self._file: int | None = None

    def put(self, index: int, run: int, offset: int) -> None:
        number, row = divmod(index, _PAGE)
        page = self._pages.get(number) or self.page(number)
        page[2 * row] = run
        page[2 * row + 1] = offset

    def page(self, number: int) -> "array[int]":
        if number not in self._pages:
            try:
                if len(self._pages) == _MOST_PAGES:
                    self._write(next(iter(self._pages)))
                at = self._written.get(number)
                data = bytes(_PAGE_BYTES) if at is None else os.pread(self._descriptor(), _PAGE_BYTES, at)
            except OSError as error:
                raise NodewiseError(
                    f"Cannot keep an index of the results in {tempfile.gettempdir()}: {error.strerror}. Make "
                    "room there, or set TMPDIR."
                ) from None
            self._pages[number] = array("Q", data)
        return self._pages[number]

    def _write(self, number: int) -> None:
        with open(self._descriptor(), "r+b", closefd=False) as file:
            file.seek(self._written.setdefault(number, _PAGE_BYTES * len(self._written)))
            file.write(self._pages.pop(number))

    def _descriptor(self) -> int:
        if self._file is None:
            self._file, name = tempfile.mkstemp(prefix="nodewise-")
            os.unlink(name)
            weakref.finalize(self, os.close, self._file)
        return self._file


class Contents:
    """Yields a place for each item, or None, and whether that is the place of a failure."""

    def __init__(self, path: Path) -> None:
        self.why_missing = "it has not finished."
        self.items_in = records.number(path)  # This run's journal has the items.
        self._table = _Table()
        number = records.number(path)
        put = self._table.put
        highest = -1
        total = 0
        for kind, offset, body in records.read(path):
            if kind == TASK:
                index = records.index_of(body)
                put(index, number, offset)
                highest = max(highest, index)
            elif kind == REUSED and len(body) % REUSED_FIELDS.size == 1:
                for index, run, their_offset in REUSED_FIELDS.iter_unpack(body[1:]):
                    put(index, run, their_offset)
                    highest = max(highest, index)
            elif kind == FAILURE:
                index = records.facts(body)["index"]
                put(index, number + _FAILED, offset)
                highest = max(highest, index)
            elif kind == PROGRESS:
                total = records.facts(body)["total"] or 0
            elif kind == LISTED:
                self.items_in = records.facts(body)["run"]
            elif kind == DAMAGE:
                self.why_missing = "it has not finished, or its result lies in a damaged part of the journal."
        # The file cannot list more items than it has room for the smallest kind of entry.
        if highest > path.stat().st_size // REUSED_FIELDS.size + _MOST_PASSED_OVER:
            raise NodewiseError(
                printable(
                    f"{path} has a record of item {highest:,}, and none of most before it, so it is damaged. "
                )
                + "Run the same map again: it repeats nothing that is recorded."
            )
        self.total = max(total, highest + 1)

    def __iter__(self) -> Iterator[tuple[Place | None, bool]]:
        for first in range(0, self.total, _PAGE):
            page = self._table.page(first // _PAGE)[: 2 * (self.total - first)]
            for run, offset in zip(page[::2], page[1::2], strict=True):
                yield records.place(run % _FAILED, offset) if offset else None, run >= _FAILED
