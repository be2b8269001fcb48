"""This run's own journal in the `resume` folder."""

import contextlib
import errno
import heapq
import json
import operator
import os
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count, repeat
from pathlib import Path
from typing import Any

from ..._base import files
from ..._base.errors import BadValue, NodewiseError
from ..._base.own_folders import make_own_folder
from ..._base.sockets import host_name, lost_after
from ..._base.text import clip, error_line, label, printable, warn
from ..._schedulers.slurm import owner
from ..._stopping.requeue import note_progress
from ..failures import Failure
from ..statistics import PoolStatistics, Statistics
from . import live_run, records
from .recorded import Recorded
from .records import CHANGED, FAILURE, NODE, PROGRESS, REUSED, SLOW, TASK, TASK_FIELDS, WORKING, Place, note
from .tracking import PATHLESS, Tracker

_LISTED = 20  # of the slowest tasks, and of the largest
_MOST_RUNNING = 50
_LONGEST_ITEM, _LONGEST_OUTPUT = 100_000, 8000
_REUSED_AT_ONCE = 1000
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM


class _Whole(reprlib.Repr):
    """Spells out one item, and stops looking into it once the text is long enough."""

    def __init__(self) -> None:
        super().__init__()
        vars(self).update({name: _LONGEST_ITEM for name in vars(self) if name.startswith("max")}, maxlevel=12)
        self._room = _LONGEST_ITEM

    def repr1(self, x: Any, level: int) -> str:
        if self._room <= 0:
            return "..."
        room = self._room
        text = super().repr1(x[:room] if type(x) in (bytes, bytearray) else x, level)
        self._room = room - len(text)
        return text


class _Highest:
    """The tasks with the highest values of one of two measures: seconds, or peak memory."""

    def __init__(self, name: Callable[[Any], str]) -> None:
        self._name = name
        # Each task's value of this measure, its index, item and host, and its value of the other measure.
        self.tasks: list[tuple[float, int, str, str, float]] = []
        self.changed = False

    def offer(self, values: Sequence[float], others: Sequence[float], entries: list[Any], host: str) -> None:
        least = self.tasks[0][0] if len(self.tasks) == _LISTED else 0
        if max(values) <= least:
            return
        higher = compress(count(), map(operator.gt, values, repeat(least)))
        for at in heapq.nlargest(_LISTED, higher, key=values.__getitem__):
            push = heapq.heappushpop if len(self.tasks) == _LISTED else heapq.heappush
            push(self.tasks, (values[at], entries[at][0], self._name(entries[at][1]), host, others[at]))
        self.changed = True


class Journal:
    """Reads the earlier runs, and `begin` claims the folder. After that, one thread at a time writes."""

    def __init__(self, folder: Path, tracker: Tracker, on_change: str | None, statistics: Statistics) -> None:
        def waiting(who: str) -> None:
            warn(printable(f"waiting up to {lost_after():g} s to see whether {who} still uses {folder}."))

        self._folder, self._tracker, self._statistics = folder, tracker, statistics
        try:
            if not folder.is_dir():
                make_own_folder(folder)
            paths = records.paths(folder)
        except OSError as error:
            raise self._unusable(error) from None
        if paths and (who := live_run.live_owner(paths[-1], lost_after(), waiting)):
            raise NodewiseError(
                printable(f"{folder} is in use by a run that is still going ({who}). ")
                + "Wait for it or end it, or resume in another folder."
            )
        self.recorded = Recorded(folder, paths, tracker, on_change)
        self.resumed = bool(self.recorded.places)
        self.read_only: BadValue | None = None  # to raise if there is anything to run
        self._run = records.number(paths[-1]) + 1 if paths else 1
        self._successor = records.path_of(folder, self._run + 1)
        self._notes: list[bytes] = []
        self._reused: deque[bytes] = deque()
        self._pools = self._set_aside = 0
        self._beaten = self._listed = -live_run.BEAT_SECONDS
        self._running: set[tuple[int | None, str]] = set()
        self._slowest, self._largest = _Highest(self._name), _Highest(self._name)
        self._host = host_name()

    def _name(self, item: Any) -> str:
        return self._tracker.redacted_item(label(item))

    def _unusable(self, error: OSError) -> BadValue:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        return BadValue(
            printable(f"Cannot keep a journal in {self._folder}: {reason}. ")
            + "Give resume a folder that you can write to."
        )

    def begin(self) -> bool:
        """False if another run was quicker."""
        tracker = self._tracker
        header = {"function": tracker.describe(), "fingerprint": tracker.fingerprint, "owner": owner.me()}
        began = time.time() - self._statistics.now
        try:
            self._writer = records.Writer(
                records.path_of(self._folder, self._run), {**header, "began": began}
            )
        except FileExistsError:
            time.sleep(0.05)
            return False
        except OSError as error:
            self.read_only = self._unusable(error)
            if error.errno in _READ_ONLY and self.resumed:
                return True
            raise self.read_only from None
        self._identity = self._writer.path.resolve()
        live_run.begin(self._identity)
        return True

    def reuse(self, index: int, place: Place) -> None:
        """Note where an earlier run has this item's result. Any thread may call it."""
        self._reused.append(
            records.REUSED_FIELDS.pack(index, records.run_of(place), records.offset_of(place))
        )

    def record(
        self, pool: PoolStatistics, entries: list[Any], outcomes: list[Any], results: list[Any]
    ) -> None:
        """Write down these successes. The lists are parallel, and there is no loop here for plain numbers."""
        if not entries:
            return
        # Not zip(*entries): its iterator for each task would keep the garbage collector busy.
        indexes, items, keys = (list(map(operator.itemgetter(n), entries)) for n in range(3))
        workers, starts, seconds, pickles, peaks = (
            list(map(operator.itemgetter(n), outcomes)) for n in range(2, 7)
        )
        sizes: list[Iterable[int]] = [repeat(0), repeat(0)]
        tails: Iterable[bytes] = pickles
        if not {*map(type, items), *map(type, results)} <= PATHLESS or max(map(len, keys)) > 16:
            aliases = [key[16:] for key in keys]
            details = list(map(self._details, items, results, repeat(pool.slots.host != self._host)))
            sizes = [map(len, aliases), map(len, details)]
            tails = map(b"".join, zip(aliases, details, pickles, strict=True))
        when = map(pool.offset.__add__, starts), seconds
        heads = map(
            TASK_FIELDS.pack, repeat(TASK), keys, *when, repeat(pool.number), workers, indexes, peaks, *sizes
        )
        self._note_rewritten()
        self._write(list(map(operator.add, heads, tails)))
        note_progress()
        self._slowest.offer(seconds, peaks, entries, pool.slots.host)
        self._largest.offer(peaks, seconds, entries, pool.slots.host)

    def _details(self, item: Any, result: Any, from_afar: bool) -> bytes:
        found = self._tracker.inputs(item), self._tracker.outputs(item, result, from_afar)
        return json.dumps(found).encode() if any(found) else b""

    def add_failure(
        self,
        key: bytes,
        failure: Failure,
        pool: PoolStatistics | None,
        where: tuple[int, float, float],
        peak: int = 0,
    ) -> None:
        """Written with the next results. `where` is the worker, the start and the seconds."""
        facts = {
            "key": key[:16].hex(),
            "index": failure.index,
            "item": self._tracker.redacted_item(_in_full(failure.item)),
            "host": failure.host,
        }
        # Text is cut only after its secrets are out, since half of one would not be recognised.
        redacted = self._tracker.redacted
        facts["error"] = clip(redacted(error_line(failure.error)), 2000)
        facts["trace"] = clip(redacted(failure.trace), 8000)
        facts |= {
            "output": redacted(self._tracker.output_of(failure))[-_LONGEST_OUTPUT:],
            "peak_memory": peak,
        }
        facts |= {"node": pool and pool.number, "worker": where[0], "start": where[1], "seconds": where[2]}
        self._notes.append(note(FAILURE, facts))

    def beat(self) -> None:
        """Call this often. It writes what is waiting, and once a second how the run is going."""
        if self._statistics.now < self._beaten + live_run.BEAT_SECONDS:
            return self._write([])
        self._beaten = self._statistics.now
        self._note_running()
        self._write(self._progress(None))
        if self._successor.name in files.names_in(self._folder):
            raise NodewiseError(
                f"Another run has taken over {self._folder}, because this one seemed to have ended. "
                "This one has stopped, and what it recorded is intact."
            )

    def close(self, end: str) -> None:
        try:
            with contextlib.closing(self._writer):
                self._note_rewritten(last=True)
                self._write([self._writer.header, *self._progress(end)])
        finally:
            live_run.end(self._identity)

    def _write(self, bodies: list[bytes]) -> None:
        notes, self._notes = self._notes, []
        if len(self._statistics.pools) > self._pools:
            notes[:0] = map(_node, list(self._statistics.pools.values())[self._pools :])
            self._pools = len(self._statistics.pools)
        while waiting := min(len(self._reused), _REUSED_AT_ONCE):
            notes.append(b"".join([bytes([REUSED]), *(self._reused.popleft() for _ in range(waiting))]))
        if notes or bodies:
            self._writer.append(notes + bodies)

    def _note_rewritten(self, last: bool = False) -> None:
        if names := self._tracker.rewritten(last):
            self._notes.append(note(CHANGED, {"files": names}))

    def _note_running(self) -> None:
        """Less often as the run goes on, or these notes would outweigh the results."""
        now = self._statistics.now
        if now < self._listed + min(30, now / 100):
            return
        tasks = heapq.nlargest(_MOST_RUNNING, self._statistics.running_tasks(), key=lambda task: task.seconds)
        if (running := {(task.index, task.host) for task in tasks}) != self._running:
            self._running, self._listed = running, now
            rows = [
                (round(now - task.seconds, 3), task.index, self._name(task.item), task.host) for task in tasks
            ]
            self._notes.append(note(WORKING, {"tasks": rows}))

    def _progress(self, end: str | None) -> list[bytes]:
        statistics, bodies = self._statistics, []
        if self._slowest.changed or self._largest.changed:
            self._slowest.changed = self._largest.changed = False
            bodies.append(note(SLOW, {"tasks": self._slowest.tasks, "largest": self._largest.tasks}))
        if len(aside := [pool for pool in statistics.pools.values() if pool.set_aside]) != self._set_aside:
            self._set_aside = len(aside)
            bodies += map(_node, aside)
        facts = {"at": round(statistics.now, 3), "total": statistics.total, "skipped": statistics.skipped}
        return [*bodies, note(PROGRESS, {**facts, "running": statistics.running, "end": end})]


def _node(pool: PoolStatistics) -> bytes:
    facts = {"node": pool.number, "host": pool.slots.host, "workers": pool.slots.size}
    return note(NODE, facts | {"threads": pool.slots.threads, "set_aside": pool.set_aside})


def _in_full(item: object) -> str:
    try:
        return clip(
            os.fsdecode(item) if isinstance(item, str | os.PathLike) else _Whole().repr(item), _LONGEST_ITEM
        )
    except Exception:
        return label(item)
