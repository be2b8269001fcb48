"""What has become of a pool's tasks: its workers' answers, and the failures of those that could give none."""

import signal
from collections import deque
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from ..._base.errors import NodewiseError, TimedOut
from ..._base.text import byte_size
from .. import messages
from ..messages import (
    BROKE,
    DONE,
    ID,
    KILLED,
    NO_MEMORY,
    OUT_OF_MEMORY,
    RAISED,
    STATUS,
    STOPPED,
    Outcome,
    Slots,
    Task,
)
from ..payloads import dump_task_error
from .gpu_health import GpuHealth
from .memory import MemoryKills
from .process import WorkerProcess


class Ending(NamedTuple):
    """How a worker has ended in the midst of a task. If it neither `died` nor was `overdue`, it was told to stop."""

    died: bool
    overdue: TimedOut | None
    code: int  # its exit status, which is negative for a signal
    how: str  # the same in words
    seconds: float  # for which the task had run
    stack: str
    output: str


class Outcomes:
    """`workers` is a live view of the pool's workers."""

    def __init__(self, slots: Slots, gpus: GpuHealth, workers: Iterable[WorkerProcess]) -> None:
        self.ready: list[Outcome] = []  # These go into the next report.
        self.notices: list[str] = []
        self.kills = MemoryKills()
        self._slots = slots
        self._gpus = gpus
        self._workers = workers
        self._returned: list[Task] = []

    def take(self) -> list[Outcome]:
        ready = self.ready
        self.ready = []
        return ready

    def put_back(self, queue: deque[Task]) -> None:
        """The tasks that were taken back from workers go to the front of the queue."""
        if self._returned:
            queue.extendleft(sorted(self._returned, reverse=True))
            self._returned.clear()

    def collect(self, worker: WorkerProcess) -> None:
        """Take in what the worker has answered since the last call."""
        outcomes = worker.answers()
        if self._slots.gpus[worker.number] and any(outcome[STATUS] == DONE for outcome in outcomes):
            self._gpus.note_success(worker.number)
        if outcomes and worker.broken_by and outcomes[-1][STATUS] == BROKE:
            last = outcomes.pop()
            if self._slots.gpus[worker.number] and self._gpus.excuses(worker.number, last[ID]):
                self._returned.append(worker.broken_by)
            else:
                outcomes.append((last[ID], RAISED, *last[messages.WORKER :]))
        if any(map(itemgetter(STATUS), outcomes)):
            outcomes = [self._with_cause(outcome, worker) for outcome in outcomes]
        self.ready += outcomes
        if worker.notices:
            self.notices += worker.notices
            worker.notices.clear()

    def _with_cause(self, outcome: Outcome, worker: WorkerProcess) -> Outcome:
        """Only the kernel's count tells a kill for memory from any other SIGKILL."""
        id, status, number, start, seconds, payload, peak = outcome
        is_failure = status in (RAISED, NO_MEMORY)
        if not is_failure or not self.kills.explains(start, was_killed=status == NO_MEMORY):
            return outcome
        return id, OUT_OF_MEMORY, number, start, seconds, payload, self._peak_at_kill(worker, peak)

    def _peak_at_kill(self, worker: WorkerProcess, seen: int) -> int:
        """It was last measured well before its end. With no task beside it, it has wanted more than the limit."""
        has_company = any(other.busy for other in self._workers if other is not worker)
        return seen if has_company and not worker.alone else max(seen, self._slots.memory)

    def take_back(self, worker: WorkerProcess, keep: int) -> None:
        while len(worker.batch) > keep:
            self._returned.append(worker.batch.pop())

    def add_cut_short(self, worker: WorkerProcess, ending: Ending) -> None:
        """Answer for the task that the worker was running, and take back the rest of its batch."""
        status = STOPPED
        peak = worker.peak
        error: Exception | None = ending.overdue
        if ending.overdue:
            status = RAISED
        elif ending.died:
            status = NO_MEMORY if ending.code == -signal.SIGKILL else KILLED
            how = ending.how
            if status == NO_MEMORY and self.kills.explains(worker.since, was_killed=True):
                status = OUT_OF_MEMORY
                peak = self._peak_at_kill(worker, peak)
                limit = f" at the limit of {byte_size(self._slots.memory)}" if self._slots.memory else ""
                how = how.replace(", perhaps for lack of memory", f" for lack of memory{limit}")
            error = NodewiseError(f"its process {how}.")
        payload = dump_task_error(error, stack=ending.stack, output=ending.output) if error else b""
        id, _ = worker.batch.popleft()
        self.ready.append((id, status, worker.number, worker.since, ending.seconds, payload, peak))
        self.take_back(worker, keep=0)
