"""`nodewise status --html`: one page with no script and no link, whose size does not grow with the tasks."""

import math
from itertools import accumulate, islice
from typing import Any

from ..._base.text import byte_size, clip, counted, duration, listed
from ..._jobs.reporting.markup import document, escape, table
from ..statistics import PoolStatistics
from .history import EndedTask as Task
from .history import Facts, History, RunHistory
from .summary import headline, run_line, running_title

_WIDTH, _LEFT = 860, 130  # of the plot, and of the names beside it
_BINS = 215
_MOST_BARS, _MOST_LANES = 3000, 200  # past these, a node's row shows how many of its cores were busy
_MOST_RUNS, _MOST_NODES, _MOST_FAILURES, _MOST_GROUPS = 8, 256, 200, 50
_LONGEST_ITEM = 10_000


def render(history: History, facts: dict[str, Any]) -> str:
    parts = [f"<p class=quiet>{escape(facts['function'])}</p><p class=headline>{escape(headline(facts))}</p>"]
    if rows := [_task(each) + _cells(duration(each["seconds"])) for each in facts["running_tasks"]]:
        parts += [f"<h2>{running_title(facts)}</h2>", table(["Index", "Item", "Node", "For"], rows)]
    parts.append("<h2>Cores against time</h2>")
    drawn = [run.number for run in history.runs if run.statistics.last > 0][-_MOST_RUNS:]
    for run, about in reversed(list(zip(history.runs, facts["runs"], strict=True))):
        parts.append(f"<p>{escape(run_line(about))}</p>")
        if run.number in drawn:
            parts.append(_timeline(run))
    if facts["errors"]:
        parts += ["<h2>Failures</h2>", *_failures(facts)]
    for title, tasks in ("Slowest tasks", facts["slowest"]), ("Most memory", facts["largest"]):
        if rows := [_task(each) + _cells(duration(each["seconds"]), _memory(each)) for each in tasks]:
            parts += [f"<h2>{title}</h2>", table(["Index", "Item", "Node", "Time", "Peak memory"], rows)]
    return document(facts["folder"], "\n".join(parts))


def _failures(facts: Facts) -> list[str]:
    """Each error with its count, and then the failures, among which every error has its examples."""
    groups = facts["errors"][:_MOST_GROUPS]
    counts = [_cells(f"{group['count']:,}", group["error"], listed(group["hosts"])) for group in groups]
    examples = [example for group in groups for example in group["examples"]]
    others = [each for each in facts["failures"][: 2 * _MOST_FAILURES] if each not in examples]
    rows = [
        _task(each) + _error(each) + _cells(_memory(each)) for each in [*examples, *others][:_MOST_FAILURES]
    ]
    parts = [
        table(["Tasks", "Error", "Nodes"], counts),
        table(["Index", "Item", "Node", "Error", "Peak memory"], rows),
    ]
    if more := facts["failed"] - len(rows):
        parts.append(f"<p>And {more:,} more. <code>nodewise status --json</code> has a longer list.</p>")
    return parts


def _memory(task: Facts) -> str:
    return byte_size(task["peak_memory"]) if task["peak_memory"] else ""


def _cells(*values: object) -> list[str]:
    return list(map(escape, values))


def _task(task: Facts) -> list[str]:
    if task["index"] is None:
        return _cells("", "setup", task["host"])
    return _cells(task["index"], clip(task["item"], _LONGEST_ITEM), task["host"])


def _error(failure: Facts) -> list[str]:
    output = failure["output"] and f"Its output:\n{failure['output']}"
    if not (more := "".join(f"<pre>{escape(text)}</pre>" for text in (failure["trace"], output) if text)):
        return _cells(failure["error"])
    return [f"<details><summary>{escape(failure['error'])}</summary>{more}</details>"]


def _timeline(run: RunHistory) -> str:
    pools = sorted(
        ((pool.number, pool) for pool in run.statistics.pools.values()),
        key=lambda pair: (len(pair[1].host), pair[1].host),
    )
    lanes = sum(pool.workers for _, pool in pools)
    as_bars = run.statistics.succeeded + run.statistics.failed <= _MOST_BARS and lanes <= _MOST_LANES
    lane = max(4, min(16, 320 // lanes))
    top, rows = 0, []
    drawn = {node: _Row(pool, run.statistics.last, as_bars) for node, pool in pools[:_MOST_NODES]}
    for task, failure in islice(run.tasks(), sum(pool.tasks for _, pool in pools)):  # a live run has gone on
        if row := drawn.get(task[2]):
            row.add(task, failure)
    for row in drawn.values():
        pool = row.pool
        height = max(16, lane * pool.workers) if as_bars else max(16, min(64, 400 // len(pools)))
        name = f"{pool.host.partition('.')[0][:12]} ({pool.workers * pool.threads})"
        about = f"{pool.host}: {counted(pool.workers * pool.threads, 'core')}, {counted(pool.tasks, 'task')}"
        rows += [
            f'<g transform="translate({_LEFT} {top})"><title>{escape(about)}</title>',
            f'<text x="-8" y="{height / 2 + 4}" text-anchor="end">{escape(name)}</text>',
            f'<rect class="idle" width="{_WIDTH}" height="{height}"/>',
            row.bars(height) if as_bars else row.load(height),
            "</g>",
        ]
        top += height + 6
    rows += _axis(run.statistics.last, top)
    note = "each bar is a task" if as_bars else "the height is the share of a node's cores that were busy"
    note += f"; {len(pools) - _MOST_NODES:,} more nodes are not drawn" if len(pools) > _MOST_NODES else ""
    return (
        f'<svg viewBox="0 0 {_LEFT + _WIDTH + 30} {top + 22}" role="img" aria-label="Cores against time">'
        f"{''.join(rows)}</svg><p class=quiet>One row for each node (cores); {note}; failures are red.</p>"
    )


class _Row:
    """One pool's tasks: each of them if they are drawn as bars, and otherwise only their load."""

    def __init__(self, pool: PoolStatistics, end: float, as_bars: bool) -> None:
        self.pool, self._end, self._as_bars = pool, end, as_bars
        self._tasks: list[tuple[Task, Facts | None]] = []
        self._load = Load(end, _BINS)
        self._failed: set[int] = set()

    def add(self, task: Task, failure: Facts | None) -> None:
        if self._as_bars:
            return self._tasks.append((task, failure and {"item": clip(failure["item"], 300)}))
        self._load.add(task[0], task[1])
        if failure:
            self._failed.add(min(_BINS - 1, int((task[0] + task[1]) / self._end * _BINS)))

    def bars(self, height: int) -> str:
        lane = height / max([self.pool.workers, *(task[3] + 1 for task, _ in self._tasks)])
        scale, bars = _WIDTH / self._end, []
        for (start, seconds, _, worker, index, peak), failure in sorted(
            self._tasks, key=lambda pair: bool(pair[1])
        ):
            width = max(seconds * scale - 0.8, 3 if failure else 0.4)
            place = (
                f'x="{start * scale:.1f}" y="{worker * lane:.1f}" width="{width:.1f}" height="{lane - 1:.1f}"'
            )
            name = (
                "" if index is None else f"item {index}" + (f" ({failure['item']}) failed" if failure else "")
            )
            title = ", ".join(
                filter(None, [name, duration(seconds), f"peak {byte_size(peak)}" if peak else ""])
            )
            bars.append(
                f'<rect class="{"bad" if failure else "good"}" {place}><title>{escape(title)}</title></rect>'
            )
        return "".join(bars)

    def load(self, height: int) -> str:
        step, shares = (
            _WIDTH // _BINS,
            [min(1, max(0, mean) / self.pool.workers) for mean in self._load.means()],
        )
        outline = "".join(f"V{height * (1 - share):.1f}h{step}" for share in shares)
        failed = "".join(f"M{mark * step} 0h{step}v6h-{step}z" for mark in sorted(self._failed))
        return f'<path class="good" d="M0 {height}{outline}V{height}z"/><path class="bad" d="{failed}"/>'


class Load:
    """The mean number of running tasks in each of `bins` equal parts of the time up to `end`."""

    def __init__(self, end: float, bins: int) -> None:
        self._scale, self._bins = bins / end, bins
        self._partial, self._steps = [0.0] * (bins + 1), [0] * (bins + 1)

    def add(self, start: float, seconds: float) -> None:
        left = min(max(0.0, start * self._scale), self._bins)
        right = min(max(0.0, (start + seconds) * self._scale), self._bins)
        first, last = int(left), int(right)
        self._steps[first] += 1
        self._steps[last] -= 1
        self._partial[first] -= left - first
        self._partial[last] += right - last

    def means(self) -> list[float]:
        return [whole + part for whole, part in zip(accumulate(self._steps), self._partial, strict=True)][:-1]


def _axis(end: float, top: int) -> list[str]:
    size, unit = (3600, "h") if end > 4 * 3600 else (60, "min") if end > 300 else (1, "s")
    power = 10 ** math.floor(math.log10(end / size / 10))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if end / size / (power * factor) <= 10)
    marks = []
    for value in (count * step for count in range(int(end / size / step) + 1)):
        x = _LEFT + value * size / end * _WIDTH
        marks.append(f'<path class="tick" d="M{x:.1f} {top - 5}v6"/>')
        marks.append(f'<text x="{x:.1f}" y="{top + 15}" text-anchor="middle">{value:g} {unit}</text>')
    return marks
