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
from ..failures import Failure, TasksFailed
from . import records
from .records import DAMAGE, FAILURE, PROGRESS, RESULT, REUSED, REUSED_FIELDS, TASK, Place

_MOST_UNFINISHED = (
    10_000  # `TasksFailed` lists only so many, since a run that was killed early leaves millions.
)
_SHOWN = 10


def results(folder: str | os.PathLike[str]) -> Iterator[Any]:
    """Yield the results of the latest `map` with this `resume` folder, in the order of its items.

    It runs nothing and writes nothing, and any one rank may call it. As with `imap`, the place of an item that
    failed or has not finished holds an exception, and `TasksFailed` follows the last. The results are pickles, so
    read only a folder that you trust.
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


def _load(folder: Path, places: Iterator[Place | Failure]) -> Iterator[Any]:
    reader = records.JournalReader(folder)
    try:
        for count, place in enumerate(places):
            if isinstance(place, Failure):
                yield place
                continue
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

    def highest_index(self) -> int:
        return max(self._distant, default=len(self._offsets) - 1)

    def get(self, index: int) -> Place | None:
        if index < len(self._offsets) and self._offsets[index]:
            return records.place(self._runs[index], self._offsets[index])
        return self._distant.get(index)


def _order(path: Path) -> Iterator[Place | Failure]:
    # The file cannot list more items than it has room for the smallest kind of entry.
    places = _PlacesByIndex(path.stat().st_size // REUSED_FIELDS.size)
    failures: dict[int, Failure] = {}
    number = records.number(path)
    total = 0
    why = "it has not finished."
    for kind, offset, body in records.read(path):
        if kind == TASK:
            places.put(records.index_of(body), number, offset)
        elif kind == REUSED and len(body) % REUSED_FIELDS.size == 1:
            for index, run, their_offset in REUSED_FIELDS.iter_unpack(body[1:]):
                places.put(index, run, their_offset)
        elif kind == FAILURE:
            failure = _failure(records.facts(body))
            failures[failure.index] = failure
        elif kind == PROGRESS:
            total = records.facts(body)["total"] or 0
        elif kind == DAMAGE:
            why = "it has not finished, or its result lies in a damaged part of the journal."
    total = max(total, places.highest_index() + 1, max(failures, default=-1) + 1)
    return _with_failures(path.parent, total, places, failures, NodewiseError(why))


def _failure(facts: dict[str, Any]) -> Failure:
    """A journal has only the text of the item and of the error."""
    error = NodewiseError(facts["error"])
    if facts.get("trace"):
        error.add_note(printable(facts["trace"], keep="\n"))
    return Failure(facts["index"], facts["item"], error, facts["host"], facts.get("output", ""))


def _with_failures(
    folder: Path, total: int, places: _PlacesByIndex, failures: dict[int, Failure], unfinished: Exception
) -> Iterator[Place | Failure]:
    missing = 0
    kept: list[Failure] = []
    for index in range(total):
        place = places.get(index)
        if place is not None:
            yield place
            continue
        failure = failures.get(index) or Failure(index, None, unfinished, "")
        missing += 1
        if index in failures or missing <= _MOST_UNFINISHED:
            kept.append(failure)
        yield failure
    if missing:
        head = printable(f"{missing:,} of {counted(total, 'item')} in {folder} failed or have not finished:")
        lines = [f"  {failure}" for failure in kept[:_SHOWN]]
        raise TasksFailed("\n".join([head, *lines, "Run the same map again to try only those."]), kept, [])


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
