"""How far the maps of a job are, for `nodewise jobs` and `nodewise status`. Each process has a note of its own."""

import os
import re
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from .._base import files
from .._base.debug import swallow
from .._base.exit_hooks import per_process
from .._base.variables import text
from . import contents, record

_LARGEST_NOTE = 1024  # bytes
_NAME = re.compile(r"tasks(?:-(\d+)-\w+)?")  # The number is that of the job's requeues.


class TaskCount(NamedTuple):
    done: int
    total: int | None  # None while a stream of items has not ended
    maps: int = 1


@dataclass
class _OwnSums:
    done: int = 0
    total: int = 0  # of the maps that know theirs
    without_total: int = 0
    maps: int = 0
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    lock: Any = field(default_factory=threading.Lock)

    def add(self, count: TaskCount, sign: int) -> None:
        self.done += sign * count.done
        self.total += sign * (count.total or 0)
        self.without_total += sign * (count.total is None)
        self.maps += sign * count.maps


_sums = per_process(_OwnSums())


def note_as(writer: str) -> None:
    """For a process that counts again what an earlier one of this name has counted."""
    _sums.token = writer


class MapCounter:
    """One map's part in the sums. A run that has had no task, such as an idle executor's own, is no map."""

    def __init__(self) -> None:
        self._last = TaskCount(0, 0, maps=0)

    def note(self, done: int, total: int | None) -> None:
        if not done and not total:
            return
        with _sums.lock, swallow(OSError):
            _sums.add(self._last, -1)
            self._last = TaskCount(done, total)
            _sums.add(self._last, 1)
            folder = record.own_folder()
            if folder:
                whole = TaskCount(_sums.done, None if _sums.without_total else _sums.total, _sums.maps)
                # A restarted rank counts its maps again, so it replaces the note of the one before it.
                writer = text(os.environ, "NODEWISE_RUN_ID") or _sums.token
                contents.make(folder)
                files.replace(folder / f"tasks-{record.requeues()}-{writer}", msgspec.json.encode(whole))


def read(job: str) -> TaskCount | None:
    """A requeued job counts its maps again, so only the latest notes are added up."""
    folder = record.folder(job)
    if not folder:
        return None
    by_requeue: dict[int, list[TaskCount]] = {}
    for name in files.names_in(folder):
        found = _NAME.fullmatch(name)
        if found:
            with swallow(OSError, msgspec.DecodeError, RecursionError):
                count = msgspec.json.decode(files.read_start(folder / name, _LARGEST_NOTE), type=TaskCount)
                by_requeue.setdefault(int(found[1] or 0), []).append(count)
    if not by_requeue:
        return None
    counts = by_requeue[max(by_requeue)]
    totals = [count.total for count in counts if count.total is not None]
    total = sum(totals) if len(totals) == len(counts) else None
    return TaskCount(sum(count.done for count in counts), total, sum(count.maps for count in counts))
