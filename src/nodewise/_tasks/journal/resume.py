"""This run's own journal in the `resume` folder."""

import contextlib
import errno
import operator
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError
from ..._base.own_folders import make_own_folder
from ..._base.sockets import host_name, lost_after
from ..._base.text import printable, warn
from ..._lease import owner
from ..._stopping.requeue import note_progress
from ..failures import Failure
from ..messages import PAYLOAD, PEAK, SECONDS, START, WORKER, Size
from ..statistics import PoolStatistics, Statistics
from . import items as item_lists
from . import live_run, records
from .judging import Rules
from .recorded import Recorded
from .recording import Recorder
from .records import (
    ACCEPTED,
    FAILURE,
    GROWN,
    KEY_SIZE,
    LISTED,
    REUSED,
    TASK,
    TASK_FIELDS,
    TRIED,
    Place,
    note,
)
from .run_notes import RunNotes
from .setbacks import EarlierFailure, Setbacks
from .tracking import Tracker
from .writer import JournalWriter

_REUSED_AT_ONCE = 1000
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM


class Journal:
    """Reads the earlier runs, and `begin` claims the folder. After that, one thread at a time writes."""

    def __init__(
        self,
        folder: Path,
        tracker: Tracker,
        on_change: str | None,
        statistics: Statistics,
        rules: Rules | None = None,
    ) -> None:
        def waiting(who: str) -> None:
            warn(printable(f"waiting up to {lost_after():g} s to see whether {who} still uses {folder}."))

        self.folder = folder
        self._tracker = tracker
        self._statistics = statistics
        try:
            if not folder.is_dir():
                make_own_folder(folder)
            paths = records.paths(folder)
        except OSError as error:
            raise self._unusable(error) from None
        who = live_run.live_owner(paths[-1], lost_after(), waiting) if paths else None
        if who:
            raise NodewiseError(
                printable(f"{folder} is in use by a run that is still going ({who}). ")
                + "Wait for it or end it, or resume in another folder."
            )
        self.recorded = Recorded(folder, paths, tracker, on_change, rules or Rules())
        self._recorder = Recorder(tracker, self.recorded.present, self.recorded.made)
        self.setbacks = Setbacks(folder)
        self.resumed = bool(self.recorded.places)
        self.read_only: BadValue | None = None  # It is raised if there is anything to run.
        self.run = records.number(paths[-1]) + 1 if paths else 1
        self._successor = records.path_of(folder, self.run + 1)
        self._cancel_mark = records.cancel_mark(records.path_of(folder, self.run))
        self._is_cancelled = False
        self._streamed: deque[tuple[int, Any]] = deque()
        self._notes: list[bytes] = []
        self._reused: deque[bytes] = deque()
        self._run_notes = RunNotes(statistics, tracker, self._recorder)
        self._last_beat = -live_run.BEAT_SECONDS
        self._host = host_name()

    def _unusable(self, error: OSError) -> BadValue:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        return BadValue(
            printable(f"Cannot keep a journal in {self.folder}: {reason}. ")
            + "Give resume a folder that you can write to."
        )

    def begin(self) -> bool:
        """False if another run was quicker."""
        tracker = self._tracker
        header: dict[str, Any] = {
            "function": tracker.describe(),
            "fingerprint": tracker.fingerprint,
            "owner": owner.me(),
        }
        working_folder = self.recorded.present.folder
        header |= {"folder": working_folder, "resume": os.path.relpath(self.folder, working_folder)}
        began = time.time() - self._statistics.now
        try:
            self._writer = JournalWriter(records.path_of(self.folder, self.run), {**header, "began": began})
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

    def list_items(self, items: list[Any], keys: list[bytes]) -> None:
        """Store the items, unless an earlier run has the same. Call this before another thread writes."""
        digest = item_lists.digest(keys)
        if digest not in self.recorded.listed:
            for body in item_lists.packed(items, self._tracker):
                self._writer.append([body])
        self._writer.append(
            [note(LISTED, {"items": digest, "run": self.recorded.listed.get(digest, self.run)})]
        )

    def note_item(self, index: int, item: Any) -> None:
        """For each item of a stream, in order. Any thread may call it."""
        self._streamed.append((index, item_lists.stored(item, self._tracker)))

    def reuse(self, index: int, place: Place) -> None:
        """Note where an earlier run has this item's result. Any thread may call it."""
        self._reused.append(
            records.REUSED_FIELDS.pack(index, records.run_of(place), records.offset_of(place))
        )

    def reuse_all(self, places: list[Place]) -> None:
        self._reused.extend(records.reused_entries(places))

    def record(self, pool: PoolStatistics, entries: list[Any], outcomes: list[Any]) -> None:
        """Write down these successes. The lists are parallel, and there is no loop here for plain numbers."""
        if not entries:
            return
        indexes, items, keys = _columns(entries, 0, 1, 2)
        workers, starts, seconds, payloads, peaks = _columns(outcomes, WORKER, START, SECONDS, PAYLOAD, PEAK)
        details, pickles = self._recorder.split(items, payloads, from_afar=pool.host != self._host)
        alias_sizes: Iterable[int] = repeat(0)
        tails = map(operator.add, details, pickles) if any(details) else pickles
        if max(map(len, keys)) > KEY_SIZE:
            aliases = [key[KEY_SIZE:] for key in keys]
            alias_sizes = map(len, aliases)
            tails = map(operator.add, aliases, tails)
        heads = map(
            TASK_FIELDS.pack,
            repeat(TASK),
            keys,
            map(operator.add, starts, repeat(pool.offset)),
            seconds,
            repeat(pool.number),
            workers,
            indexes,
            peaks,
            alias_sizes,
            map(len, details),
        )
        self._write(list(map(operator.add, heads, tails)))
        note_progress()
        self._run_notes.offer(seconds, peaks, indexes, items, pool.host)

    def add_failure(
        self,
        key: bytes,
        failure: Failure,
        pool: PoolStatistics | None,
        where: tuple[int, float, float],
        peak: int = 0,
    ) -> None:
        """Written with the next results. `where` is the worker, the start and the seconds."""
        worker, start, seconds = where
        if isinstance(failure.error, EarlierFailure):
            again = {"index": failure.index, "node": None, "start": start}
            self._notes.append(note(FAILURE, failure.error.facts | again))
            return
        facts = {
            "key": key[:KEY_SIZE].hex(),
            **self._run_notes.failure_facts(failure),
            "peak_memory": peak,
            "node": pool.number if pool else None,
            "worker": worker,
            "start": start,
            "seconds": seconds,
        }
        self._notes.append(note(FAILURE, facts))
        self._run_notes.offer_failure(failure, seconds, peak)

    def earlier_failure(self, key: bytes) -> EarlierFailure | None:
        place = self.setbacks.failures.get(key[:KEY_SIZE])
        if not place:
            return None
        facts = self.recorded.reader.note(place)
        return EarlierFailure(facts["error"], facts)

    def earlier_tries(self, key: bytes) -> list[int]:
        return list(self.setbacks.tries.get(key[:KEY_SIZE], ()))

    def add_tries(self, key: bytes, tries: list[int]) -> None:
        self._notes.append(note(TRIED, {"key": key[:KEY_SIZE].hex(), "tries": tries}))

    def add_growth(self, key: bytes, growth: Size) -> None:
        """This item has outgrown a job. Later runs start it with the memory or the time that it now gets."""
        facts = {"key": key[:KEY_SIZE].hex(), "memory": growth.memory, "seconds": growth.seconds}
        self._notes.append(note(GROWN, facts))
        note_progress()

    def beat(self) -> None:
        """Call this often. It writes what is waiting, and once a second how the run is going."""
        if self._statistics.now < self._last_beat + live_run.BEAT_SECONDS:
            self._write([])
            return
        self._last_beat = self._statistics.now
        self._notes += self._run_notes.running()
        self._write(self._run_notes.progress(None))
        names = files.names_in(self.folder)
        if self._cancel_mark.name in names:
            self._is_cancelled = True
            raise NodewiseError(
                printable(f"The run in {self.folder} was cancelled. What it recorded is intact.")
            )
        if self._successor.name in names:
            raise NodewiseError(
                f"Another run has taken over {self.folder}, because this one seemed to have ended. "
                "This one has stopped, and what it recorded is intact."
            )

    def close(self, end: str) -> None:
        if self._is_cancelled and end != "finished":
            end = "cancelled"
        try:
            with contextlib.closing(self._writer):
                self._write([])
                self._notes += self._recorder.last_notes()
                self._write([self._writer.header, *self._run_notes.progress(end)])
        finally:
            live_run.end(self._identity)
            with swallow(OSError):
                self._cancel_mark.unlink(missing_ok=True)

    def _write(self, bodies: list[bytes]) -> None:
        """Write all that is waiting, and then these records."""
        notes = self._run_notes.new_pools()  # A reader must know a pool before it meets that pool's tasks.
        accepted = self._accepted()  # This comes first, since it may add to the recorder's notes.
        notes += [*self._notes, *self._recorder.notes, *accepted]
        self._recorder.notes.clear()
        self._notes = []
        notes += item_lists.packed_stream(self._streamed)
        while self._reused:
            count = min(len(self._reused), _REUSED_AT_ONCE)
            entries = [self._reused.popleft() for _ in range(count)]
            notes.append(bytes([REUSED]) + b"".join(entries))
        if notes or bodies:
            self._writer.append(notes + bodies)

    def _accepted(self) -> list[bytes]:
        bodies = []
        while self.recorded.accepted:
            key, seconds, sets, own, place = self.recorded.accepted.popleft()
            alias = key[KEY_SIZE:]
            details = self._recorder.accept(sets, own)
            head = TASK_FIELDS.pack(ACCEPTED, key, 0, seconds, 0, 0, 0, 0, len(alias), len(details))
            pointer = records.REUSED_FIELDS.pack(0, records.run_of(place), records.offset_of(place))
            bodies.append(head + alias + details + pointer)
        return bodies


def _columns(rows: Sequence[Any], *columns: int) -> list[list[Any]]:
    """`zip(*rows)` would make an iterator for each task, and so keep the garbage collector busy."""
    return [list(map(operator.itemgetter(column), rows)) for column in columns]
