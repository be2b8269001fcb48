"""The sizes of a run's worker jobs. Most are the user's own, and a task that those cannot hold gets a larger one."""

import math
from collections import Counter
from collections.abc import Sequence

from ...._base.arguments import LONGEST_TIME
from ...._base.errors import BadValue
from ... import policy, sizes
from ...messages import JobSize, Needs, Offer, Size
from ...sizes import ANY, UNLIMITED

_OWN_SECONDS = 180.0  # A job takes this long to start, and to leave before its limit.


class Sizing:
    """The fleet's `JobSizes`. In a job's `Size`, 0 is for what stays as the user's options have it.

    The queue's thread calls `prepare`, `plan` and `note_refusal`. They only replace values that the fleet reads.
    """

    def __init__(self, asked: Size, needs: Needs, *, names_memory: bool) -> None:
        self._needs = needs
        self._names_memory = names_memory
        self._asked = asked
        self.usual = sizes.at_least(asked, needs.size)
        self.raised = Size()  # what the usual jobs get beyond the user's options, so that every task fits
        self.usual_jobs = 0.0  # how many more of them the packed tasks would fill
        self.larger: list[Size] = []  # the tasks that wait for a larger job
        self.limits: dict[str, float] = {}  # each job's time limit, by its id
        self._nodes: tuple[Size, ...] = ()
        self._refusals: tuple[tuple[Size, str], ...] = ()
        self._shared: set[Size] = set()  # These jobs were planned for several tasks.
        self._may_share = True
        self._has_seen_usual = False
        self._least_memory = ANY  # of any job so far
        self.is_prepared = False

    @property
    def version(self) -> object:
        return self.usual, self._nodes, len(self._refusals)

    @property
    def _most(self) -> Size:
        return sizes.at_least(*self._nodes) if self._nodes else UNLIMITED

    def prepare(self, nodes: Sequence[Size]) -> None:
        """Learn what the partition's nodes have, before the first job is submitted."""
        self._nodes = tuple(
            node._replace(memory=ANY) if node.memory <= sizes.UNTRACKED_MEMORY else node for node in nodes
        )
        size, asked, most = self._needs.size, self._asked, self._most
        # Some sites give a job its nodes' GPUs without knowing of them.
        problem = nodes and sizes.why_too_large(size._replace(gpus=0), self._nodes, "a job can have")
        if problem:
            raise BadValue(f"A task of this map fits nowhere: {problem}")
        gpus = size.gpus if asked.gpus < size.gpus <= most.gpus else 0
        memory = size.memory + sizes.JOBS_OWN_MEMORY if size.memory > asked.memory else 0
        if size.memory and not self._names_memory and most.memory < ANY:
            memory = size.memory * self._tasks_in(self.usual, size) + sizes.JOBS_OWN_MEMORY
        self.raised = Size(gpus, size.cpus if size.cpus > asked.cpus else 0, min(memory, most.memory))
        if memory:
            self.usual = self.usual._replace(memory=self.raised.memory)
        self.is_prepared = True

    def admit(self, offer: Offer, size: Size | None) -> Offer:
        """Take in what a job really has. `size` is that of a larger one."""
        memory = offer.memory or ANY
        self._least_memory = min(self._least_memory, memory)
        if size:
            if len(offer.gpus) < size.gpus:
                self.note_refusal(size, f"such a job showed it only {len(offer.gpus)} of its GPUs")
            # It must take the tasks that it was submitted for, or more such jobs would follow without end.
            larger = size._replace(seconds=size.seconds or self.usual.seconds)
            return offer._replace(
                cpus=max(offer.cpus, size.cpus), memory=max(memory, size.memory), larger=larger
            )
        seen = Size(len(offer.gpus), offer.cpus, memory, self.usual.seconds)
        if sizes.fits(self._needs.size, seen):
            self.usual = Size._make(map(min, seen, self.usual)) if self._has_seen_usual else seen
            self._has_seen_usual = True
        return offer

    def note_limit(self, job: str, seconds: float, *, is_usual: bool) -> None:
        self.limits[job] = seconds
        if is_usual and self.usual.seconds == math.inf:  # The partition has chosen it.
            self.usual = self.usual._replace(seconds=seconds)

    def of_job(self, offer: Offer) -> JobSize:
        has = Size(memory=offer.memory or ANY, seconds=self.limits.get(offer.job, math.inf))
        usual = self.usual._replace(memory=self._least_memory) if self.usual.memory == ANY else self.usual
        needed = self._needs.size if not offer.larger else offer.larger._replace(memory=0, seconds=0)
        able = [node for node in self._nodes if sizes.fits(needed, node)]
        return JobSize(has, usual, sizes.at_least(*able) if able else self._most)

    def as_asked(self, size: Size) -> Size:
        """A timeout is only a bound, and the task may save. So one beyond the partition's limit is no failure."""
        if not self.usual.seconds < size.timeout < LONGEST_TIME:
            return size
        return size._replace(seconds=max(size.seconds, min(size.timeout + _OWN_SECONDS, self._most.seconds)))

    def why_not(self, size: Size) -> str | None:
        problem = sizes.why_too_large(size, self._nodes, "a job can have") if self._nodes else None
        for refused, said in self._refusals:
            if not problem and sizes.fits(refused, self._job_for(size, 1)):
                problem = f"it needs {sizes.described(size)}, and cannot have a job for that: {said}"
        return problem

    def want(self, usual_jobs: float, larger: list[Size]) -> None:
        self.usual_jobs = usual_jobs
        self.larger = larger

    def note_refusal(self, job: Size, said: str) -> None:
        if job in self._shared and self._may_share:
            self._may_share = False
        else:
            self._refusals += ((job, said),)

    def plan(self, coming: Sequence[Size], most: int) -> tuple[set[int], list[Size]]:
        """Which of the larger jobs that are `coming` the waiting tasks need, and at most `most` new ones."""
        rooms = list(map(self._room_in, coming))
        needed: set[int] = set()
        new: list[Size] = []
        for size, count in sorted(
            Counter(task._replace(timeout=0) for task in self.larger).items(), reverse=True
        ):
            if self.why_not(size):  # The fleet is about to hear that.
                continue
            share = size._replace(cpus=self._cpus_for(size))
            for left in range(count, 0, -1):
                place = next((at for at, room in enumerate(rooms) if sizes.fits(share, room)), len(rooms))
                if place == len(rooms):
                    if len(new) >= most:
                        break
                    new.append(self._new_job(size, left))
                    rooms.append(self._room_in(new[-1]))
                rooms[place] = sizes.without(rooms[place], [share])
                needed.add(place)
        return needed.intersection(range(len(coming))), new

    def _room_in(self, job: Size) -> Size:
        return job._replace(memory=job.memory or self.usual.memory, seconds=job.seconds or self.usual.seconds)

    def _new_job(self, size: Size, waiting: int) -> Size:
        """Tasks that need only more time share a job, as they would a usual one."""
        count = min(waiting, self._tasks_in(self.usual, size)) if self._may_share else 1
        job = self._job_for(size, count)
        if count > 1:
            self._shared.add(job)
        return job

    def _job_for(self, size: Size, count: int) -> Size:
        memory = count * size.memory
        if memory:
            memory = max(memory, min(memory + sizes.JOBS_OWN_MEMORY, self.usual.memory, self._most.memory))
        seconds = size.seconds if size.seconds > self.usual.seconds else 0.0
        return Size(count * size.gpus, count * self._cpus_for(size), memory, seconds)

    def _cpus_for(self, size: Size) -> int:
        """A task that says nothing of CPUs gets the share that it has in a usual job."""
        usual = self.usual
        if size.cpus or usual.cpus == ANY:
            return size.cpus or 1
        if size.gpus and 0 < usual.gpus < ANY:
            return min(max(1, usual.cpus * size.gpus // usual.gpus), self._most.cpus)
        return policy.divide(Offer("", usual.cpus, []), self._needs._replace(gpus_per_task=0)).threads

    def _tasks_in(self, room: Size, size: Size) -> int:
        """At least one."""
        pairs = (room.gpus, size.gpus), (room.cpus, self._cpus_for(size)), (room.memory, size.memory)
        counts = [has // each for has, each in pairs if each and has < ANY]
        return max(1, min(*counts, self._needs.workers_per_node or ANY)) if counts else 1
