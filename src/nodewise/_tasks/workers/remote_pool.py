"""A pool that takes its tasks from a caller somewhere else."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from ..._base.sockets import host_name
from ..._placement.gpu_binding import gpu_scope
from ..._placement.memory import memory_limit
from ..._schedulers.own_gpus import own_gpus
from ..._stopping import signals
from ..messages import DONE, ID, SECONDS, STATUS, Offer, Order, Report, Slots, Task, TaskId, Work
from ..payloads import dump_task_error
from .packing_pool import pool_for
from .pool import Pool

_KEEP_SECONDS = 0.05  # tasks that have waited less than this may be about to start
_SIGNAL_LAG = 0.1  # a stop signal may kill a task just before it reaches this process


def offer(cpus: int, with_gpus: bool) -> Offer:
    gpus = own_gpus() if with_gpus else []
    return Offer(host_name(), cpus, gpus, gpu_scope(), memory=memory_limit(os.environ))


class RemotePool:
    """One thread calls `serve`. Others call `take` and `report`, which do not wait."""

    def __init__(self, work: Work, slots: Slots) -> None:
        self.news = threading.Event()
        self._work = work
        self._slots = slots
        self._pool: Pool | None = None
        self._orders: deque[Order] = deque()
        self._queue: deque[Task] = deque()
        self._delivered = 0.0
        self._give_back = False
        self._lock = threading.Lock()
        self._unreported = Report(slots, 0.0, [])

    def take(self, order: Order) -> None:
        self._orders.append(order)
        if self._pool:
            self._pool.wake()

    def report(self) -> Report:
        with self._lock:
            self.news.clear()
            report = self._unreported
            self._unreported = report._replace(outcomes=[], returned=(), saved=(), notices=(), stacks=None)
            return report._replace(now=time.monotonic(), stopping=signals.signalled())

    def serve(self, is_abandoned: Callable[[], bool] = lambda: False) -> None:
        error = None
        try:
            pool = self._pool = pool_for(self._work, self._slots)
            try:
                while not pool.has_stopped and not is_abandoned():
                    while self._orders:
                        self._obey(pool, self._orders.popleft())
                    (report,) = pool.step(self._queue)
                    self._note(report._replace(returned=self._surplus(pool, report)))
            finally:
                for report in pool.finish(0):
                    self._note(report)
        except Exception as raised:
            error = dump_task_error(raised)
        self._note(Report(self._slots, 0.0, [], error=error, ended=True))

    def _obey(self, pool: Pool, order: Order) -> None:
        for work in order.works:
            pool.add(work)
        for number, grace in order.cancelled:
            pool.cancel(number, grace)
        if order.tasks:
            self._queue.extend(order.tasks)
            self._delivered = time.monotonic()
        self._give_back = order.give_back
        if order.stacks:
            pool.ask_for_stacks()
        if order.grace is not None:
            pool.stop(order.grace, order.warn)

    def _surplus(self, pool: Pool, report: Report) -> tuple[TaskId, ...]:
        """Take out the waiting tasks that another node could start sooner."""
        if not self._give_back or time.monotonic() < self._delivered + _KEEP_SECONDS:
            return ()
        return tuple(task[ID] for task in pool.give_back(self._queue, report))

    def _note(self, new: Report) -> None:
        # A failure that a stop signal caused must be reported with that signal. Only long tasks can afford the wait.
        failures = [outcome for outcome in new.outcomes if outcome[STATUS] != DONE]
        if any(failure[SECONDS] > 10 * _SIGNAL_LAG for failure in failures) and not signals.signalled():
            time.sleep(_SIGNAL_LAG)
        with self._lock:
            old = self._unreported
            old.outcomes.extend(new.outcomes)
            self._unreported = new._replace(
                outcomes=old.outcomes,
                returned=old.returned + new.returned,
                saved=old.saved + new.saved,
                notices=old.notices + new.notices,
                stacks=old.stacks if new.stacks is None else new.stacks,
            )
            if new.outcomes or new.returned or new.saved or new.ended or new.stacks is not None:
                self.news.set()
