"""`nw.results`: what the latest run recorded or reused."""

import contextlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._base.arguments import user_path
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import counted, error_line, printable, warn
from ..failures import Failure, TasksFailed
from . import records
from .contents import Contents
from .records import RESULT, Place

# `TasksFailed` lists only so many, since a run that was killed early leaves millions.
_MOST_UNFINISHED = 10_000
_SHOWN = 10


def results(folder: str | os.PathLike[str]) -> Iterator[Any]:
    """Yield the results of the latest `map` with this `resume` folder, in the order of its items.

    It runs nothing and writes nothing, and any one rank may call it. As with `imap`, the place of an item that
    failed or has not finished holds an exception, and `TasksFailed` follows the last. The results are pickles, so
    read only a folder that you trust.
    """
    path = user_path(folder, "nw.results")
    paths = journals_in(path)
    if not paths:
        raise BadValue(printable(f"{path} holds no journal. Give the folder that was passed to resume=."))
    header, _, _ = records.glance(paths[-1])
    if header and header["version"] == 1:
        return _load(path, format_1_order(paths))
    return _load(path, _order(paths[-1]))


def journals_in(folder: Path) -> list[Path]:
    try:
        return records.paths(folder)
    except OSError as error:
        raise BadValue(
            printable(f"Cannot read {folder}: {error.strerror}. Give a map's resume folder.")
        ) from None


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


def _order(path: Path) -> Iterator[Place | Failure]:
    return _with_failures(path.parent, Contents(path))


def _failure(facts: dict[str, Any]) -> Failure:
    """A journal has only the text of the item and of the error."""
    error = NodewiseError(facts["error"])
    if facts.get("trace"):
        error.add_note(printable(facts["trace"], keep="\n"))
    return Failure(facts["index"], facts["item"], error, facts["host"], facts.get("output", ""))


def _with_failures(folder: Path, contents: Contents) -> Iterator[Place | Failure]:
    unfinished = NodewiseError(contents.why_missing)
    total = contents.total
    missing = 0
    kept: list[Failure] = []
    with contextlib.closing(records.JournalReader(folder)) as reader:
        for index, (place, has_failed) in enumerate(contents):
            if place and not has_failed:
                yield place
                continue
            failure = _failure(reader.note(place)) if place else Failure(index, None, unfinished, "")
            missing += 1
            if has_failed or missing <= _MOST_UNFINISHED:
                kept.append(failure)
            yield failure
    if missing:
        head = printable(f"{missing:,} of {counted(total, 'item')} in {folder} failed or have not finished:")
        lines = [f"  {failure}" for failure in kept[:_SHOWN]]
        raise TasksFailed("\n".join([head, *lines, "Run the same map again to try only those."]), kept, [])


def format_1_order(paths: list[Path]) -> Iterator[Place]:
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
