"""The fleet of a driver whose worker jobs outlive it, and may have had a driver before."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from ... import sizes
from ...journal import leftovers, setbacks
from ...journal.driver_folder import Succession
from ...messages import (
    DONE,
    ID,
    ITEM,
    OUTLASTED,
    SECONDS,
    START,
    STATUS,
    Offer,
    Order,
    Outcome,
    Report,
    Size,
    Task,
    Work,
)
from ...scheduling import inheritance
from ...scheduling.fleet import Fleet
from ...scheduling.inheritance import Inheritance
from ...scheduling.member import Member, outlasted
from .link import SlurmJobs

_TICK = 0.02


class Successor(Fleet):
    def __init__(self, link: SlurmJobs, work: Work, succession: Succession) -> None:
        super().__init__(link, work)
        assert link.handover
        self._jobs = link
        self._succession = succession
        self._folder = Path(succession.folder)
        self._kept = link.handover.kept
        self._inheritance = Inheritance(succession, work.batched)
        self._inherited: list[Report] = []
        self._has_gathered = False

    def step(self, queue: deque[Task]) -> list[Report]:
        reports = super().step(queue) + self._inherited
        self._inherited = []
        self.demand += len(self._inheritance)
        return reports

    def finish(self, grace: float) -> Iterator[Report]:
        """After a stop signal the tasks go on, and the next driver gets their results."""
        if self._succession.is_to_leave_jobs():
            self._jobs.close()
        else:
            yield from super().finish(grace)

    def _serve(self, queue: deque[Task]) -> float:
        if not self._has_gathered:
            if self._jobs.is_gathering:  # Any task that waits may be running in one of those jobs.
                return _TICK
            self._has_gathered = True
            self._inheritance.look_for_results()
            self._inheritance.look_for_outlasted()
        if self._inheritance.has_grown:  # Tasks that wait to be packed must be looked at too.
            queue.extendleft(sorted(self._sized.take_work(self._work.number), reverse=True))
        self._inherited += self._inheritance.sort_out(queue, self._members)
        while self._inheritance.outlasting and self._jobs.job_sizes.is_prepared:
            self._judge_outlasting(self._inheritance.outlasting.pop(), queue)
        return super()._serve(queue)

    def _outlastings(self, name: bytes) -> list[setbacks.Outlasting]:
        return setbacks.outlastings(self._folder, self._succession.sound, name).get(name, [])

    def _judge_outlasting(self, task: Task, queue: deque[Task]) -> None:
        """As if this driver had seen those jobs end: the task gets a longer one, a second one, or its failure."""
        name = leftovers.name_of(task, self._work.batched)
        size = sizes.size_of(task[ITEM])
        jobs = [each for each in self._outlastings(name) if each.limit >= size.seconds]
        if not jobs:  # It has grown since.
            queue.appendleft(task)
            return
        last = max(jobs, key=lambda each: each.limit)
        job = self._jobs.job_sizes.of_job(Offer("", 0, []))._replace(has=Size(seconds=last.limit))
        if len(jobs) == 1 and not sizes.grown(size, OUTLASTED, job):
            self._long.append(task)
            return
        setbacks.forget_outlastings(self._folder, name)
        outcomes = [outlasted(task[ID], 0, last.start, last.seconds)]
        now = last.start + last.seconds
        self._inherited.append(Report(last.slots, now, outcomes, ended=True, name=last.job, job=job))

    def _counted(self, member: Member, failures: Iterable[Outcome], queue: deque[Task]) -> Iterator[Outcome]:
        """Which jobs a task has outlasted is kept in files, since two may take longer than a driver lives."""
        if not (member.drain and member.drain.expires):
            yield from super()._counted(member, failures, queue)
            return
        job = member.offer.job
        for failure in failures:
            id = failure[ID]
            name = leftovers.name_of(member.held[id], self._work.batched)
            limit = self._jobs.job_sizes.of_job(member.offer).has.seconds
            if any(each.job != job and each.limit >= limit for each in self._outlastings(name)):
                self._outlasted.add(id)
            was_known = id in self._outlasted
            for outcome in super()._counted(member, [failure], queue):
                if outcome[STATUS] == OUTLASTED:
                    setbacks.forget_outlastings(self._folder, name)
                yield outcome
            if id in self._outlasted and not was_known:
                facts = self._succession.run, job, limit, member.slots, failure[START], failure[SECONDS]
                setbacks.Outlasting(*facts).store(self._folder, name)

    def _admit(self, name: str, offer: Offer) -> None:
        super()._admit(name, offer)
        kept = self._kept.pop(name, None)
        member = self._members.get(name)
        if member and kept:
            self._inheritance.add(name, kept)
            member.first_start = kept.first_start
        if member:
            member.reserve = inheritance.reserve(
                member.slots.size, self._inheritance.seconds, len(self._members)
            )

    def _send(self, member: Member, order: Order) -> None:
        claims = self._inheritance.claims.pop(member.name, [])
        super()._send(member, order._replace(tasks=claims + order.tasks))

    def _settle(self, member: Member, report: Report, queue: deque[Task]) -> Report:
        settled = super()._settle(member, report, queue)
        seconds = [outcome[SECONDS] for outcome in report.outcomes if outcome[STATUS] == DONE]
        if seconds and not report.returned:
            ahead = inheritance.reserve(member.slots.size, seconds, len(self._members))
            member.reserve = max(member.reserve, ahead)
        return settled
