"""Tells a broken node from bad items.

A node with a missing mount fails each task at once, so it is always free, and would fail the whole queue. So the
failures of a pool that has finished nothing are withheld. After several, the pool rests and others try those tasks.
If one succeeds there, the pool is set aside. If they all fail there, or no other pool can do better, they were bad.
"""

from collections import deque
from dataclasses import dataclass, field

from ..messages import STATUS, UNPREPARED, Outcome, Task, TaskId

_SEVERAL = 3
_FIRST_REST = 0.5
_LINGER = 2.0  # how long a first failure is withheld when no task is waiting, for others to follow it


@dataclass
class Health:
    """What one pool's successes and failures have shown so far."""

    has_finished: bool = False
    is_set_aside: bool = False
    failures: int = 0
    unprepared: bool = False  # a setup has failed
    withheld: deque[tuple[Task, Outcome]] = field(default_factory=deque)
    # The tasks that it failed and that other pools are now trying, each with the error that it had here.
    on_trial: dict[TaskId, bytes] = field(default_factory=dict)
    first_failure: float = 0.0
    rests_until: float = 0.0

    @property
    def is_suspect(self) -> bool:
        return self.is_set_aside or self.unprepared or self.failures >= _SEVERAL

    def is_resting(self, now: float) -> bool:
        return self.is_set_aside or now < self.rests_until

    def withholds(self, task: Task, outcome: Outcome, now: float) -> bool:
        """Note a failure, and say whether it waits for a verdict."""
        self.unprepared |= outcome[STATUS] == UNPREPARED
        if self.has_finished and not self.is_suspect:
            return False
        if not self.failures:
            self.first_failure = now
        self.failures += 1
        self.withheld.append((task, outcome))
        if self.is_suspect:
            # It gets new tasks ever more rarely. It may be healthy, while the others' first tasks take hours.
            self.rests_until = now + max(_FIRST_REST, now - self.first_failure)
        return True

    def note_success(self) -> None:
        self.has_finished = True
        if not (self.unprepared or self.is_set_aside):
            self._clear()

    def verdict(self, now: float, has_company: bool, has_work: bool, more_are_waiting: bool) -> list[Outcome]:
        """The withheld failures that must count after all. `has_company`: a pool that is no suspect could try them."""
        more_may_follow = more_are_waiting or (has_work and now < self.first_failure + _LINGER)
        if self.is_suspect:
            if has_company and (self.withheld or self.on_trial or self.is_set_aside):
                return []
            self._clear()
        elif has_company and not self.has_finished and more_may_follow:
            return []
        released = [outcome for _, outcome in self.withheld]
        self.withheld.clear()
        return released

    def _clear(self) -> None:
        """End all suspicion."""
        self.failures = 0
        self.rests_until = 0.0
        self.unprepared = False
        self.is_set_aside = False
        self.on_trial.clear()
