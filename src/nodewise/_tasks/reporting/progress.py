"""Tells the user how a run is going: a bar on a terminal, and plain lines elsewhere."""

import html
import os
import sys
from functools import partial
from typing import Any

from ..._base.debug import swallow
from ..._base.text import clip, counted, duration, label, printable
from ..._schedulers import current
from ..failures import Failure
from ..messages import Size
from ..sizes import described
from ..statistics import LONG_TASK, RunningTask, Statistics

_BAR_AFTER = 0.5
_BAR_EVERY = 0.2
_NOTEBOOK_EVERY = 5.0  # This is the longest pause between a notebook's updates.
_LINE_AFTER = 10.0
_LINE_EVERY = 300.0  # The pause between lines doubles until it is this long.
_FAILURES_TOLD = 5
_NOTE_EVERY = 10.0


class Progress:
    def __init__(self, statistics: Statistics, wanted: bool | None) -> None:
        self._statistics = statistics
        self._on = not os.environ.get("NODEWISE_TASK") if wanted is None else wanted
        self._terminal = False
        with swallow(AttributeError, ValueError):
            self._terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._notebook = self._on and not self._terminal and _in_notebook()
        self._due = _BAR_AFTER if self._terminal or self._notebook else _LINE_AFTER
        self._note_due = 0.0
        self._grown = 0
        self._counter: Any = None
        self._display: Any = None
        self._bar: Any = None

    def tick(self) -> None:
        now = self._statistics.now
        if now >= self._note_due:
            self._note_for_job(is_last=False)
        if not self._on or now < self._due:
            return
        if self._terminal:
            self._due = now + _BAR_EVERY
            with swallow(OSError, ValueError):
                self._draw()
        elif self._notebook:
            # The notebook's server limits the rate of messages.
            self._due = now + min(max(_BAR_EVERY, now / 100), _NOTEBOOK_EVERY)
            self._show()
        else:
            self._due = now + min(now, _LINE_EVERY)
            self._say(state(self._statistics))

    def failed(self, failure: Failure) -> None:
        if self._statistics.failed <= _FAILURES_TOLD:
            self._say(f"failed: {failure}")

    def grown(self, index: int, item: Any, growth: Size) -> None:
        self._grown += 1
        if self._grown <= _FAILURES_TOLD:
            which = printable(f"item {index} ({clip(label(item), 80)})")
            self._say(f"{which} has outgrown its job, and gets one with {described(growth)}.")

    def close(self) -> None:
        self._note_for_job(is_last=True)
        if self._display:
            self._show()
        if self._bar:
            with swallow(OSError, ValueError):
                self._bar.stop()
            self._bar = None
        self._say(summary(self._statistics))

    def _note_for_job(self, *, is_last: bool) -> None:
        """For `nodewise jobs`."""
        statistics = self._statistics
        self._note_due = statistics.now + _NOTE_EVERY
        if current.own_job() and not os.environ.get("NODEWISE_TASK"):
            from ..._jobs.task_counts import MapCounter
            from ..._recovery import notes

            self._counter = self._counter or MapCounter()
            done = statistics.skipped + statistics.succeeded
            if is_last or not notes.is_held_up():
                notes.write_soon(partial(self._counter.note, done, statistics.total))

    def _show(self) -> None:
        """A notebook's own bar, which needs no widgets."""
        statistics = self._statistics
        line = state(statistics)
        share = f' value="{statistics.settled}" max="{statistics.total}"' if statistics.total else ""
        bar = {"text/html": f"<progress{share}></progress> {html.escape(line)}", "text/plain": line}
        if self._display:
            self._display.update(bar, raw=True)
        else:
            self._display = sys.modules["IPython.display"].display(bar, raw=True, display_id=True)

    def _draw(self) -> None:
        statistics = self._statistics
        if not self._bar:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(file=sys.stderr),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", total=statistics.total)
            self._bar.start()
        self._bar.update(
            0,
            description=state(statistics),
            total=statistics.total,
            completed=statistics.settled,
            refresh=True,
        )

    def _say(self, line: str) -> None:
        with swallow(AttributeError, OSError, ValueError):  # A closed log must not cost a result.
            if self._bar:
                self._bar.console.out(f"nodewise: {line}", highlight=False)
            elif self._on:
                sys.stderr.write(f"nodewise: {line}\n")
                sys.stderr.flush()


def _in_notebook() -> bool:
    if "IPython.display" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _name(task: RunningTask) -> str:
    what = "setup" if task.index is None else f"item {task.index} ({clip(label(task.item), 80)})"
    return printable(f"{what} on {task.host}")


def _per_second(rate: float) -> str:
    if rate < 10:
        return f"{rate:.2g}/s"
    return f"{rate:,.0f}/s"


def state(statistics: Statistics) -> str:
    now = statistics.now
    longest = max(statistics.running_tasks(), key=lambda task: task.seconds, default=None)
    of_total = "" if statistics.total is None else f"/{statistics.total:,}"
    parts = [f"{statistics.settled:,}{of_total} tasks"]
    rate = statistics.rate(now)
    if rate is not None:
        parts.append(_per_second(rate))
    left = statistics.seconds_left(now, longest.seconds if longest else 0.0)
    if left is not None:
        parts.append(f"{duration(left)} left")
    busy, cores = statistics.cores()
    parts += [f"{statistics.failed:,} failed", f"{busy:,}/{cores:,} cores busy"]
    line = ", ".join(parts)
    if longest and longest.seconds >= LONG_TASK:
        line += f"; {_name(longest)} has run for {duration(longest.seconds)}"
    return line


def summary(statistics: Statistics) -> str:
    line = f"{counted(statistics.succeeded, 'task')} done in {duration(statistics.now)}"
    others = {
        "recorded earlier": statistics.skipped,
        "failed": statistics.failed,
        "unfinished": statistics.remaining,
    }
    for what, count in others.items():
        if count:
            line += f", {count:,} {what}"
    share = statistics.share_busy()
    if share is None:
        return f"{line}."
    cores = counted(statistics.most_cores(), "core")
    nodes = counted(len(statistics.hosts()), "node")
    start_up = duration(max(0, statistics.first or 0))  # An earlier driver may have started a task.
    return f"{line}; {cores} on {nodes}, {share:.0%} busy after a start-up of {start_up}."
