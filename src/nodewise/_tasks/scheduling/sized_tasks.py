"""A fleet's tasks that not every pool can hold: which pool gets which, and which fit nowhere."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Protocol

from .. import policy, sizes
from ..messages import ID, ITEM, WORK, JobSize, Needs, Offer, Size, Sized, Task, TaskId
from ..sizes import Backlog, size_of
from .member import Member

_LEAST_WINDOW = 256  # The next task is chosen among at least this many.
_MOST_LARGER = 100_000
_MOST_PLANNED = 1000  # Jobs are planned for this many of the larger tasks.


class JobSizes(Protocol):
    """What a link has if it can get a job of any size."""

    @property
    def usual(self) -> Size:
        """What one node of a usual job has, as far as is known."""

    @property
    def version(self) -> object:
        """It changes whenever `usual`, `as_asked` or `why_not` may give another answer."""

    def as_asked(self, size: Size) -> Size:
        """With the time limit that its own timeout calls for."""

    def why_not(self, size: Size) -> str | None:
        """Why no job can be had for such a task."""

    def of_job(self, offer: Offer) -> JobSize: ...

    def want(self, usual_jobs: float, larger: list[Size]) -> None:
        """The packed tasks that wait would fill that many usual jobs, and these wait for larger ones."""


class SizedTasks:
    """Tasks that are all alike never come here, unless one outgrows its job."""

    def __init__(self, needs: Needs, jobs: JobSizes | None, members: Mapping[str, Member]) -> None:
        self._needs = needs
        self._jobs = jobs
        self._members = members
        self._usual = Backlog()
        self._larger = Backlog()
        self._refused: list[tuple[TaskId, str]] = []
        # These are the sizes of the nodes, once all have joined, where no larger job can be had.
        self._rooms: list[Size] = []
        self._sorted_by: object = None

    @property
    def waiting(self) -> int:
        """How many wait for a usual pool."""
        return len(self._usual)

    def waits_for(self, member: Member) -> bool:
        return bool(self._backlog_of(member))

    def sort(self, queue: deque[Task], window: int, is_complete: bool) -> None:
        """Take the tasks that are to be packed from the left of the queue."""
        if not self._jobs and not self._needs.varying:
            return
        if not self._jobs:
            rooms = {member.slots.room for member in self._members.values()} if is_complete else set()
            self._rooms = sorted(room for room in rooms if room)
        sorted_by = self._jobs.version if self._jobs else self._rooms
        if sorted_by != self._sorted_by:
            self._sorted_by = sorted_by
            for task in self._usual.take_all() + self._larger.take_all():
                self._add(task, queue)
        while queue and len(self._usual) < max(window, _LEAST_WINDOW) and len(self._larger) < _MOST_LARGER:
            if not self._needs.varying and not self._is_larger(queue[0]):
                break
            self._add(queue.popleft(), queue)

    def without_larger(self, tasks: list[Task], queue: deque[Task]) -> list[Task]:
        """These were taken for a usual pool whose tasks are all alike. Those that are too large for it stay here."""
        if not self._jobs or set(map(type, map(itemgetter(ITEM), tasks))) <= {bytes}:
            return tasks
        for task in filter(self._is_larger, tasks):
            self._add(task, queue)
        return list(itertools.filterfalse(self._is_larger, tasks))

    def suits(self, member: Member, task: Task) -> bool:
        if self._is_larger(task) != bool(member.offer.larger):
            return False
        return not member.slots.room or sizes.fits(self._size(task), member.slots.room)

    def take(self, member: Member, workers: int, all_workers: int) -> list[Task]:
        """The next tasks of a pool that packs them, and that can run `workers` at once."""
        room = member.slots.room
        backlog = self._backlog_of(member)
        if not room or not workers or not backlog:
            return []
        neighbours = self._sharing_memory(member)
        free = self.free(member, neighbours)
        tasks: list[Task] = []
        while len(member.held) + len(tasks) < workers:
            # The node will keep room for an overdue task as that comes free, so it gets only one such.
            is_due = backlog.overdue(all_workers) and min(free) >= 0
            task = backlog.take_oldest(free if neighbours else room) if is_due else None
            task = task or backlog.take_largest(free)
            if not task:
                break
            tasks.append(task)
            free = sizes.without(free, [size_of(task[ITEM])])
        if not neighbours and not member.offer.larger:
            waiting = max(0, len(member.held) - member.latest.running)
            spare = min(member.reserve, policy.fair_share(len(backlog), workers, all_workers)) - waiting
            tasks += filter(None, (backlog.take_oldest(room) for _ in range(spare)))
        return tasks

    def free(self, member: Member, neighbours: Iterable[Member] = ()) -> Size:
        assert member.slots.room
        held = [size_of(payload) for _, payload in member.held.values()]
        held += [Size(memory=size_of(item).memory) for each in neighbours for _, item in each.held.values()]
        return sizes.without(member.slots.room, held)

    def should_give_back(self, member: Member) -> bool:
        """Whether its waiting tasks may start sooner on another pool, which has run out of tasks."""
        if self.waits_for(member) or len(member.held) <= member.latest.running:
            return False
        return any(
            other is not member and other.slots.room and len(other.held) <= other.latest.running
            for other in self._members.values()
        )

    def ask_for_jobs(self, also_waiting: deque[Task]) -> int:
        """Returns how many of `also_waiting` need a larger job."""
        if not self._jobs:
            return 0
        for task in list(filter(self._is_larger, also_waiting)):
            problem = self._jobs.why_not(self._size(task))
            if problem:
                also_waiting.remove(task)
                self._refused.append((task[ID], problem))
        others = list(filter(self._is_larger, also_waiting))
        larger = itertools.islice(itertools.chain(others, self._larger), _MOST_PLANNED)
        total, usual = self._usual.total, self._jobs.usual
        shares = total.gpus / max(1, usual.gpus), total.cpus / usual.cpus, total.memory / usual.memory
        self._jobs.want(max(shares), list(map(self._size, larger)))
        return len(others)

    def take_refused(self) -> tuple[tuple[TaskId, str], ...]:
        refused = tuple(self._refused)
        self._refused.clear()
        return refused

    def take_work(self, number: int) -> list[Task]:
        def is_of_work(task: Task) -> bool:
            return task[ID][WORK] == number

        return self._usual.take_all(is_of_work) + self._larger.take_all(is_of_work)

    def _backlog_of(self, member: Member) -> Backlog:
        return self._larger if member.offer.larger else self._usual

    def _sharing_memory(self, member: Member) -> list[Member]:
        owner = policy.memory_owner(member.offer)
        on_host = [other for other in self._members.values() if other.offer.host == member.offer.host]
        return [
            other for other in on_host if other is not member and policy.memory_owner(other.offer) == owner
        ]

    def _size(self, task: Task) -> Size:
        size = sizes.at_least(size_of(task[ITEM]), self._needs.size)
        return self._jobs.as_asked(size) if self._jobs else size

    def _is_larger(self, task: Task) -> bool:
        if not self._jobs or not isinstance(task[ITEM], Sized):
            return False
        return not sizes.fits(self._size(task), self._jobs.usual)

    def _add(self, task: Task, queue: deque[Task]) -> None:
        size = self._size(task)
        is_larger = self._is_larger(task)
        problem = None
        if self._jobs and is_larger:
            problem = self._jobs.why_not(size)
        elif self._rooms:
            problem = sizes.why_too_large(size, self._rooms, "any node offers")
        if problem:
            self._refused.append((task[ID], problem))
        elif is_larger:
            self._larger.add(task, size)
        elif self._needs.varying:
            self._usual.add(task, size)
        else:
            queue.append(task)
