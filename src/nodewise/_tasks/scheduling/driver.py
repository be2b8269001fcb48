"""The thread that keeps a run going: it serves the engine, tries failures again and writes the journal.

The caller's own thread only reads items and takes results. So a slow iterable or a slow consumer delays no
record and no timeout, and Ctrl-C never lands in the middle of a write.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from operator import itemgetter
from typing import Any

from ..._base.errors import NodewiseError
from ..._base.pickling import PROTOCOL
from ..._base.text import duration, error_line, printable, warn
from ..._stopping import requeue, signals
from .. import policy
from ..failures import Failure
from ..journal.resume import Journal
from ..messages import DONE, NO_MEMORY, UNPREPARED, Alone, Engine, Outcome, Report, Task
from ..options import Options
from ..payloads import load_task_error
from ..reporting.progress import Progress
from ..statistics import PoolStatistics, Statistics
from .stacks import StackRequests

Pending = tuple[int, Any, bytes, bytes]  # index, item, key, pickled item

GIVE_UP_AFTER = 100
_FIRST_DEMAND = 16
_LONG_GRACE = 5.0  # a longer wait is announced

_index, _status, _payload = itemgetter(0), itemgetter(1), itemgetter(5)


class Driver:
    def __init__(
        self, options: Options, start: Callable[[], Engine], statistics: Statistics, journal: Journal | None
    ) -> None:
        # For the caller's thread.
        self.queue: deque[Task] = deque()
        self.done: dict[int, tuple[Any, int]] = {}  # each result or failure, and its size
        self.bytes_done = 0
        self.failures: list[Failure] = []
        self.news = threading.Event()
        self.no_more = self.stopped = self.gave_up = self.ended = False
        self.error: BaseException | None = None

        self._start, self._statistics, self._journal = start, statistics, journal
        self._batch_size = options.batch_size
        self._pending: dict[int, Pending] = {}
        self._batches: dict[int, list[int]] = {}  # the items of each task, which has the index of the first
        self._filling: list[int] = []
        self._refused: deque[tuple[Pending, BaseException]] = deque()
        self._tries: dict[int, list[int]] = {}  # how a task's tries have ended
        self._retries, self._halt, self._grace = options.retries, options.halt, options.grace
        self._notices: set[str] = set()
        self._is_guest = hasattr(options.engine, "_share")  # of an executor, which answers for its stacks
        self._stacks = StackRequests(statistics)
        statistics.item_of = self._item_of
        # A later run begins with the earlier failures, which say nothing about the rest.
        self._until_giving_up = -1 if journal and journal.resumed else GIVE_UP_AFTER
        self._engine: Engine | None = None
        self._closing = False
        self._woken = threading.Event()
        self._progress = Progress(statistics, options.progress)
        self._thread = threading.Thread(target=self._main, name="nodewise-map", daemon=True)
        self._thread.start()

    @property
    def demand(self) -> int:
        return max(_FIRST_DEMAND, self._engine.demand if self._engine else 0)

    def submit(self, entry: Pending) -> None:
        self._pending[entry[0]] = entry
        if self._batch_size:
            self._filling.append(entry[0])
            if len(self._filling) == self._batch_size:
                self.flush()
            return
        self.queue.append((entry[0], entry[3]))
        if len(self.queue) == 1:
            self.wake()

    def submit_all(
        self, indexes: range, items: list[Any], keys: Iterable[bytes], payloads: list[bytes]
    ) -> None:
        self._pending.update(zip(indexes, zip(indexes, items, keys, payloads, strict=False), strict=True))
        self.queue.extend(zip(indexes, payloads, strict=True))
        self.wake()

    def flush(self, if_first_is: int | None = None) -> None:
        """Send the batch that is being filled, though it is not full."""
        if self._filling and if_first_is in (None, self._filling[0]):
            self.queue.append(self._task(self._filling))
            self._filling = []
            self.wake()

    def refuse(self, entry: Pending, error: BaseException) -> None:
        """Fail an item that cannot be sent."""
        self._refused.append((entry, error))

    def wake(self) -> None:
        self._engine.wake() if self._engine else self._woken.set()

    def close(self) -> None:
        """End the workers, and record what they had finished."""
        self._closing = True
        self.wake()
        if threading.current_thread() is not self._thread:  # the garbage collector may call this anywhere
            self._thread.join()

    def _task(self, indexes: list[int]) -> Task:
        payloads = [self._pending[index][3] for index in indexes]
        if not self._batch_size:
            return indexes[0], payloads[0]
        self._batches[indexes[0]] = indexes
        return indexes[0], pickle.dumps(payloads, PROTOCOL)

    def _main(self) -> None:
        with self._stacks.answering(not self._is_guest):
            while not self._is_over():
                self._guarded(self._step)
            self._closing = True
            self._guarded(self._finish)
        self._guarded(self._sign_off)
        self.ended = True
        self.news.set()

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except BaseException as error:
            self.error = self.error or error

    def _is_over(self) -> bool:
        self.stopped |= self._is_signalled()
        return bool(self._is_finished() or self._closing or self.stopped or self.gave_up or self.error)

    def _is_finished(self) -> bool:
        return self.no_more and not self._pending and not self._refused

    def _is_signalled(self) -> bool:
        return signals.signalled()

    def _step(self) -> None:
        if self.queue and not self._engine:
            self._engine = self._start()
        if self._engine:
            for report in self._engine.step(self.queue):
                self._guarded(self._absorb, report)
        elif self._woken.wait(0.05):
            self._woken.clear()
        while self._refused:
            self._fail(*self._refused.popleft())
        self._keep_up()

    def _keep_up(self) -> None:
        self._progress.tick()
        if self._journal:
            self._journal.beat()
        if self._engine and self._stacks.is_new():
            self._engine.ask_for_stacks()
        self.news.set()

    def _finish(self) -> None:
        if not self._engine:
            return
        grace = policy.grace(self._grace, requeue.seconds_to_time_limit()) if self.stopped else 0.0
        if grace > _LONG_GRACE and self._statistics.running:
            warn(f"stopping. Running tasks have {duration(grace)} to finish or save; grace= sets that.")
        for report in self._engine.finish(grace):
            self._guarded(self._absorb, report)
            self._guarded(self._keep_up)

    def _sign_off(self) -> None:
        self._progress.close()
        if self._journal:
            whole = self._statistics.settled == self._statistics.total
            failed = self.error or self.gave_up
            self._journal.close("finished" if whole else "failed" if failed else "stopped")

    def _absorb(self, report: Report) -> None:
        self.stopped |= report.stopping or self._is_signalled()
        if not report.slots.size:
            return
        pool = self._statistics.add(report)
        if report.saved:
            requeue.note_progress()
        if report.stacks is not None:
            self._stacks.answer(pool, report.stacks)
        for notice in report.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                warn(printable(f"on {report.slots.host}, {notice}"))
        if report.outcomes:
            self._settle(report.outcomes, pool)
        if report.error:
            self._abort(report.error, report.slots.host)

    def _abort(self, error: bytes, host: str) -> None:
        """End the run for an error that is no one task's, such as a failed setup."""
        if not self._closing and not self.stopped and not self.error:
            cause, _ = load_task_error(error, host)
            self.error = NodewiseError(printable(f"The run cannot go on. On {host}, {error_line(cause)}"))
            for trace in getattr(cause, "__notes__", ()):
                self.error.add_note(printable(trace, keep="\n"))

    def _settle(self, outcomes: list[Outcome], pool: PoolStatistics) -> None:
        # Every task comes through here, so the loops over successes are left to C.
        if self._batch_size:
            outcomes = list(self._per_item(outcomes))
        if any(map(_status, outcomes)):
            for outcome in filter(_status, outcomes):
                self._try_again(outcome, pool)
            outcomes = list(filterfalse(_status, outcomes))
        try:
            results = list(map(pickle.loads, map(_payload, outcomes)))
        except Exception:
            outcomes = [outcome for outcome in outcomes if self._can_load(outcome, pool)]
            results = list(map(pickle.loads, map(_payload, outcomes)))
        indexes, sizes = list(map(_index, outcomes)), list(map(len, map(_payload, outcomes)))
        entries = list(map(self._pending.pop, indexes))
        if self._journal and outcomes:
            self._journal.record(pool, entries, outcomes, results)
        for index in self._tries.keys() & indexes if self._tries else ():
            del self._tries[index]
        self._statistics.succeeded += len(indexes)
        self.bytes_done += sum(sizes)
        self._deliver(indexes, results, sizes)  # only now: whatever the caller sees is in the journal

    def _deliver(self, indexes: list[int], results: list[Any], sizes: list[int]) -> None:
        self.done.update(zip(indexes, zip(results, sizes, strict=True), strict=True))

    def _can_load(self, outcome: Outcome, pool: PoolStatistics) -> bool:
        try:
            pickle.loads(outcome[5])
        except Exception as error:
            problem = NodewiseError(f"the caller cannot load its result: {error_line(error)}")
            self._fail(self._pending.pop(outcome[0]), problem, pool, outcome)
            return False
        return True

    def _per_item(self, outcomes: list[Outcome]) -> Iterator[Outcome]:
        for outcome in outcomes:
            first, status, worker, start, seconds, data, peak = outcome
            indexes = self._batches.pop(first)
            if status == DONE:
                each = seconds / len(indexes)
                for place, (index, result) in enumerate(zip(indexes, pickle.loads(data), strict=True)):
                    yield index, DONE, worker, start + place * each, each, result, peak
            elif len(indexes) == 1 or status == UNPREPARED:
                yield outcome
            else:
                self.queue.extendleft(self._task([index]) for index in reversed(indexes))

    def _try_again(self, outcome: Outcome, pool: PoolStatistics) -> None:
        index, status, _, _, _, payload, _ = outcome
        if self.stopped or self._closing:  # the stop may well be its cause
            return
        if status == UNPREPARED:
            return self._abort(payload, pool.slots.host)
        tries = self._tries.setdefault(index, [])
        if payload:  # otherwise it never started
            tries.append(status)
        if not payload or (left := policy.tries_left(tries, self._retries)):
            _, data = self._task([index])
            alone = payload and left == 1 and status in policy.KILLS and NO_MEMORY in tries
            self.queue.appendleft((index, Alone(data) if alone else data))
        else:
            del self._tries[index]
            error, output = load_task_error(payload, pool.slots.host)
            self._fail(self._pending.pop(index), error, pool, outcome, output)

    def _fail(
        self,
        entry: Pending,
        error: BaseException,
        pool: PoolStatistics | None = None,
        outcome: Outcome | None = None,
        output: str = "",
    ) -> None:
        index, item, key, _ = entry
        failure = Failure(index, item, error, pool.slots.host if pool else "", output)
        self._statistics.failed += 1
        self._progress.failed(failure)
        if self._journal and pool and outcome:
            _, _, worker, start, seconds, _, peak = outcome
            self._journal.add_failure(key, failure, pool, (worker, start + pool.offset, seconds), peak)
        elif self._journal:
            self._journal.add_failure(key, failure, None, (0, self._statistics.now, 0.0))
        self._deliver_failure(failure)

    def _deliver_failure(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.done[failure.index] = failure, 0
        self._until_giving_up -= failure.index < GIVE_UP_AFTER
        if self._until_giving_up == 0 or len(self.failures) == self._halt:
            self.gave_up = self._statistics.settled != self._statistics.total

    def _item_of(self, index: int) -> Any:
        return entry[1] if (entry := self._pending.get(index)) else None
