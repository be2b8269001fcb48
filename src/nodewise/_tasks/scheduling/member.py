"""The one record of a pool in a fleet: which tasks it holds, and what it costs them when it leaves."""

import math
import time
from dataclasses import dataclass, field

from ..._base.errors import NodewiseError
from ..._base.text import duration
from ..messages import (
    INDEX,
    LOST,
    OUT_OF_MEMORY,
    OUTLASTED,
    SETUP,
    Drain,
    Offer,
    Outcome,
    Report,
    Slots,
    Task,
    TaskId,
    Work,
)
from ..payloads import dump_task_error
from .health import Health


class KilledForMemory(str):
    """The reason for a pool's loss, if the scheduler says that its job ran out of memory."""


def outlasted(id: TaskId, worker: int, start: float, seconds: float) -> Outcome:
    error = NodewiseError(
        f"it outlasted two whole jobs without saving (it ran for {duration(seconds)} in the last), and can have no "
        "longer one. Give the jobs a longer time limit, or have it save with nw.Checkpoints when "
        "nw.should_stop() is true."
    )
    return id, OUTLASTED, worker, start, seconds, dump_task_error(error), 0


@dataclass
class Member:
    name: str
    offer: Offer
    slots: Slots
    latest: Report  # without its outcomes
    held: dict[TaskId, Task] = field(default_factory=dict)  # in the order in which it starts them
    health: Health = field(default_factory=Health)
    reserve: int = 0  # how many tasks it should have waiting
    sent: float | None = None  # when it got its latest order
    awaited: bool = False  # whether it owes the answer to that order
    was_hurried: bool = False  # whether that order came before its time
    period: float = 0.02  # how long it takes to serve it
    # For its next order.
    works: list[Work] = field(default_factory=list)
    cancelled: list[tuple[int, float]] = field(default_factory=list)
    stacks: bool = False
    # For when it leaves.
    drain: Drain | None = None
    deadline: float = math.inf
    saved: set[TaskId] = field(default_factory=set)
    joined: float = field(default_factory=time.monotonic)
    first_start: float = math.inf  # of any task, by its own clock

    def room(self, now: float) -> int:
        """How many tasks it can run at once."""
        if self.drain or self.health.is_resting(now):
            return 0
        return self.slots.size - self.latest.blocked

    def leave(self, drain: Drain) -> None:
        before = self.drain or drain
        self.drain = drain._replace(warn=drain.warn or before.warn, expires=drain.expires or before.expires)
        self.deadline = min(self.deadline, time.monotonic() + drain.grace)

    def note(self, report: Report) -> None:
        self.latest = report._replace(outcomes=[], saved=(), notices=(), stacks=None, name=self.name)
        if self.saved or report.saved:
            self.saved = self.saved.union(report.saved) & self.held.keys()
        if self.first_start == math.inf:
            self.first_start = report.first_start

    def was_long(self, seconds: float) -> bool:
        """Whether a task that the time limit ended after this long needs a newly joined pool for its next try."""
        return bool(self.drain and self.drain.expires) and seconds > (time.monotonic() - self.joined) / 2

    def outlasted(self, id: TaskId, worker: int, start: float, seconds: float) -> Outcome | None:
        """The failure of a task that was cut by the time limit, if it had the job's whole time and saved nothing."""
        began_with_the_job = start <= self.first_start + seconds / 10
        if id in self.saved or not self.was_long(2 * seconds) or not began_with_the_job:
            return None
        return outlasted(id, worker, start, seconds)

    def lost(self, reason: str) -> list[Outcome]:
        """The failures of the tasks that it had started, which no longer count as held."""
        in_setup = sum(id[INDEX] == SETUP for id, _ in self.latest.active)
        known_to_run = [id for id, _ in self.latest.active if id in self.held]
        # A task may take its node down before any report names it. But it is among the first that the node holds.
        in_order_of_start = list(dict.fromkeys([*known_to_run, *self.held]))
        charged = in_order_of_start[: max(0, self.slots.size - in_setup)]
        for id in charged:
            del self.held[id]
        if isinstance(reason, KilledForMemory):
            error = dump_task_error(NodewiseError(f"its job was killed for lack of memory ({reason})."))
            peak = self.slots.memory if len(charged) == 1 else 0
            return [(id, OUT_OF_MEMORY, 0, self.latest.now, 0.0, error, peak) for id in charged]
        error = dump_task_error(NodewiseError(f"its node was lost ({reason})."))
        return [(id, LOST, 0, self.latest.now, 0.0, error, 0) for id in charged]
