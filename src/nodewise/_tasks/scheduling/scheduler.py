"""The one thread that keeps runs going: it gives their tasks to an engine, and brings each its own news.

A plain map is a scheduler with one run. An executor is a scheduler whose first run is its futures, and each map on
it is one more run. The callers' own threads only read items and take results. So a slow iterable or a slow consumer
delays no record and no timeout, and Ctrl-C never lands in the middle of a write.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from ..._base.errors import NodewiseError
from ..._base.text import printable, warn
from .. import policy
from ..messages import ID, WORK, Engine, Report, Task, Work
from .stack_requests import StackRequests
from .task_run import RunPhase, TaskRun

Start = Callable[[Work], Engine]  # It makes an engine whose workers load this work before any other.

_FIRST_DEMAND = 16
_TICK = 0.05
_FINISH_SECONDS = 10.0  # After its grace, a run waits this long for its last tasks to come back.


class Scheduler:
    """It lasts as long as its `main` run, and starts its engine when any run first has a task.

    Other threads may use `add`, `wake`, `wake_if_short`, `demand` and `wanted_by`.
    """

    def __init__(self, start: Start, main: TaskRun) -> None:
        self._start = start
        self._main = main
        self._engine: Engine | None = None
        self._queue: deque[Task] = deque()  # The engine takes its tasks from here.
        self._runs = [main]  # The one whose tasks were taken longest ago comes first.
        self._deadlines: dict[TaskRun, float] = {}  # How long each run that is ending is waited for.
        self._is_shared = False  # Whether the engine has ever had another work than the main run's.
        self._notices: set[str] = set()
        self._stacks = StackRequests(main.statistics)

        self._lock = threading.RLock()  # It makes sure that no run arrives after the last look for one.
        self._is_open = True
        self._arrivals: deque[TaskRun] = deque()
        self._numbers = itertools.count(main.work.number + 1)

        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="nodewise-map", daemon=True)
        main.attach(self._thread, self.wake)
        self._thread.start()

    def add(self, run: TaskRun) -> None:
        """Let a run that has no item yet share the workers, which were made for the needs of the main run."""
        base = self._main.work
        run.work = run.work._replace(
            number=next(self._numbers), needs=base.needs, needs_folder=base.needs_folder
        )
        with self._lock:
            if self._is_open:
                run.attach(self._thread, self.wake)
                self._arrivals.append(run)
                return
        self._pass_on(run)

    def wake(self) -> None:
        if threading.current_thread() is self._thread:
            return
        if self._engine:
            self._engine.wake()
        else:
            self._woken.set()

    def wake_if_short(self) -> None:
        """A run has new tasks. They can wait for the next step if the engine has plenty."""
        if self._room() > 0:
            self.wake()

    @property
    def demand(self) -> int:
        """How many tasks a run should have waiting."""
        if not self._engine:
            return _FIRST_DEMAND
        return max(_FIRST_DEMAND, self._engine.demand)

    def wanted_by(self, run: TaskRun) -> int:
        """How many more tasks of this run would keep the workers busy."""
        waiting = len(run.queue)
        if run is self._main:
            waiting += len(self._queue)
        return self.demand - waiting

    def _room(self) -> int:
        """How many more tasks a shared queue should have. It is kept short, so that every run gets its turn."""
        demand = self._engine.demand if self._engine else 0
        return max(1, demand // 2) - len(self._queue)

    def _serve(self) -> None:
        main = self._main
        main.guarded(self._run_to_the_end)
        with self._lock:
            self._is_open = False
        self._admit()
        for run in self._others():
            self._release(run)
        main.end()

    def _run_to_the_end(self) -> None:
        with self._stacks.answering():
            self._main.guarded(self._step_until_over)
            self._finish_engine()

    def _step_until_over(self) -> None:
        while True:
            self._admit()
            for run in self._runs:
                if run.supplier:
                    run.guarded(run.supplier.supply, self._room() - len(run.queue), self._engine)
            for run in self._others():
                if run.is_cut_short() or run.is_finished():
                    self._wind_down(run)
            if self._is_over():
                return
            self._line_up()
            self._step()

    def _others(self) -> list[TaskRun]:
        return [run for run in self._runs if run is not self._main]

    def _admit(self) -> None:
        while self._arrivals:
            self._runs.append(self._arrivals.popleft())

    def _is_over(self) -> bool:
        if self._main.is_cut_short():
            return True
        # A run that has no task is not waited for, since it may be an `imap` that nobody reads any more.
        return self._main.is_finished() and not any(run.has_tasks for run in self._runs)

    def _line_up(self) -> None:
        """Move tasks from the runs' queues to the engine's."""
        for run in self._runs:
            if run.urgent and run.phase is RunPhase.RUNNING:
                run.in_flight += len(run.urgent)
                self._queue.extendleft(reversed(run.urgent))
                run.urgent.clear()
        waiting = [run for run in self._runs if run.queue and run.phase is not RunPhase.ENDING]
        for place, run in enumerate(waiting):
            if run.phase is RunPhase.NEW:
                self._introduce(run)
            count = len(run.queue)
            if len(self._runs) > 1:
                count = min(count, math.ceil(self._room() / (len(waiting) - place)))
            if count > 0:
                run.in_flight += count
                self._queue.extend(policy.pop_left(run.queue, count))
                self._runs.remove(run)
                self._runs.append(run)

    def _introduce(self, run: TaskRun) -> None:
        """Tell the engine of a run's work."""
        if not self._engine:
            self._engine = self._start(self._main.work)
            self._main.phase = RunPhase.RUNNING
        if run is not self._main:
            self._is_shared = True
            self._engine.add(run.work)
            run.phase = RunPhase.RUNNING

    def _step(self) -> None:
        if self._engine:
            for report in self._engine.step(self._queue):
                self._main.guarded(self._share_out, report)
        elif self._woken.wait(_TICK):
            self._woken.clear()
        self._keep_up()

    def _keep_up(self) -> None:
        for run in self._runs:
            run.guarded(run.keep_up)
        if self._engine and self._stacks.is_new():
            self._engine.ask_for_stacks()

    def _share_out(self, report: Report) -> None:
        """Give each run its part of a report, and act on what concerns them all."""
        host = report.slots.host
        for notice in report.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                warn(printable(f"on {host}, {notice}"))
        for run in self._runs:
            if run.phase is not RunPhase.NEW:
                run.guarded(run.absorb, _part_for(run.work.number, report) if self._is_shared else report)
        self._stacks.note(report)
        if report.error:
            self._main.abort(report.error, host)

    def _wind_down(self, run: TaskRun) -> None:
        """Stop the tasks of a run that is over while others go on, and end it once they have all come back."""
        number = run.work.number
        if self._engine and run.phase is RunPhase.RUNNING:
            grace = run.begin_ending()
            self._engine.cancel(number, grace)
            self._deadlines[run] = time.monotonic() + grace + _FINISH_SECONDS
        # This is done at every step, since the engine may put tasks back.
        kept = [task for task in self._queue if task[ID][WORK] != number]
        run.in_flight -= len(self._queue) - len(kept)
        self._queue = deque(kept)
        if not run.in_flight or time.monotonic() > self._deadlines[run]:
            self._deadlines.pop(run, None)
            self._runs.remove(run)
            run.end()

    def _finish_engine(self) -> None:
        """End all workers, and record what they finish meanwhile."""
        if not self._engine:
            return
        for report in self._engine.finish(self._main.begin_ending()):
            self._main.guarded(self._share_out, report)
            self._main.guarded(self._keep_up)

    def _release(self, run: TaskRun) -> None:
        """Deal with a run that has outlived the engine."""
        if not run.is_cut_short() and run.has_tasks:
            run.error = self._why_it_ended()
        if run.is_cut_short() or run.is_finished():
            run.end()
        else:
            self._pass_on(run)

    def _pass_on(self, run: TaskRun) -> None:
        """Give a run a scheduler with no workers. It may need none: the rest of its results may be recorded."""

        def refuse(_: Work) -> Engine:
            raise self._why_it_ended()

        run.phase = RunPhase.NEW
        try:
            Scheduler(refuse, run)
        except RuntimeError:  # Python starts no thread while it exits.
            run.error = self._why_it_ended()
            run.end()

    def _why_it_ended(self) -> BaseException:
        return self._main.error or NodewiseError("The executor that this map runs on has been shut down.")


def _part_for(number: int, report: Report) -> Report:
    """What a report says about the tasks of one work."""
    if not (report.outcomes or report.active or report.saved):
        return report
    return report._replace(
        outcomes=[outcome for outcome in report.outcomes if outcome[ID][WORK] == number],
        active=tuple((id, start) for id, start in report.active if id[WORK] == number),
        saved=tuple(id for id in report.saved if id[WORK] == number),
    )
