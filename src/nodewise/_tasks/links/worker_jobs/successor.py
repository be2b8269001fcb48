"""The fleet of a driver whose worker jobs outlive it, and may have had a driver before."""

from collections import deque
from collections.abc import Iterator

from ...journal.driver_folder import Succession
from ...messages import DONE, SECONDS, STATUS, Offer, Order, Report, Task, Work
from ...scheduling import inheritance
from ...scheduling.fleet import Fleet
from ...scheduling.inheritance import Inheritance
from ...scheduling.member import Member
from .link import SlurmJobs

_TICK = 0.02


class Successor(Fleet):
    def __init__(self, link: SlurmJobs, work: Work, succession: Succession) -> None:
        super().__init__(link, work)
        assert link.handover
        self._jobs = link
        self._succession = succession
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
        if self._inheritance.has_grown:  # Tasks that wait to be packed must be looked at too.
            queue.extendleft(sorted(self._sized.take_work(self._work.number), reverse=True))
        self._inherited += self._inheritance.sort_out(queue, self._members)
        return super()._serve(queue)

    def _admit(self, name: str, offer: Offer) -> None:
        super()._admit(name, offer)
        kept = self._kept.pop(name, None)
        member = self._members.get(name)
        if member and kept:
            self._inheritance.add(name, kept)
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
