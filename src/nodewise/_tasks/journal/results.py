"""`nw.results`: what the latest run recorded or reused."""

import os
import pickle
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._base.arguments import user_path
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import counted, error_line, printable, warn
from . import records
from .records import DAMAGE, PROGRESS, RESULT, REUSED, REUSED_FIELDS, TASK, Place


def results(folder: str | os.PathLike[str]) -> Iterator[Any]:
    """Yield the results of the latest `map` with this `resume` folder, in the order of its items.

    It runs nothing and writes nothing, and any one rank may call it. Items that failed or have not finished are
    left out, with a warning. The results are pickles, so read only a folder that you trust.
    """
    path = user_path(folder, "nw.results")
    try:
        paths = records.paths(path)
    except OSError as error:
        raise BadValue(
            printable(f"Cannot read {path}: {error.strerror}. Give a map's resume folder.")
        ) from None
    if not paths:
        raise BadValue(printable(f"{path} holds no journal. Give the folder that was passed to resume=."))
    header, _, _ = records.glance(paths[-1])
    if header and header["version"] == 1:
        return _load(path, _format_1_order(paths))
    return _load(path, _order(paths[-1]))


def _load(folder: Path, places: Iterator[Place]) -> Iterator[Any]:
    reader = records.JournalReader(folder)
    try:
        for count, place in enumerate(places):
            try:
                result = pickle.loads(reader.result(place))
            except Exception as error:
                raise NodewiseError(
                    printable(f"Cannot load result {count} in {folder}: {error_line(error).rstrip('.')}. ")
                    + "If it holds one of a script's own classes, define that here too."
                ) from error
            yield result
    finally:
        reader.close()


class _PlacesByIndex:
    """Where each item's result lies. There may be millions, so most are kept in arrays."""

    def __init__(self, most_in_arrays: int) -> None:
        self._most_in_arrays = most_in_arrays
        self._runs = array("I")
        self._offsets = array("Q")  # An item that has no result has 0.
        self._distant: dict[int, Place] = {}  # No index, however large, may size the arrays.

    def put(self, index: int, run: int, offset: int) -> None:
        if index > self._most_in_arrays:
            self._distant[index] = records.place(run, offset)
            return
        if index >= len(self._runs):
            zeros = bytes(index + 1 - len(self._runs))
            self._runs.extend(zeros)
            self._offsets.extend(zeros)
        self._runs[index] = run
        self._offsets[index] = offset

    def count(self) -> int:
        return len(self._offsets) - self._offsets.count(0) + len(self._distant)

    def highest_index(self) -> int:
        return max(self._distant, default=len(self._offsets) - 1)

    def __iter__(self) -> Iterator[Place]:
        for run, offset in zip(self._runs, self._offsets, strict=True):
            if offset:
                yield records.place(run, offset)
        for index in sorted(self._distant):
            yield self._distant[index]


def _order(path: Path) -> Iterator[Place]:
    # The file cannot list more items than it has room for the smallest kind of entry.
    places = _PlacesByIndex(path.stat().st_size // REUSED_FIELDS.size)
    number = records.number(path)
    total = 0
    is_damaged = False
    for kind, offset, body in records.read(path):
        if kind == TASK:
            places.put(records.index_of(body), number, offset)
        elif kind == REUSED and len(body) % REUSED_FIELDS.size == 1:
            for index, run, their_offset in REUSED_FIELDS.iter_unpack(body[1:]):
                places.put(index, run, their_offset)
        elif kind == PROGRESS:
            total = records.facts(body)["total"] or 0
        elif kind == DAMAGE:
            is_damaged = True
    total = max(total, places.highest_index() + 1)
    missing = total - places.count()
    if missing:
        why = "failed or have not finished"
        if is_damaged:
            why = "failed, have not finished or lie in a damaged part"
        warn(printable(f"{missing:,} of {counted(total, 'item')} in {path.parent} {why}, and are left out."))
    return iter(places)


def _format_1_order(paths: list[Path]) -> Iterator[Place]:
    warn(
        printable(f"{paths[0].parent} was written by nodewise 0.1, which kept no order of items. ")
        + "All its results come in the order in which their tasks started. For the items' order, run the map "
        "once more: it repeats nothing."
    )
    newest = {}
    for path in paths:
        for kind, offset, body in records.read(path):
            if kind == RESULT:
                head = records.head_of(body)
                newest[head.key] = records.number(path), head.start, offset
    return (records.place(run, offset) for run, _, offset in sorted(newest.values()))
