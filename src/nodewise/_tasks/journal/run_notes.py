"""The notes from which `nodewise status` tells how a run goes: its pools, its progress and its notable tasks."""

import functools
import heapq
import os
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._base.debug import note_swallowed
from ..._base.text import clip, error_line, label, redacted_label
from ..failures import Failure
from ..statistics import Statistics
from . import live_run
from .recording import Recorder
from .records import (
    NODE,
    PROGRESS,
    SLOW,
    WORKING,
    note,
)
from .tracking import Tracker

_LISTED = 20  # This many of the slowest tasks are noted, and as many of the largest.
_MOST_RUNNING = 50
_LONGEST_ITEM = 100_000
_LONGEST_ERROR = 2000
_LONGEST_TRACE = 8000
_LONGEST_OUTPUT = 8000


class _Whole(reprlib.Repr):
    """Spells out one item, and stops looking into it once the text is long enough."""

    def __init__(self) -> None:
        super().__init__()
        for name in list(vars(self)):
            if name.startswith("max"):
                setattr(self, name, _LONGEST_ITEM)
        self.maxlevel = 12
        self._room = _LONGEST_ITEM

    def repr1(self, x: Any, level: int) -> str:
        if self._room <= 0:
            return "..."
        room = self._room
        if type(x) in (bytes, bytearray):
            x = x[:room]
        text = super().repr1(x, level)
        self._room = room - len(text)
        return text


class _Notable(NamedTuple):
    """A task, with its values of two measures: seconds and peak memory."""

    value: float
    index: int  # type: ignore[assignment]
    item: str
    host: str
    other_value: float


class _Highest:
    """The tasks with the highest values of one of the two measures."""

    def __init__(self, name: Callable[[Any], str]) -> None:
        self._name = name
        self.tasks: list[_Notable] = []  # It is a heap, so the lowest comes first.
        self.changed = False

    def offer(
        self, values: list[float], others: list[float], indexes: list[int], items: list[Any], host: str
    ) -> None:
        """The lists are parallel."""
        least = self.tasks[0].value if len(self.tasks) == _LISTED else 0
        if max(values) <= least:
            return
        higher = [at for at, value in enumerate(values) if value > least]
        for at in heapq.nlargest(_LISTED, higher, key=values.__getitem__):
            task = _Notable(values[at], indexes[at], self._name(items[at]), host, others[at])
            if len(self.tasks) == _LISTED:
                heapq.heappushpop(self.tasks, task)
            else:
                heapq.heappush(self.tasks, task)
        self.changed = True


class RunNotes:
    """Makes the bodies of these notes, and remembers what it has said already."""

    def __init__(self, statistics: Statistics, tracker: Tracker, recorder: Recorder) -> None:
        self._statistics = statistics
        self._tracker = tracker
        self._recorder = recorder
        self._noted_pools: dict[int, dict[str, Any]] = {}  # This is the latest note about each.
        self._last_listing = -live_run.BEAT_SECONDS
        self._running: set[tuple[int | None, str]] = set()
        self._slowest = _Highest(self._name)
        self._largest = _Highest(self._name)

    def _name(self, item: Any) -> str:
        return redacted_label(item, self._tracker.redacted_item)

    def offer(
        self, seconds: list[float], peaks: list[float], indexes: list[int], items: list[Any], host: str
    ) -> None:
        """These tasks may be among the slowest or the largest. The lists are parallel."""
        self._slowest.offer(seconds, peaks, indexes, items, host)
        self._largest.offer(peaks, seconds, indexes, items, host)

    def offer_failure(self, failure: Failure, seconds: float, peak: int) -> None:
        self._largest.offer([peak], [seconds], [failure.index], [failure.item], failure.host)

    def failure_facts(self, failure: Failure) -> dict[str, Any]:
        item = _in_full(failure.item)
        redacted = functools.partial(self._tracker.redacted, item=item)
        return {
            "index": failure.index,
            "item": self._tracker.redacted_item(item),
            "host": failure.host,
            # Text is cut only after its secrets are out, since half of one would not be recognised.
            "error": clip(redacted(error_line(failure.error)), _LONGEST_ERROR),
            "trace": clip(redacted(failure.trace), _LONGEST_TRACE),
            "output": redacted(self._tracker.output_of(failure))[-_LONGEST_OUTPUT:],
        }

    def new_pools(self) -> list[bytes]:
        """`_news_of_pools`, but only if a pool has joined. Every write asks, so the usual answer is quick."""
        return self._news_of_pools() if len(self._statistics.pools) > len(self._noted_pools) else []

    def _news_of_pools(self) -> list[bytes]:
        """A note for each pool that is new or has changed."""
        notes = []
        for pool in self._statistics.pools.values():
            facts = {
                "node": pool.number,
                "host": pool.host,
                "workers": pool.workers,
                "threads": pool.threads,
                "cpus": pool.cpus,
                "memory": pool.memory,
                "packs": pool.packs,
                "set_aside": pool.set_aside,
                "joined": pool.joined,
                "left": pool.left,
            }
            if facts != self._noted_pools.get(pool.number):
                self._noted_pools[pool.number] = facts
                notes.append(note(NODE, facts))
        return notes

    def running(self) -> list[bytes]:
        """Less often as the run goes on, or these notes would outweigh the results."""
        now = self._statistics.now
        if now < self._last_listing + min(30, now / 100):
            return []
        tasks = heapq.nlargest(_MOST_RUNNING, self._statistics.running_tasks(), key=lambda task: task.seconds)
        running = {(task.index, task.host) for task in tasks}
        if running == self._running:
            return []
        self._running = running
        self._last_listing = now
        rows = [
            (round(now - task.seconds, 3), task.index, self._name(task.item), task.host) for task in tasks
        ]
        return [note(WORKING, {"tasks": rows})]

    def progress(self, end: str | None) -> list[bytes]:
        statistics = self._statistics
        bodies = self._news_of_pools()
        if self._slowest.changed or self._largest.changed:
            self._slowest.changed = False
            self._largest.changed = False
            bodies.append(note(SLOW, {"tasks": self._slowest.tasks, "largest": self._largest.tasks}))
        facts = {
            "at": round(statistics.now, 3),
            "total": statistics.total,
            "skipped": statistics.skipped,
            "running": statistics.running,
            "partly_watched": self._recorder.partly_watched,
            "unwatched": self._recorder.unwatched,
            "end": end,
        }
        # A result does not say how many threads it had, which matters only where tasks differ.
        if end or any(pool.packs for pool in statistics.pools.values()):
            facts |= {
                "first": statistics.first,
                "last": statistics.last,
                "core_seconds": statistics.core_seconds,
                "memory_seconds": statistics.memory_seconds,
            }
        return [*bodies, note(PROGRESS, facts)]


def _in_full(item: object) -> str:
    try:
        text = os.fsdecode(item) if isinstance(item, str | os.PathLike) else _Whole().repr(item)
    except Exception as error:
        note_swallowed(error)
        return label(item)
    return clip(text, _LONGEST_ITEM)
