"""Keeps a worker job's pool at work from one driver to the next.

A driver sends its tasks as to any pool. One that the pool has from an earlier driver is not started again: the new
driver has then *claimed* it, and gets its outcome. Only one thread may use a keeper.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..._base.debug import swallow
from ..journal import leftovers, setbacks
from ..journal.driver_folder import Succession
from ..journal.leftovers import Kept, Leftovers, StandingUses
from ..messages import (
    DONE,
    ID,
    INDEX,
    ITEM,
    SETUP,
    STATUS,
    WORK,
    Order,
    Outcome,
    Report,
    Slots,
    Task,
    TaskId,
    Work,
)
from .remote_pool import RemotePool

# A driver has written down a report before it sends the second order after it, and has synced that a moment later.
_ORDERS_TO_RECORD = 2
_SECONDS_TO_SYNC = 1.0
# cloudpickle names such a function for each class or enum that it copies.
_CLASS_BY_VALUE = b"_make_skeleton_"
_FAR = 1 << 40  # No item has such an index.


class _Sent(NamedTuple):
    """Results that may not be in the journal yet."""

    order: int
    at: float
    outcomes: dict[bytes, Outcome]


class _KeptPool:
    """A pool in a thread of its own, and the names of its tasks."""

    def __init__(self, work: Work, slots: Slots, origin: Succession, before: "_KeptPool | None") -> None:
        self.work = work
        self.origin = origin
        self.slots = slots
        self.pool = RemotePool(work, slots)
        self.has_ended = False
        self.added: set[int] = set()  # These are the numbers of later drivers' works.
        self.names: dict[TaskId, bytes] = {}  # of the unfinished tasks, by the ids that the pool knows
        self.ids: dict[bytes, TaskId] = {}
        self.unclaimed: dict[bytes, Outcome] = {}
        self.standing = StandingUses(work.batched)
        self.first_start: float = before.first_start if before else math.inf  # of any task
        self.saved: set[TaskId] = set()
        self.active: tuple[tuple[TaskId, float], ...] = ()

        def serve() -> None:
            if before:  # Its workers still hold their memory and their GPUs.
                before.thread.join()
            self.pool.serve()

        self.thread = threading.Thread(target=serve, name="nodewise-pool", daemon=True)
        self.thread.start()

    def admit(self, task: Task, name: bytes, work: int) -> Task:
        """An earlier driver, whose items were in another order, may have given its id to another task."""
        id = work, task[ID][INDEX]
        while id in self.names:
            id = id[0], id[INDEX] + _FAR
        self.names[id] = name
        self.ids[name] = id
        return task if id == task[ID] else (id, *task[1:])

    def collect(self) -> Report:
        """The pool's report. Its results are put with the unclaimed ones."""
        report = self.pool.report()
        self.active = tuple((id, start) for id, start in report.active if id[INDEX] != SETUP)
        if self.first_start == math.inf:
            self.first_start = report.first_start
        for id in self.names.keys() & set(report.saved) - self.saved:
            self.saved.add(id)
            setbacks.forget_outlastings(Path(self.origin.folder), self.names[id])
        for outcome in report.outcomes:
            name = self._forget(outcome[ID])
            if outcome[STATUS] == DONE:
                self.standing.learn(outcome)
                self.unclaimed[name] = outcome
        for id in report.returned:
            self._forget(id)
        if report.ended:
            self.has_ended = True
            self.names.clear()
            self.ids.clear()
        return report

    def _forget(self, id: TaskId) -> bytes:
        name = self.names.pop(id)
        self.saved.discard(id)
        self.ids.pop(name, None)
        return name


class Attachment:
    """What one driver has of the pool. It can be used as a `RemotePool`."""

    def __init__(self, kept: _KeptPool, work: Work) -> None:
        self._work = work
        self._is_same_work = work.functions.content == kept.work.functions.content
        self.news = kept.pool.news
        self._kept = kept
        # This has the driver's id and the name, by the pool's id.
        self._claims: dict[TaskId, tuple[TaskId, bytes]] = {}
        self._ready: list[tuple[TaskId, bytes]] = []  # These had finished when they were claimed.
        self._sent: deque[_Sent] = deque()
        self._orders = 0
        self._is_detached = False
        kept.standing.told.clear()

    def serve(self, is_abandoned: Callable[[], bool]) -> None:
        while not (self._is_detached or self._kept.has_ended or is_abandoned()):
            time.sleep(0.2)

    def take(self, order: Order) -> None:
        if self._is_detached:
            return
        self._orders += 1
        synced = time.monotonic() - _SECONDS_TO_SYNC
        while (
            self._sent
            and self._sent[0].order + _ORDERS_TO_RECORD <= self._orders
            and self._sent[0].at < synced
        ):
            self._sent.popleft()
        kept = self._kept
        new = []
        for task in order.tasks:
            name = leftovers.name_of(task, kept.work.batched)
            if name in kept.unclaimed:
                self._ready.append((task[ID], name))
                self.news.set()
                continue
            if name not in kept.ids:
                new.append(kept.admit(task, name, self._work_for(task)))
            self._claims[kept.ids[name]] = task[ID], name
        kept.pool.take(self._with_works(order._replace(tasks=new)))

    def _work_for(self, task: Task) -> int:
        """Each driver sends its own copies of a script's classes. An item must meet a function that has the same."""
        if self._is_same_work or _CLASS_BY_VALUE not in task[ITEM]:
            return self._kept.work.number
        return self._work.number

    def _with_works(self, order: Order) -> Order:
        """Give the pool this driver's work once a task needs it, and take those of other drivers that are done with."""
        kept = self._kept
        own = self._work.number
        if own not in kept.added and any(task[ID][WORK] == own for task in order.tasks):
            kept.added.add(own)
            order = order._replace(works=(self._work,))
        if kept.added - {own}:
            spent = kept.added - {own, *(id[WORK] for id in kept.names)}
            kept.added -= spent
            order = order._replace(cancelled=tuple((number, 0.0) for number in spent))
        return order

    def report(self) -> Report:
        kept = self._kept
        if self._is_detached:
            return Report(kept.slots, time.monotonic(), [])
        report = kept.collect()
        saved = self._as_claimed(report.saved)
        returned = self._as_claimed(report.returned)
        for id in report.returned:
            self._claims.pop(id, None)
        failures = []
        for outcome in report.outcomes:
            claim = self._claims.pop(outcome[ID], None)
            if claim and outcome[STATUS] == DONE:
                self._ready.append(claim)
            elif claim:
                failures.append((claim[0], *outcome[1:]))
        active = [(self._claims[id][0], start) for id, start in report.active if id in self._claims]
        active += [(id, start) for id, start in report.active if id[INDEX] == SETUP]
        return report._replace(
            outcomes=self._results() + failures, returned=returned, saved=saved, active=tuple(active)
        )

    def detach(self) -> None:
        self._is_detached = True
        while self._sent:
            self._kept.unclaimed |= self._sent.popleft().outcomes

    def _as_claimed(self, ids: Iterable[TaskId]) -> tuple[TaskId, ...]:
        return tuple(self._claims[id][0] for id in ids if id in self._claims)

    def _results(self) -> list[Outcome]:
        kept = self._kept
        sent = {name: (id, *kept.unclaimed.pop(name)[1:]) for id, name in self._ready}
        self._ready.clear()
        if sent:
            self._sent.append(_Sent(self._orders, time.monotonic(), sent))
        return list(map(kept.standing.spelled_out, sent.values()))


class Keeper:
    """`nodes` is how many nodes the job has, each of which has a keeper."""

    def __init__(self, nodes: int, driver: Succession) -> None:
        self.driver = driver  # This is the latest.
        self._nodes = nodes
        self._kept: _KeptPool | None = None
        self._attachment: Attachment | None = None

    @property
    def has_tasks(self) -> bool:
        return bool(self._kept and self._kept.names)

    def kept(self) -> Kept:
        """For a new driver."""
        if not self._kept:
            return Kept(0, frozenset(), self._nodes)
        kept = self._kept
        return Kept(kept.origin.run, frozenset([*kept.ids, *kept.unclaimed]), self._nodes, kept.first_start)

    def attach(self, work: Work, slots: Slots) -> Attachment:
        """A pool whose results this driver would not reuse is replaced, and the job goes on."""
        kept = self._kept
        if not kept or kept.has_ended or kept.origin.run not in self.driver.sound:
            self.stop(0.0)
            kept = self._kept = _KeptPool(work, slots, self.driver, kept)
        self._attachment = Attachment(kept, work._replace(number=self.driver.run))
        return self._attachment

    def detach(self) -> None:
        if self._attachment:
            self._attachment.detach()
            self._attachment = None

    def stop(self, grace: float) -> None:
        if self._kept:
            own = self._kept.work.grace
            self._kept.pool.take(Order([], grace=grace if own is None else min(own, grace), warn=grace > 0))

    def collect(self) -> None:
        """Call this often while there is no driver. A task that fails meanwhile is left for the next to try again."""
        if self._kept and not self._kept.has_ended:
            self._kept.collect()

    def note_time_limit(self, job: str, limit: float) -> None:
        """This job is about to reach it, with no driver to see which tasks have had all its time."""
        kept = self._kept
        if not kept:
            return
        for id, start in kept.active:
            seconds = time.monotonic() - start
            if id in kept.names and id not in kept.saved and start <= kept.first_start + limit / 10:
                outlasting = setbacks.Outlasting(kept.origin.run, job, limit, kept.slots, start, seconds)
                outlasting.store(Path(kept.origin.folder), kept.names[id])

    def store_results(self) -> None:
        """Put them where the next driver finds them, even if this job is gone by then."""
        kept = self._kept
        if not kept or not kept.unclaimed:
            return
        origin = kept.origin
        left = Leftovers(
            origin.run, origin.job, kept.slots, time.monotonic(), kept.unclaimed, kept.standing.known
        )
        with swallow(OSError):  # They are then offered with the unfinished tasks.
            leftovers.store(Path(origin.folder), left)
            kept.unclaimed = {}
