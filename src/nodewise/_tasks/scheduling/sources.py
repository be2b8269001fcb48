"""Reads a run's items, also from a source that may block."""

import contextvars
import gc
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from ..._base.errors import BadValue
from ..._base.text import label, printable

# How far the objects that a source refers to are searched for a connection to SQLite.
_DEEPEST = 5
_WIDEST = 10_000


def iterate(items: Iterable[Any]) -> Iterator[Any]:
    # A library's table may have columns and still give its rows, as a database's result or a dataset does.
    kind = type(items)
    is_frame = hasattr(kind, "__dataframe__") or kind.__name__ in ("DataFrame", "LazyFrame", "RecordBatch")
    if is_frame or (hasattr(kind, "columns") and hasattr(kind, "shape")):
        raise BadValue(
            f"items is a {kind.__name__}, and going through a data frame gives its columns, not its rows. For the "
            'rows, give frame.to_dict("records") or the like. If you mean the columns, give a list of them.'
        )
    try:
        return iter(items)
    except TypeError:
        raise BadValue(f"items={printable(label(items))} is not iterable. Give a list, say.") from None


def is_tied_to_thread(source: object) -> bool:
    """Whether it may read from SQLite, whose connections work only in the thread that made them."""
    sqlite = sys.modules.get("sqlite3")
    if sqlite is None:
        return False
    level = [source]
    for _ in range(_DEEPEST):
        if not {sqlite.Connection, sqlite.Cursor}.isdisjoint(map(type, level)):
            return True
        # Classes and modules are not looked into, since they lead to everything.
        holders = [part for part in level[:_WIDEST] if not issubclass(type(part), type | ModuleType)]
        level = gc.get_referents(*holders)
    return False


class BackgroundReader:
    """Reads in a thread, because a source may wait for something that the consumer of the results does."""

    def __init__(self, news: threading.Event) -> None:
        self._ready: deque[Any] = deque()
        self.idle = threading.Event()
        self.idle.set()
        self._news = news
        self._asked = threading.Semaphore(0)
        self._turn: Iterator[Any] | None = None
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._main], name="nodewise-items", daemon=True).start()

    def read(self, turn: Iterator[Any], patience: float) -> None:
        """Unless the source blocks, it has had its turn on return, and so never runs beside the consumer."""
        self.idle.clear()
        self._turn = turn
        self._asked.release()
        self.idle.wait(patience)

    def take(self) -> Iterator[Any]:
        """What it has read since the last call."""
        while self._ready:
            yield self._ready.popleft()

    def close(self) -> None:
        self._turn = None
        self._asked.release()

    def _main(self) -> None:
        while True:
            self._asked.acquire()
            turn = self._turn
            if turn is None:
                return
            for entry in turn:
                self._ready.append(entry)
                if not self._turn:
                    return
                if len(self._ready) == 1:
                    self._news.set()
            self.idle.set()
            self._news.set()
