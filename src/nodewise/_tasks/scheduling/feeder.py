"""A map, in its caller's thread: reads items as they are needed, and gives back results in order."""

import atexit
import contextlib
import functools
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import counted
from ..._stopping import signals
from ..._watch.progress import paused
from ..failures import Failure, Stopped, TasksFailed, tasks_failed
from ..fingerprint.reach import add_executors_setup, track
from ..journal import succession
from ..journal.resume import Journal
from ..options import Options
from ..statistics import Statistics
from .entries import Entries, Entry, Result
from .scheduler import Scheduler, Start
from .sources import BackgroundReader, is_tied_to_thread, iterate
from .task_run import RunPhase, TaskRun

# A map runs on an executor's scheduler, or on one of its own whose engine is started like this.
Where = Scheduler | Start

# While `imap` waits for one slow item, this much may finish behind it.
_AHEAD_ITEMS = 100_000
_AHEAD_BYTES = 256 << 20
# Unfinished items may hold this many bytes. Only the large ones are counted, to spare the quick ones the cost.
_UNFINISHED_BYTES = 64 << 20
_LARGE = 2000
# A recorded result needs no worker, so a turn takes this many bytes of those on top of the items that it wants.
_REUSED_BYTES = 1 << 20
_REUSED_OVERHEAD = 1024  # Each counts for this much more than its size.
_TURN = 0.01  # The seconds of reading items, or of giving results, before the other has its turn.
_BLOCKED = 0.3  # After a source has given nothing for this long, a batch does not wait to be filled.
_LONGEST_RANGE = 1_000_000  # `imap` treats a range as a list, up to this length.


def collect(options: Options, items: Iterable[Any], where: Where) -> list[Any]:
    items = list(iterate(items))
    if not items:
        return []
    return _Feeder(options, items, len(items)).all_results(where, items)


def stream(options: Options, items: Iterable[Any], where: Where) -> Generator[Any, None, None]:
    total = None
    with swallow(TypeError, OverflowError, NotImplementedError):  # A stream or a huge range has no length.
        total = len(items)  # type: ignore[arg-type]
    is_short_range = type(items) is range and total is not None and 0 < total <= _LONGEST_RANGE
    # With all items at hand, `on_change` can decide before anything runs, and a bad size is refused.
    if (options.resume or options.size_functions) and (type(items) in (list, tuple) or is_short_range):
        return _Feeder(options, list(items), total).in_order(where)
    return _Feeder(options, iterate(items), total).in_order(where)


class _ResultBuffer:
    """The `Sink` of a map, which holds results until the caller takes them."""

    def __init__(self) -> None:
        self.results: dict[int, Any] = {}
        self.is_bounded = False  # Only then are the results' sizes kept.
        self._sizes: dict[int, int] = {}
        self.failures: list[Failure] = []
        # Each of these sums is changed by one thread only: the scheduler's, and the caller's.
        self._bytes_delivered = 0
        self._bytes_taken = 0

    @property
    def size(self) -> int:
        return self._bytes_delivered - self._bytes_taken

    def deliver(self, indexes: list[int], results: list[Any], sizes: list[int]) -> None:
        if self.is_bounded:
            self._bytes_delivered += sum(sizes)
            self._sizes.update(zip(indexes, sizes, strict=True))
        self.results.update(zip(indexes, results, strict=True))

    def deliver_failure(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.results[failure.index] = failure

    def put_recorded(self, index: int, recorded: Result) -> None:
        result, size = recorded
        if self.is_bounded:
            self._bytes_taken -= size
            self._sizes[index] = size
        self.results[index] = result

    def take(self, index: int) -> Any:
        self._bytes_taken += self._sizes.pop(index, 0)
        return self.results.pop(index)


class _Feeder:
    # These four exist once `_running` has been entered.
    _entries: Entries
    _source: Iterator[Entry]
    _run: TaskRun
    _scheduler: Scheduler

    def __init__(self, options: Options, items: list[Any] | Iterator[Any], total: int | None) -> None:
        self._options = options
        self._items = items
        # Both take the program as it is at the call, though `imap` may be read much later.
        self._work = options.work(items if isinstance(items, list) else ())
        self._tracker = options.tracker or track(
            options.fn, options.setup, options.version, bool(options.resume)
        )
        if options.executors_setup and options.resume and options.version is None:
            add_executors_setup(self._tracker, options.executors_setup)
        self._items_per_task = options.batch_size or 1
        self._statistics = Statistics(total)
        self._buffer = _ResultBuffer()
        self._may_block = total is None and not is_tied_to_thread(items)
        self._reader: BackgroundReader | None = None
        self._journal: Journal | None = None
        self._read = 0  # How many items have been read.
        self._given = 0  # How many results have been yielded.
        self._large: dict[int, int] = {}  # The size of each large item that may be unfinished.
        self._last_read = 0.0
        self._are_plain = False
        self._is_exhausted = False
        self._source_error: BaseException | None = None

    def all_results(self, where: Where, items: list[Any]) -> list[Any]:
        try:
            with self._running(where) as run:
                recorded = self._entries.all_recorded()
                if recorded:
                    self._source = iter(())
                    self._read = len(recorded)
                while True:
                    run.news.clear()
                    if run.phase is RunPhase.ENDED:
                        break
                    if not self._feed(self._wanted()):
                        run.news.wait(0.2)
        except TasksFailed as failed:
            not_run = NodewiseError("it was not run, because the run stopped early.")
            for index, item in enumerate(items):
                if index in self._buffer.results:
                    failed.results.append(self._buffer.take(index))
                else:
                    failed.results.append(Failure(index, item, not_run, ""))
            raise
        if recorded:
            return recorded
        return list(map(self._buffer.results.__getitem__, range(len(items))))

    def in_order(self, where: Where) -> Generator[Any, None, None]:
        buffer = self._buffer
        buffer.is_bounded = True
        with self._running(where) as run:
            while not (run.no_more and self._given == self._read) and not run.stopped:
                run.news.clear()
                # This is read first, so that no result can arrive between our last look and the end.
                had_ended = run.phase is RunPhase.ENDED
                given_before = self._given
                has_fed = not had_ended and self._feed(self._room())
                deadline = time.monotonic() + _TURN
                while self._given in buffer.results:
                    self._given += 1
                    yield buffer.take(self._given - 1)
                    if time.monotonic() > deadline:
                        break
                if has_fed or self._given > given_before:
                    continue
                if had_ended:
                    return
                if self._reader_is_idle() or time.monotonic() > self._last_read + _BLOCKED:
                    run.flush(if_first_is=self._given)  # Nothing more may be read until that item is done.
                run.news.wait(0.2)

    @contextlib.contextmanager
    def _running(self, where: Where) -> Iterator[TaskRun]:
        """At the end of the block, raises whatever went wrong."""
        entries = self._entries = Entries(self._options, self._items, self._statistics, self._work)
        with signals.listening(), paused, contextlib.ExitStack() as cleanup:
            journal = self._journal = self._open_journal(entries, cleanup)
            self._source = iter(entries)
            is_read_only = bool(journal and journal.read_only)
            self._are_plain = not self._options.batch_size and not is_read_only and entries.are_plain()
            writable = None if is_read_only else journal
            if writable:
                self._list_items(writable)
                where = self._with_lasting_jobs(where, writable, cleanup)
            run = self._run = TaskRun(self._work, self._options, self._statistics, writable, self._buffer)
            run.tasks_go_on = entries.ends_with_key
            if isinstance(where, Scheduler):
                where.add(run)
                self._scheduler = where
            else:
                self._scheduler = Scheduler(where, run)
            atexit.register(run.close)  # This is for an `imap` that is never read to its end.
            cleanup.callback(atexit.unregister, run.close)
            cleanup.callback(run.close)
            if self._may_block:
                self._reader = cleanup.enter_context(contextlib.closing(BackgroundReader(run.news)))
            yield run
        self._raise_what_went_wrong()

    def _list_items(self, journal: Journal) -> None:
        def noted(entry: Entry) -> Entry:
            index, item, _, _ = entry
            journal.note_item(index, item)
            return entry

        if isinstance(self._items, list):
            journal.list_items(self._items, self._entries.keys)
        else:
            self._source = map(noted, self._source)

    def _with_lasting_jobs(self, where: Where, journal: Journal, cleanup: contextlib.ExitStack) -> Where:
        engine = self._options.engine
        job = succession.driving_job(engine, journal.folder)
        if not job or isinstance(where, Scheduler):
            return where
        ours = cleanup.enter_context(succession.succeeding(job, engine, self._work, journal))
        if not ours:
            return where
        self._entries.ends_with_key = True
        self._are_plain = False
        return functools.partial(where, succession=ours)  # type: ignore[call-arg]

    def _open_journal(self, entries: Entries, cleanup: contextlib.ExitStack) -> Journal | None:
        options = self._options
        if not options.folder:
            return None
        while True:  # Another run may begin in the folder between our reading it and our claim.
            journal = Journal(
                options.folder, self._tracker, options.on_change, self._statistics, options.rules
            )
            cleanup.callback(journal.recorded.reader.close)
            entries.look_up(journal)
            if journal.begin():
                entries.use(journal)
                return journal

    def _raise_what_went_wrong(self) -> None:
        run = self._run
        if run.stopped or signals.signalled():
            kept = (
                "Finished work is recorded" if self._journal else "With resume=, finished work would be kept"
            )
            raise Stopped(f"A stop signal ended the run after {self._statistics.settled:,} tasks. {kept}.")
        error = run.error or self._source_error
        if error:
            raise error
        if self._journal:
            self._journal.recorded.changes.decide()
        failures = self._buffer.failures
        if not failures:
            return
        total = self._statistics.total or self._read
        halt = self._options.halt
        if run.gave_up and halt and len(failures) >= halt:
            failed = tasks_failed(failures, total, False, self._options.resume)
            failed.args = (f"Halted after {counted(halt, 'failure')}. {failed}",)
            raise failed
        raise tasks_failed(failures, total, run.gave_up, self._options.resume)

    def _wanted(self) -> int:
        """How many more items would keep the workers busy."""
        return self._scheduler.wanted_by(self._run) * self._items_per_task

    def _room(self) -> int:
        """As `_wanted`, but within the bounds on how far `imap` may get ahead of its consumer."""
        if self._given == self._read:
            return self._wanted()
        if self._buffer.size > _AHEAD_BYTES:
            return 0
        ahead = 2 * self._scheduler.demand * self._items_per_task  # This is enough for a slow consumer.
        if self._given not in self._buffer.results:
            ahead += _AHEAD_ITEMS
        return min(self._wanted(), ahead - (self._read - self._given))

    def _feed(self, most: int) -> bool:
        """Read up to `most` items, for one turn. Says whether anything came of it."""
        run = self._run
        if run.no_more:
            return False
        read_before = self._read
        if most > 0 and self._reader_is_idle() and not self._is_exhausted:
            if self._reader:
                self._reader.read(self._turn(most, *self._room_for_large()), 5 * _TURN)
            elif self._are_plain:
                self._hand_over_plain(most)
            else:
                self._hand_over(self._turn(most, *self._room_for_large()))
        # This is asked before the reader's entries are taken, so that it can add none afterwards.
        is_last = self._reader_is_idle() and self._is_exhausted
        if self._reader:
            self._hand_over(self._reader.take())
        if is_last:
            self._statistics.total = None if self._source_error else self._read
            run.flush()
            run.no_more = True
            run.wake()
        if self._read == read_before:
            return is_last
        self._last_read = time.monotonic()
        return True

    def _reader_is_idle(self) -> bool:
        return not self._reader or self._reader.idle.is_set()

    def _room_for_large(self) -> tuple[int, int]:
        """How many more bytes may be read, and how many more large items the workers need in any case."""
        self._large = {index: size for index, size in self._large.items() if self._run.is_unsettled(index)}
        workers = sum(pool.workers for pool in self._statistics.present())
        space = _UNFINISHED_BYTES - sum(self._large.values())
        needed = (workers + 2) * self._items_per_task - len(self._large)
        return space, needed

    def _turn(self, most: int, space: int, needed: int) -> Iterator[Entry]:
        """The next entries, until there are `most`, the turn's time is up, or large items fill their room."""
        if space <= 0 and needed <= 0:
            return
        clock = time.monotonic
        deadline = clock() + _TURN
        reusable = _REUSED_BYTES
        try:
            for entry in self._source:
                yield entry
                _, _, _, content = entry
                most -= 1
                if isinstance(content, bytes):
                    if len(content) > _LARGE:
                        space -= len(content)
                        needed -= 1
                elif isinstance(content, tuple):
                    _, size = content
                    reusable -= size + _REUSED_OVERHEAD
                    if reusable >= 0:
                        most += 1
                if not most or clock() > deadline or (space <= 0 and needed <= 0):
                    return
        except BaseException as error:
            if not isinstance(error, Exception) and not self._reader:
                raise
            self._source_error = error  # It is raised once the items before it are finished.
        self._is_exhausted = True

    def _hand_over_plain(self, most: int) -> None:
        entries = self._entries.plain(self._read, most)
        self._run.submit_all(entries)
        self._read += len(entries)
        self._is_exhausted = self._read == self._statistics.total
        self._scheduler.wake_if_short()

    def _hand_over(self, entries: Iterable[Entry]) -> None:
        """Give each entry to the run, or straight to the caller if its result is recorded."""
        run = self._run
        read_only = self._journal.read_only if self._journal else None
        failed_in = self._journal if self._journal and self._journal.setbacks.failures else None
        for index, item, key, content in entries:
            self._read = index + 1
            if isinstance(content, tuple):
                self._buffer.put_recorded(index, content)
            elif read_only:
                raise read_only
            elif failed_in and (error := failed_in.earlier_failure(key)):
                run.refuse((index, item, key, b""), error)
            elif isinstance(content, bytes):
                if len(content) > _LARGE:
                    self._large[index] = len(content)
                run.submit((index, item, key, content))
                if len(run.queue) == 1:
                    self._scheduler.wake_if_short()
            else:
                run.refuse((index, item, key, b""), content)
