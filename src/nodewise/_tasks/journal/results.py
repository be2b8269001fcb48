"""`nw.results`: what the latest run recorded or reused."""

import os
import pickle
from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..._base.arguments import user_path
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import counted, error_line, printable, warn
from . import records
from .records import DAMAGE, PROGRESS, RESULT, RESULT_FIELDS, REUSED, REUSED_FIELDS, TASK, TASK_FIELDS, Place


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
    header = records.glance(paths[-1])[0]
    return _load(path, _format_1_order(paths) if header and header["version"] == 1 else _order(paths[-1]))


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


def _order(path: Path) -> Iterator[Place]:
    runs, offsets, total, damaged = array("I"), array("Q"), 0, False

    distant: dict[int, Place] = {}  # so that no index, however large, sizes the arrays
    longest = path.stat().st_size // REUSED_FIELDS.size

    def put(index: int, run: int, offset: int) -> None:
        if index > longest:
            distant[index] = records.place(run, offset)
            return
        if index >= len(runs):
            for column in runs, offsets:
                column.extend(bytes(index + 1 - len(column)))
        runs[index], offsets[index] = run, offset

    number = records.number(path)
    for kind, offset, body in records.read(path):
        if kind == TASK:
            put(TASK_FIELDS.unpack_from(body)[6], number, offset)
        elif kind == REUSED and len(body) % REUSED_FIELDS.size == 1:
            for index, run, at in REUSED_FIELDS.iter_unpack(body[1:]):
                put(index, run, at)
        elif kind == PROGRESS:
            total = records.facts(body)["total"] or 0
        damaged |= kind == DAMAGE
    total = max(total, len(offsets), max(distant, default=-1) + 1)
    if missing := total - len(offsets) + offsets.count(0) - len(distant):
        why = (
            "failed, have not finished or lie in a damaged part" if damaged else "failed or have not finished"
        )
        warn(printable(f"{missing:,} of {counted(total, 'item')} in {path.parent} {why}, and are left out."))
    near = (records.place(run, offset) for run, offset in zip(runs, offsets, strict=True) if offset)
    return chain(near, (distant[index] for index in sorted(distant)))


def _format_1_order(paths: list[Path]) -> Iterator[Place]:
    warn(
        printable(f"{paths[0].parent} was written by nodewise 0.1, which kept no order of items. ")
        + "All its results come in the order in which their tasks started. For the items' order, run the map "
        "once more: it repeats nothing."
    )
    found = {
        body[1:17]: (records.number(path), RESULT_FIELDS.unpack_from(body)[2], offset)
        for path in paths
        for kind, offset, body in records.read(path)
        if kind == RESULT
    }
    return (records.place(run, offset) for run, _, offset in sorted(found.values()))
