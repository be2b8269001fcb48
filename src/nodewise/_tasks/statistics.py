"""A run's totals. The pools' reports feed them while it runs, and its journal feeds them for `nodewise status`.

All times are in seconds since the run began.
"""

import math
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .messages import PEAK, SECONDS, SETUP, START, Outcome, Report, TaskId

LONG_TASK = 5.0  # A task that has run for this many seconds is worth a mention.


class RunningTask(NamedTuple):
    index: int | None  # type: ignore[assignment]  # A worker's setup has None.
    item: Any
    host: str
    seconds: float


@dataclass
class PoolStatistics:
    """One pool of workers. Its cores count as offered from when it `joined` until it `left`."""

    number: int
    host: str = "unknown"
    workers: int = 1
    threads: int = 1
    cpus: int = 0  # Its job has this many, which may be more than its workers use.
    memory: int = 0
    packs: bool = False  # Its tasks differ in size, so that `threads` holds only for some.
    joined: float = math.inf
    left: float | None = None
    set_aside: bool = False
    tasks: int = 0  # These have ended, whether well or badly.
    last: float = 0.0  # The latest of them ended then.
    # Only the reports of a live run tell the rest.
    offset: float = math.inf  # Adding it to the pool's own clock gives the run's time.
    running: int = 0
    busy_cores: int = 0
    active: tuple[tuple[TaskId, float], ...] = ()

    @property
    def cores(self) -> int:
        return self.cpus if self.packs else max(self.cpus, self.workers * self.threads)

    def seconds_within(self, begin: float, end: float) -> float:
        """For how much of that time it was there."""
        if self.left is not None:
            end = min(end, self.left)
        return max(0.0, end - max(begin, self.joined))


@dataclass
class Statistics:
    total: int | None = None
    skipped: int = 0  # An earlier run has recorded these.
    succeeded: int = 0
    failed: int = 0
    task_seconds: float = 0.0
    core_seconds: float = 0.0  # Each task's seconds count once for each of its threads.
    memory_seconds: float = 0.0  # Each task's seconds count once for each byte of its peak.
    first: float | None = None  # The first task started then.
    last: float = 0.0  # The latest task ended then.
    pools: dict[str, PoolStatistics] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)
    item_of: Callable[[int], Any] = lambda index: None

    def add(self, report: Report) -> PoolStatistics:
        """Take in a live pool's news."""
        now = self.now
        pool = self.pools.get(report.name)
        if pool is None:
            slots = report.slots
            pool = PoolStatistics(len(self.pools), slots.host, slots.size, slots.threads, joined=now)
            pool.cpus = slots.cpus
            pool.memory = slots.memory
            pool.packs = bool(slots.room)
        # The report that was quickest on its way tells best how the two clocks differ.
        pool.offset = min(pool.offset, now - report.now)
        pool.running = report.running
        pool.busy_cores = report.busy_cores if pool.packs else report.running * pool.threads
        pool.active = report.active
        pool.set_aside = report.set_aside
        if report.ended:
            pool.left = now
        self.pools[report.name] = pool
        if report.outcomes:
            self._add_outcomes(pool, report.outcomes)
        return pool

    def _add_outcomes(self, pool: PoolStatistics, outcomes: Sequence[Outcome]) -> None:
        # Every task comes through here, so the loops are left to C.
        starts = list(map(operator.itemgetter(START), outcomes))
        seconds = list(map(operator.itemgetter(SECONDS), outcomes))
        first = min(starts) + pool.offset
        last = max(map(operator.add, starts, seconds)) + pool.offset
        self.add_tasks(pool, len(outcomes), first, last, sum(seconds))
        if any(map(operator.itemgetter(PEAK), outcomes)):
            self.memory_seconds += sum(map(operator.mul, seconds, map(operator.itemgetter(PEAK), outcomes)))

    def add_tasks(self, pool: PoolStatistics, count: int, first: float, last: float, seconds: float) -> None:
        """Count tasks that have ended. They ran between `first` and `last`, and together took `seconds`."""
        pool.tasks += count
        self.task_seconds += seconds
        self.core_seconds += seconds * pool.threads
        # A journal calls this for each of millions of tasks, and comparing is much quicker than `min` and `max`.
        if first < pool.joined:
            pool.joined = first
        if last > pool.last:
            pool.last = last
        if self.first is None or first < self.first:
            self.first = first
        if last > self.last:
            self.last = last

    @property
    def now(self) -> float:
        return time.monotonic() - self.began

    @property
    def settled(self) -> int:
        return self.skipped + self.succeeded + self.failed

    @property
    def remaining(self) -> int | None:
        if self.total is None:
            return None
        return max(0, self.total - self.settled)

    @property
    def running(self) -> int:
        return sum(pool.running for pool in self.pools.values())

    def present(self) -> list[PoolStatistics]:
        """The pools that have not left. Any thread may call it."""
        return [pool for pool in list(self.pools.values()) if pool.left is None]

    def hosts(self) -> list[str]:
        return sorted({pool.host for pool in self.pools.values()})

    def running_tasks(self) -> list[RunningTask]:
        """Those that began less than a second ago may be left out."""
        now = self.now
        tasks = []
        for pool in list(self.pools.values()):
            for (_, index), start in pool.active:
                seconds = now - pool.offset - start
                if index == SETUP:
                    tasks.append(RunningTask(None, None, pool.host, seconds))
                else:
                    tasks.append(RunningTask(index, self.item_of(index), pool.host, seconds))
        return tasks

    def cores(self) -> tuple[int, int]:
        """How many are busy now, and how many there are."""
        present = self.present()
        busy = sum(min(pool.busy_cores, pool.cores) for pool in present)
        return busy, sum(pool.cores for pool in present)

    def most_cores(self) -> int:
        """The most that were there at one time. Worker jobs may follow one another, and a lost node may come back."""
        changes = []
        for pool in self.pools.values():
            changes.append((pool.joined, pool.cores))
            if pool.left is not None:
                changes.append((pool.left, -pool.cores))
        most = cores = 0
        for _, change in sorted(changes):
            cores += change
            most = max(most, cores)
        return most

    def share_busy(self) -> float | None:
        """The share of the offered cores that ran tasks, from the start of the first task to the end of the last."""
        offered = self.offered(lambda pool: pool.cores)
        if not offered:
            return None
        return min(1.0, self.core_seconds / offered)

    def offered(self, amount: Callable[[PoolStatistics], int]) -> float:
        """The sum of what each pool had, times its seconds, from the start of the first task to the end of the last."""
        if self.first is None:
            return 0.0
        return sum(amount(pool) * pool.seconds_within(self.first, self.last) for pool in self.pools.values())

    def rate(self, now: float) -> float | None:
        """How many tasks have ended in a second, since the first one started."""
        if self.first is None or now <= self.first:
            return None
        return (self.succeeded + self.failed) / (now - self.first)

    def seconds_left(self, now: float, longest: float) -> float | None:
        """At the pace so far. `longest` is how long the oldest of the running tasks has taken."""
        rate = self.rate(now)
        if not rate or self.remaining is None:
            return None
        left = self.remaining / rate
        usual = self.task_seconds / (self.succeeded + self.failed)
        if longest > max(left, 5 * usual, LONG_TASK):
            return None  # The pace says nothing of a task that has taken so much longer than the others.
        return left
