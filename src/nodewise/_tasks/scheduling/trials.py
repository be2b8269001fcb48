"""Has other pools try the tasks that a suspect pool has failed, and sets that one aside if they succeed.

`health` has the rules for one pool.
"""

import time
from collections.abc import Callable, Collection

from ..._base.debug import debug
from ..._base.text import clip, counted, error_line, printable, warn
from ..messages import (
    DONE,
    ID,
    PAYLOAD,
    STATUS,
    Outcome,
    Report,
    Task,
    TaskId,
)
from ..payloads import load_task_error
from .link import Link
from .member import Member

_JOIN_SECONDS = 30.0  # how long failures are withheld for a pool that has yet to join
_MOST_TRIALS = 3  # of one task, on pools that have finished nothing


class Trials:
    """`members` is a live view of the fleet's pools, and `tell_set_aside` gets the name of each broken one."""

    def __init__(self, members: Collection[Member], tell_set_aside: Callable[[str], None] | None) -> None:
        self._members = members
        self._tell_set_aside = tell_set_aside
        self._suspects: dict[TaskId, list[Member]] = {}  # For a task, these have failed it.

    def may_have_another(self, task: Task) -> bool:
        return len(self._suspects.get(task[ID], ())) < _MOST_TRIALS

    def begin(self, suspect: Member) -> Task:
        """The first of the suspect's withheld tasks, which another pool is about to get."""
        task, outcome = suspect.health.withheld.popleft()
        suspect.health.on_trial[task[ID]] = outcome[PAYLOAD]
        self._suspects.setdefault(task[ID], []).append(suspect)
        return task

    def end(self, outcomes: list[Outcome], member: Member) -> None:
        """These outcomes count, so they tell about the suspects that failed the same tasks."""
        if not self._suspects:
            return
        for outcome in outcomes:
            for suspect in self._suspects.pop(outcome[ID], ()):
                error = suspect.health.on_trial.pop(outcome[ID], None)
                has_done_better = outcome[STATUS] == DONE and suspect is not member
                if error and has_done_better and not suspect.health.is_set_aside:
                    self._set_aside(suspect, error)

    def _set_aside(self, member: Member, error: bytes) -> None:
        member.health.is_set_aside = True
        example, _ = load_task_error(error, "")
        cause = clip(error_line(example), 500)
        failed = counted(member.health.failures, "task")
        debug(f"the pool on {member.slots.host} is set aside, after it failed {failed}")
        warn(
            printable(
                f"{member.slots.host} is set aside, and gets no more tasks. It failed {failed} that other nodes can "
                f"do, at no cost in retries. For example: {cause}"
            )
        )
        if self._tell_set_aside:
            self._tell_set_aside(member.name)

    def judge(self, link: Link, more_pools_come: bool, more_are_waiting: bool) -> list[Report]:
        """Reports of the withheld failures that count after all."""
        now = time.monotonic()
        doubtful = [member for member in self._members if member.health.withheld or member.health.is_suspect]
        if not doubtful:
            return []
        usual = [member for member in self._members if not member.offer.larger]
        trusted = [member for member in usual if not member.health.is_suspect and not member.drain]
        reports = []
        for member in doubtful:
            health = member.health
            has_company = (
                any(other is not member for other in trusted)
                or (health.is_set_aside and more_pools_come)
                or (not link.complete and now < health.first_failure + _JOIN_SECONDS)
            )
            released = health.verdict(now, has_company, bool(member.held), more_are_waiting)
            if released:
                self.end(released, member)
                reports.append(member.latest._replace(outcomes=released))
        return reports
