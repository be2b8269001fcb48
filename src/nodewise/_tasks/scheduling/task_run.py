"""One run of tasks: its queue, its retries, its journal, and where its results go.

A run knows nothing of workers or of other runs. A `Scheduler` takes tasks from its queue, and brings it reports.
"""

import enum
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import itemgetter
from typing import Any, Protocol

from ..._base.debug import note_swallowed
from ..._base.errors import NodewiseError
from ..._base.text import byte_size, duration, error_line, printable, warn
from ..._recovery.requeue import seconds_left
from ..._stopping import requeue, signals
from ..._watch.progress import note_effort
from .. import policy, sizes
from ..failures import Failure
from ..journal.resume import Journal
from ..journal.setbacks import EarlierFailure
from ..messages import (
    DONE,
    ID,
    INDEX,
    OUT_OF_MEMORY,
    PAYLOAD,
    SECONDS,
    STATUS,
    UNPREPARED,
    WORK,
    Engine,
    Outcome,
    Report,
    Task,
    TaskId,
    Work,
)
from ..options import Options
from ..payloads import load_task_error
from ..reporting.progress import Progress
from ..statistics import PoolStatistics, Statistics
from .pending import Pending, PendingItems, outcomes_of_items
from .retries import Retries

GIVE_UP_AFTER = 100  # A run whose first items all fail stops after this many.
_LONG_GRACE = 5.0  # A longer wait is announced.

_status = itemgetter(STATUS)
_payload = itemgetter(PAYLOAD)


class RunPhase(enum.Enum):
    NEW = enum.auto()  # The engine has not heard of its work, since it has had no task yet.
    RUNNING = enum.auto()
    ENDING = enum.auto()  # Its tasks have been told to stop. What they finish is still recorded.
    ENDED = enum.auto()


class Sink(Protocol):
    """Where a run's results go once they are in its journal. It is called in the scheduler's thread."""

    def deliver(self, indexes: list[int], results: list[Any], sizes: list[int]) -> None:
        """The lists are parallel, and the sizes are those of the results' pickles."""

    def deliver_failure(self, failure: Failure) -> None: ...


class Supplier(Protocol):
    """Feeds a run from within the scheduler's thread, so it must never wait."""

    def supply(self, room: int, engine: Engine | None) -> None:
        """Submit at most `room` items to the run."""

    def close(self) -> None:
        """The run has ended, so the items that are left will not run."""


class TaskRun:
    """One thread feeds it, with `submit`, `refuse`, `flush` and `no_more`. Any thread may `close` or `wait`.

    The other methods are for the scheduler's thread. Without a sink, results are kept only in the journal.
    An `open_ended` run is an executor's own. Its tasks have nothing to do with each other, so early failures do
    not end it. Nor does a stop signal, which is for the script to heed.
    """

    def __init__(
        self,
        work: Work,
        options: Options,
        statistics: Statistics,
        journal: Journal | None = None,
        sink: Sink | None = None,
        supplier: Supplier | None = None,
        *,
        open_ended: bool = False,
    ) -> None:
        self.work = work
        self.statistics = statistics
        self.supplier = supplier
        self.phase = RunPhase.NEW
        self.news = threading.Event()  # It is set whenever the feeding thread may have something to do.

        self.queue: deque[Task] = deque()
        self.urgent: deque[Task] = deque()  # Further tries, which go ahead of all tasks that wait.
        self.in_flight = 0  # The scheduler has taken this many tasks that have no outcome yet.
        self.tasks_go_on = False  # Whether they outlive this process when it is told to stop.
        self.no_more = False  # Whether the last item has been submitted.

        # Why it ends early. Several of these may hold at once.
        self.stopped = False
        self.gave_up = False
        self.error: BaseException | None = None
        self._is_closed = False

        self._options = options
        self._journal = journal
        self._sink = sink
        self._open_ended = open_ended
        self._progress = Progress(statistics, options.progress)
        self._pending = PendingItems()
        self._refused: deque[tuple[Pending, BaseException]] = deque()
        self._filling: list[int] = []
        self._retries = Retries(options.retries, journal)
        self._early_failures = 0

        self.wake: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self._process = os.getpid()
        self._ended = threading.Event()
        statistics.item_of = self._pending.item_of

    def submit(self, entry: Pending) -> None:
        index, _, _, payload = entry
        self._pending[index] = entry
        if not self.work.batched:
            self.queue.append(((self.work.number, index), payload))
            return
        self._filling.append(index)
        if len(self._filling) == self._options.batch_size:
            self.flush()

    def submit_all(self, entries: list[Pending]) -> None:
        """As `submit` for each, with the loops left to C. The work must not be batched."""
        indexes = list(map(itemgetter(0), entries))
        self._pending.update(zip(indexes, entries, strict=True))
        ids = zip(repeat(self.work.number), indexes)
        self.queue.extend(list(zip(ids, map(itemgetter(3), entries), strict=True)))

    def refuse(self, entry: Pending, error: BaseException) -> None:
        """Fail an item that cannot be sent."""
        self._refused.append((entry, error))

    def flush(self, if_first_is: int | None = None) -> None:
        """Send the batch that is being filled, though it is not full."""
        if self._filling and if_first_is in (None, self._filling[0]):
            self.queue.append(self._task(self._filling))
            self._filling = []
            self.wake()

    @property
    def unsettled(self) -> int:
        """How many submitted items have neither a result nor a final failure."""
        return len(self._pending)

    def is_unsettled(self, index: int) -> bool:
        return index in self._pending

    def close(self) -> None:
        """End its tasks, and record what they had finished."""
        self._is_closed = True
        self.wake()
        self.wait()

    def wait(self) -> None:
        """Wait for its end, unless that could never come while we wait."""
        # A future's callback runs in the scheduler's thread, and so may the garbage collector. A forked child
        # has no such thread.
        if threading.current_thread() is not self._thread and os.getpid() == self._process:
            self._ended.wait()

    def attach(self, thread: threading.Thread, wake: Callable[[], None]) -> None:
        """From here on, the scheduler with this thread serves it. It may have had another before."""
        self._thread = thread
        self.wake = wake

    @property
    def has_tasks(self) -> bool:
        return bool(self.in_flight or self.queue or self.urgent)

    def is_finished(self) -> bool:
        return self.no_more and not self._pending and not self._refused

    def is_cut_short(self) -> bool:
        self._heed_signals()
        return bool(self._is_closed or self.stopped or self.gave_up or self.error)

    def guarded(self, action: Callable[..., None], *args: Any) -> None:
        """An error in `action` ends this run, and not the scheduler's thread. The first one is kept."""
        try:
            action(*args)
        except BaseException as error:
            if self.error:
                note_swallowed(error)
            else:
                self.error = error

    def absorb(self, report: Report) -> None:
        """Take in a report that speaks only of this run's tasks."""
        self.in_flight -= len(report.outcomes)
        self.stopped |= report.stopping
        self._heed_signals()
        for id, reason in report.refused:
            self._fail_unplaced(id, reason)
        if not report.slots.size:
            return
        pool = self.statistics.add(report)
        if report.saved:
            requeue.note_progress()
        if report.outcomes:
            if pool.packs:
                self._count_threads(report)
            self._settle(report, pool)

    def abort(self, packed_error: bytes, host: str) -> None:
        """End for an error that is no one task's, such as a failed setup."""
        if self._is_leaving() or self.error:
            return
        cause, _ = load_task_error(packed_error, host)
        error = NodewiseError(printable(f"The run cannot go on. On {host}, {error_line(cause)}"))
        for trace in getattr(cause, "__notes__", ()):
            error.add_note(printable(trace, keep="\n"))
        self.error = error

    def keep_up(self) -> None:
        """Do what is due whether or not there is a report."""
        while self._refused and self.phase is not RunPhase.ENDING:
            self._fail(*self._refused.popleft())
        self._progress.tick()
        if self.has_tasks:  # An executor's caller looks idle while they wait in a queue, or run elsewhere.
            note_effort()
        if self._journal:
            self._journal.beat()
        if not self.news.is_set():
            self.news.set()

    def begin_ending(self) -> float:
        """Returns the seconds that its running tasks still get."""
        self.phase = RunPhase.ENDING
        if not self.stopped or self.tasks_go_on:
            return 0.0
        grace = policy.grace(self._options.grace, seconds_left())
        if grace > _LONG_GRACE and self.in_flight and self.statistics.running:
            warn(f"stopping. Running tasks have {duration(grace)} to finish or save; grace= sets that.")
        return grace

    def end(self) -> None:
        if self.supplier:
            self.guarded(self.supplier.close)
        self.guarded(self._progress.close)
        self.guarded(self._close_journal)
        self.phase = RunPhase.ENDED
        self._ended.set()
        self.news.set()

    def _close_journal(self) -> None:
        if not self._journal:
            return
        if self.statistics.settled == self.statistics.total:
            self._journal.close("finished")
        elif self.error or self.gave_up:
            self._journal.close("failed")
        else:
            self._journal.close("stopped")

    def _heed_signals(self) -> None:
        if not self._open_ended and signals.signalled():
            self.stopped = True

    def _is_leaving(self) -> bool:
        """From then on a failure says nothing, since the stop may well be its cause."""
        return self.stopped or self._is_closed or self.phase is RunPhase.ENDING

    def _task(self, indexes: list[int]) -> Task:
        return self._pending.task(self.work, indexes)

    def _fail_unplaced(self, id: TaskId, reason: str) -> None:
        """A task that fits nowhere. A batch may have only one such item."""
        if id[WORK] != self.work.number:
            return
        self.in_flight -= 1
        indexes = self._pending.end_task(id[INDEX])
        if len(indexes) > 1:
            self.urgent.extend(self._task([index]) for index in indexes)
        elif not self._is_leaving():
            self._fail(self._pending.pop(id[INDEX]), NodewiseError(printable(reason)))

    def _count_threads(self, report: Report) -> None:
        """The statistics have taken each of these tasks to have its pool's usual number."""
        for outcome in report.outcomes:
            payloads = self._pending.payloads_of(outcome[ID][INDEX])
            threads = max(sizes.threads_for(sizes.size_of(payload), report.slots) for payload in payloads)
            self.statistics.core_seconds += outcome[SECONDS] * (threads - report.slots.threads)

    def _settle(self, report: Report, pool: PoolStatistics) -> None:
        outcomes = report.outcomes
        # Every task comes through here, so the loops over successes are left to C where that reads as well.
        if self.work.batched:
            outcomes = list(self._per_item(outcomes))
        if any(map(_status, outcomes)):
            for outcome in outcomes:
                if outcome[STATUS] != DONE:
                    self._try_again(outcome, pool, report)
            outcomes = [outcome for outcome in outcomes if outcome[STATUS] == DONE]
        try:
            results = list(map(pickle.loads, map(_payload, outcomes)))
        except Exception:
            outcomes = [outcome for outcome in outcomes if self._can_load(outcome, pool)]
            results = list(map(pickle.loads, map(_payload, outcomes)))
        if not outcomes:
            return

        indexes = [outcome[ID][INDEX] for outcome in outcomes]
        entries = list(map(self._pending.pop, indexes))
        if self._journal:
            self._journal.record(pool, entries, outcomes)
        self._retries.forget(indexes)
        self.statistics.succeeded += len(indexes)
        # The sink comes last, so that whatever the caller sees is in the journal.
        if self._sink:
            self._sink.deliver(indexes, results, list(map(len, map(_payload, outcomes))))

    def _can_load(self, outcome: Outcome, pool: PoolStatistics) -> bool:
        """If not, its item has failed."""
        try:
            pickle.loads(outcome[PAYLOAD])
        except Exception as error:
            problem = NodewiseError(f"the caller cannot load its result: {error_line(error)}")
            self._fail(self._pending.pop(outcome[ID][INDEX]), problem, pool, outcome)
            return False
        return True

    def _per_item(self, outcomes: list[Outcome]) -> Iterator[Outcome]:
        """The outcomes of batches' items. Those of a batch that failed are first tried again singly."""
        for outcome in outcomes:
            indexes = self._pending.end_task(outcome[ID][INDEX])
            if outcome[STATUS] == DONE:
                yield from outcomes_of_items(outcome, indexes)
            elif len(indexes) == 1 or outcome[STATUS] == UNPREPARED:
                yield outcome
            else:
                self.urgent.extend(self._task([index]) for index in indexes)

    def _try_again(self, outcome: Outcome, pool: PoolStatistics, report: Report) -> None:
        """Give a failed item another try, or its final failure."""
        index = outcome[ID][INDEX]
        status = outcome[STATUS]
        if self._is_leaving():
            return
        if status == UNPREPARED:
            self.abort(outcome[PAYLOAD], pool.host)
            return
        if not outcome[PAYLOAD]:  # It never started, so this costs it no try.
            self.urgent.append(self._task([index]))
            return

        _, item, key, payload = self._pending[index]
        asked = sizes.at_least(sizes.asked_for(payload), self.work.needs.size)
        retry = self._retries.after(outcome, report, key, asked, is_noted=self.tasks_go_on)
        if retry is None:
            error, output = load_task_error(outcome[PAYLOAD], pool.host)
            if status == OUT_OF_MEMORY and report.job:
                error.add_note(
                    f"Its job had {byte_size(report.job.has.memory)}, and it can have no larger one."
                )
            self._fail(self._pending.pop(index), error, pool, outcome, output)
            return
        if retry.growth:
            self._pending[index] = index, item, key, sizes.with_growth(payload, retry.growth)
            self._progress.grown(index, item, retry.growth)
        id, payload = self._task([index])
        self.urgent.append((id, sizes.alone(payload) if retry.is_alone else payload))

    def _fail(
        self,
        entry: Pending,
        error: BaseException,
        pool: PoolStatistics | None = None,
        outcome: Outcome | None = None,
        output: str = "",
    ) -> None:
        """`pool` and `outcome` are those of its last try, if it had any."""
        index, item, key, _ = entry
        host = error.facts["host"] if isinstance(error, EarlierFailure) else ""
        failure = Failure(index, item, error, pool.host if pool else host, output)
        self.statistics.failed += 1
        self._progress.failed(failure)
        if self._journal and pool and outcome:
            _, _, worker, start, seconds, _, peak = outcome
            self._journal.add_failure(key, failure, pool, (worker, start + pool.offset, seconds), peak)
        elif self._journal:
            self._journal.add_failure(key, failure, None, (0, self.statistics.now, 0.0))
        if self._sink:
            self._sink.deliver_failure(failure)
        if index < GIVE_UP_AFTER:
            self._early_failures += 1
        if self._has_failed_too_often():
            self.gave_up = self.statistics.settled != self.statistics.total

    def _has_failed_too_often(self) -> bool:
        if self.statistics.failed == self._options.halt:
            return True
        # A resumed run begins with the earlier failures, which say nothing about the rest.
        is_resumed = self._journal is not None and self._journal.resumed
        return self._early_failures == GIVE_UP_AFTER and not is_resumed and not self._open_ended
