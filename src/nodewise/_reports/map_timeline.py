"""Lays out one run's cores against time, in a size that does not grow with its tasks."""

import math
from itertools import accumulate, islice
from typing import NamedTuple

from .._base.text import byte_size, clip, duration
from .._tasks.reporting.run_history import EndedTask, RunHistory
from .._tasks.statistics import PoolStatistics

_WIDTH = 860
_NAMES_WIDTH = 130  # The nodes' names stand to the left of the plot.
_ROW_GAP = 6
_BINS = 215
_BIN_WIDTH = _WIDTH // _BINS
# Past either of these, a node's row shows only how many of its cores were busy.
_MOST_BARS = 3000
_MOST_LANES = 200
_MOST_NODES = 256


class TaskBar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    title: str
    has_failed: bool


class Load:
    """The mean number of running tasks in each of `bins` equal parts of the time up to `end`.

    A task is first counted as filling every bin from that of its start to the one before that of its end. The
    two bins at its ends are then corrected, so adding a task takes the same time whatever its length.
    """

    def __init__(self, end: float, bins: int) -> None:
        self._scale = bins / end
        self._bins = bins
        self._steps = [0] * (bins + 1)
        self._corrections = [0.0] * (bins + 1)

    def add(self, start: float, seconds: float) -> None:
        left = min(max(0.0, start * self._scale), self._bins)
        right = min(max(0.0, (start + seconds) * self._scale), self._bins)
        first = int(left)
        last = int(right)
        self._steps[first] += 1
        self._steps[last] -= 1
        self._corrections[first] -= left - first
        self._corrections[last] += right - last

    def means(self) -> list[float]:
        counts = accumulate(self._steps)
        means = [count + correction for count, correction in zip(counts, self._corrections, strict=True)]
        return means[: self._bins]


class PoolRow:
    """One pool's tasks: each of them if they are drawn as bars, and otherwise only their load."""

    def __init__(self, pool: PoolStatistics, end: float, top: int, height: int, has_bars: bool) -> None:
        self.pool = pool
        self.short_name = pool.host.partition(".")[0][:12]
        self.top = top
        self.height = height
        self._end = end
        self._has_bars = has_bars
        self._tasks: list[tuple[EndedTask, str | None]] = []
        self._load = Load(end, _BINS)
        self._failed_bins: set[int] = set()

    def add(self, task: EndedTask, failed_item: str | None) -> None:
        """`failed_item` is None for a task that succeeded."""
        if self._has_bars:
            self._tasks.append((task, failed_item))
            return
        self._load.add(task.start, task.seconds)
        if failed_item is not None:
            share_of_run = (task.start + task.seconds) / self._end
            self._failed_bins.add(min(_BINS - 1, int(share_of_run * _BINS)))

    def bars(self) -> list[TaskBar]:
        """Failures come last, so that no other bar covers one."""
        lanes = max([self.pool.workers, *(task.worker + 1 for task, _ in self._tasks)])
        lane_height = self.height / lanes
        scale = _WIDTH / self._end
        bars = []
        for task, failed_item in self._tasks:
            has_failed = failed_item is not None
            narrowest = 3 if has_failed else 0.4
            bar = TaskBar(
                x=task.start * scale,
                y=task.worker * lane_height,
                width=max(task.seconds * scale - 0.8, narrowest),
                height=lane_height - 1,
                title=_title(task, failed_item),
                has_failed=has_failed,
            )
            bars.append(bar)
        return sorted(bars, key=lambda bar: bar.has_failed)

    def load_outline(self) -> str:
        """The commands of an SVG path around the area whose height is the share of busy workers."""
        steps = []
        for mean in self._load.means():
            share = min(1, max(0, mean) / self.pool.workers)
            steps.append(f"V{self.height * (1 - share):.1f}h{_BIN_WIDTH}")
        return f"M0 {self.height}{''.join(steps)}V{self.height}z"

    def failure_marks(self) -> str:
        """The commands of an SVG path with a small box above each bin in which a task failed."""
        lefts = [number * _BIN_WIDTH for number in sorted(self._failed_bins)]
        return "".join(f"M{left} 0h{_BIN_WIDTH}v6h-{_BIN_WIDTH}z" for left in lefts)


class Plot:
    """A row for each of the run's pools, above an axis of time."""

    left = _NAMES_WIDTH
    width = _WIDTH

    def __init__(self, run: RunHistory) -> None:
        statistics = run.statistics
        # Shorter names go first, so that node9 comes before node10.
        pools = sorted(statistics.pools.values(), key=lambda pool: (len(pool.host), pool.host))
        lanes = sum(pool.workers for pool in pools)
        self.has_bars = statistics.succeeded + statistics.failed <= _MOST_BARS and lanes <= _MOST_LANES
        self.nodes_left_out = max(0, len(pools) - _MOST_NODES)
        self.ticks = _ticks(statistics.last)
        self.height = 0
        rows = {}
        for pool in pools[:_MOST_NODES]:
            if self.has_bars:
                lane_height = max(4, min(16, 320 // lanes))
                height = max(16, lane_height * pool.workers)
            else:
                height = max(16, min(64, 400 // len(pools)))
            rows[pool.number] = PoolRow(pool, statistics.last, self.height, height, self.has_bars)
            self.height += height + _ROW_GAP
        self.rows = list(rows.values())

        # A live run has gone on since it was first read, and the tasks that it has added would not fit.
        known_tasks = sum(pool.tasks for pool in pools)
        for task, failure in islice(run.tasks(), known_tasks):
            if task.node in rows:
                rows[task.node].add(task, clip(failure["item"], 300) if failure else None)


def _title(task: EndedTask, failed_item: str | None) -> str:
    parts = []
    if failed_item is not None:
        parts.append(f"item {task.index} ({failed_item}) failed")
    elif task.index is not None:
        parts.append(f"item {task.index}")
    parts.append(duration(task.seconds))
    if task.peak_memory:
        parts.append(f"peak {byte_size(task.peak_memory)}")
    return ", ".join(parts)


def _unit(end: float) -> tuple[int, str]:
    """Its seconds and its name."""
    if end > 4 * 3600:
        return 3600, "h"
    if end > 300:
        return 60, "min"
    return 1, "s"


def _ticks(end: float) -> list[tuple[float, str]]:
    """The place and the label of each. They are a round number apart, and part the axis into ten pieces at most."""
    unit_seconds, unit_name = _unit(end)
    span = end / unit_seconds
    power = 10 ** math.floor(math.log10(span / 10))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= 10)
    ticks = []
    for count in range(int(span / step) + 1):
        value = count * step
        ticks.append((_NAMES_WIDTH + value / span * _WIDTH, f"{value:g} {unit_name}"))
    return ticks
