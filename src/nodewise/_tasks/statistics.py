"""A run's running totals, for its progress display and its journal."""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .messages import SETUP, Report, Slots


class RunningTask(NamedTuple):
    index: int | None  # type: ignore[assignment]  # None for a worker's setup
    item: Any
    host: str
    seconds: float


@dataclass
class PoolStatistics:
    """One pool of workers."""

    number: int
    slots: Slots
    offset: float  # add it to that pool's clock to get the seconds since the run began
    joined: float
    left: float | None = None
    running: int = 0
    active: tuple[tuple[int, float], ...] = ()
    set_aside: bool = False


@dataclass
class Statistics:
    total: int | None = None
    skipped: int = 0  # recorded by an earlier run
    succeeded: int = 0
    failed: int = 0
    busy: float = 0.0  # core-seconds in tasks
    most_cores: int = 0  # at one time: a lost node may come back
    first: float | None = None  # when the first task started
    last: float = 0.0  # when the latest one ended
    pools: dict[str, PoolStatistics] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)
    item_of: Callable[[int], Any] = lambda index: None

    @property
    def now(self) -> float:
        return time.monotonic() - self.began

    @property
    def settled(self) -> int:
        return self.skipped + self.succeeded + self.failed

    @property
    def running(self) -> int:
        return sum(pool.running for pool in self.pools.values())

    def running_tasks(self) -> list[RunningTask]:
        """Those that began less than a second ago may be left out."""
        now = self.now
        return [
            RunningTask(
                None if index == SETUP else index,
                self.item_of(index),
                pool.slots.host,
                now - pool.offset - start,
            )
            for pool in list(self.pools.values())
            for index, start in pool.active
        ]

    def cores(self) -> tuple[int, int]:
        """How many are busy now, and how many there are."""
        present = [pool for pool in self.pools.values() if pool.left is None]
        return (
            sum(pool.running * pool.slots.threads for pool in present),
            sum(pool.slots.size * pool.slots.threads for pool in present),
        )

    def share_busy(self) -> float | None:
        """From the start of the first task to the end of the last."""
        if self.first is None:
            return None
        offered = 0.0
        for pool in self.pools.values():
            span = min(self.last, pool.left or self.last) - max(self.first, pool.joined)
            offered += max(0, span) * pool.slots.size * pool.slots.threads
        return min(1.0, self.busy / offered) if offered else None

    def add(self, report: Report) -> PoolStatistics:
        now = self.now
        if report.name not in self.pools:
            self.pools[report.name] = PoolStatistics(len(self.pools), report.slots, now - report.now, now)
            self.most_cores = max(self.most_cores, self.cores()[1])
        pool = self.pools[report.name]
        pool.offset = min(pool.offset, now - report.now)  # the quickest report tells it best
        pool.running, pool.active, pool.set_aside = report.running, report.active, report.set_aside
        if report.ended:
            pool.left = now
        if report.outcomes:
            starts, seconds = (list(map(operator.itemgetter(part), report.outcomes)) for part in (3, 4))
            first = min(starts) + pool.offset
            pool.joined = min(pool.joined, first)
            self.first = first if self.first is None else min(self.first, first)
            self.last = max(self.last, max(map(operator.add, starts, seconds)) + pool.offset)
            self.busy += sum(seconds) * report.slots.threads
        return pool
