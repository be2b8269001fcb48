"""A row for each item of a folder's latest run: `Run.records`, and `nodewise status --csv`."""

import contextlib
import csv
import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ..._base.errors import BadValue, NodewiseError
from ..._base.text import error_line, printable
from ..journal import items, records
from ..journal.contents import Contents
from ..journal.records import ITEMS, NODE, Place
from ..journal.results import format_1_order, journals_in

Row = dict[str, Any]

COLUMNS = "item", "result", "error", "seconds", "peak_memory", "host"
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # The last four are their full-width forms.


def _load(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise NodewiseError(
            printable(f"Cannot load a result: {error_line(error).rstrip('.')}. ")
            + "If it holds one of a script's own classes, define that here too."
        ) from error


def rows(folder: Path, load: Callable[[bytes], Any] = _load) -> Iterator[Row]:
    paths = journals_in(folder)
    if not paths:
        return

    @functools.cache
    def hosts(run: int) -> dict[int, str]:
        notes = (
            records.facts(body)
            for kind, _, body in records.read(records.path_of(folder, run))
            if kind == NODE
        )
        return {note["node"]: note["host"] for note in notes}

    def of_result(item: Any, place: Place) -> Row:
        try:  # An earlier run's journal may have been damaged or deleted since its result was reused.
            pickled = reader.result(place)
        except (NodewiseError, OSError) as error:
            return _row(item, None, f"its result is lost: {error}", None, None, None)
        head = reader.head(place)
        host = hosts(records.run_of(place)).get(head.node)
        return _row(item, load(pickled), None, head.seconds, head.peak_memory, host)

    with contextlib.closing(records.JournalReader(folder)) as reader:
        header, _, _ = records.glance(paths[-1])
        if header and header["version"] == 1:
            yield from (of_result(None, place) for place in format_1_order(paths))
            return
        contents = Contents(paths[-1])
        listed = _items(records.path_of(folder, contents.items_in))
        for (place, has_failed), item in zip(contents, listed, strict=False):
            if not place:
                yield _row(item, None, contents.why_missing, None, None, None)
            elif has_failed:
                failure = reader.note(place)
                measures = failure["seconds"], failure["peak_memory"], failure["host"] or None
                yield _row(failure["item"] if item is None else item, None, failure["error"], *measures)
            else:
                yield of_result(item, place)


def _row(*values: Any) -> Row:
    return dict(zip(COLUMNS, values, strict=True))


def _items(path: Path) -> Iterator[Any]:
    """It has no end. An item that is not stored, as in a journal of format 2 or a damaged one, is None."""
    count = 0
    for kind, _, body in records.read(path) if path.exists() else ():
        if kind == ITEMS:
            for index, item in items.unpacked(body):
                yield from [None] * (index - count)
                yield item
                count = index + 1
    while True:
        yield None


def write_csv(folder: Path, file: IO[str]) -> None:
    if any(path.stat().st_uid != os.geteuid() for path in journals_in(folder)):
        raise BadValue(
            printable(
                f"{folder} has another user's results. Those are pickles, and loading one can run code. "
            )
            + "If you trust them, use nw.Run(folder).records()."
        )
    cell = functools.partial(_cell, for_terminal=file.isatty())
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    for row in rows(folder, _load_or_say_why):
        if row["seconds"] is not None:
            row["seconds"] = round(row["seconds"], 6)
        writer.writerow(map(cell, row.values()))


class _StandIn:
    """Shows what an object of a script's own class holds."""

    _given: tuple[Any, ...]

    def __new__(cls, *given: Any) -> "_StandIn":
        self = super().__new__(cls)
        self._given = given
        return self

    def __repr__(self) -> str:
        named = [f"{name}={value!r}" for name, value in vars(self).items() if name != "_given"]
        return f"{type(self).__name__}({', '.join([*map(repr, self._given), *named])})"


class _WithoutScript(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pkgutil", "resolve_name"):  # A worker names the script's classes so.
            return lambda whole: self.find_class(*whole.split(":"))
        return type(name, (_StandIn,), {}) if module == "__main__" else super().find_class(module, name)


def _load_or_say_why(data: bytes) -> Any:
    try:
        return _WithoutScript(io.BytesIO(data)).load() if b"__main__" in data else pickle.loads(data)
    except Exception as error:
        return f"<cannot be loaded here: {error_line(error)}>"


def _cell(value: Any, for_terminal: bool) -> Any:
    """A spreadsheet would run text that begins like a formula, so that gets an apostrophe."""
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, bytes):  # It may be what a command has printed.
        value = value.decode(errors="backslashreplace").removesuffix("\n")
    if type(value).__module__ == "numpy" and not getattr(value, "shape", True) and value.dtype.kind in "biuf":
        return value.item()
    text = str(value).encode(errors="backslashreplace").decode()
    if for_terminal or "\0" in text:
        text = printable(text, keep="\n")
    if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_SIGNS):
        return f"'{text}"
    return text
