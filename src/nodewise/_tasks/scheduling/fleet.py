"""Shares tasks among nodes. A `Link` carries the orders; what to send, and when, is decided here."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from ..._base.debug import debug
from ..._base.text import counted, listed, printable, warn
from .. import policy, sizes
from ..messages import (
    DONE,
    ID,
    ITEM,
    OUT_OF_MEMORY,
    OUTLASTED,
    SECONDS,
    STATUS,
    STOPPED,
    Drain,
    JobSize,
    Offer,
    Order,
    Outcome,
    Report,
    Sized,
    Slots,
    Task,
    TaskId,
    Work,
)
from .link import Event, Link
from .member import Member
from .sized_tasks import JobSizes, SizedTasks
from .trials import Trials

_ORDER_BYTES = 32 << 20
_TICK = 0.05
_IDLE_POLL = 1.0
_FINISH_SECONDS = 12.0  # how long a node may take to end its workers, after their grace
_UNTOLD_SECONDS = 3.0  # the same for one that does not even take that order, and may be off
_LONG_WAIT = 0.25  # how long a node that needs no tasks may wait for news before it answers
_SHORT_WAIT = 0.1
_NEW_SECONDS = 2.0  # a pool that has been here no longer than this has all its time before it


class Fleet:
    """The `Engine` for several nodes."""

    def __init__(self, link: Link, work: Work) -> None:
        self._link = link
        self._want: Callable[[int], int] | None = getattr(link, "want", None)
        self._work = work  # Every worker loads this one first, and nodes are divided by its needs.
        self._works: dict[int, Work] = {}  # those that were added
        self._members: dict[str, Member] = {}
        self._long: deque[Task] = deque()  # cut by a time limit, and waiting for a new pool
        self._outlasted: set[TaskId] = set()  # those that have had one whole job since they last saved
        self._trials = Trials(self._members.values(), getattr(link, "set_aside", None))
        self._too_small: list[Offer] = []
        self._anyone_fitted = False
        self._finishing = False
        self._coming = 0  # how many slots are on their way
        self._job_sizes: JobSizes | None = getattr(link, "job_sizes", None)
        self._sized = SizedTasks(work.needs, self._job_sizes, self._members)
        self._cancelled: list[Task] = []  # These go back to the queue, whose owner drops them.
        self.demand = 0
        follow = getattr(link, "follow", None)
        if follow:
            follow(self._members)

    def wake(self) -> None:
        self._link.wake()

    def add(self, work: Work) -> None:
        self._works[work.number] = work
        for member in self._members.values():
            member.works.append(work)

    def cancel(self, number: int, grace: float) -> None:
        self._works.pop(number, None)
        self._cancelled += self._sized.take_work(number)
        for member in self._members.values():
            member.cancelled.append((number, grace))

    def ask_for_stacks(self) -> None:
        for member in self._members.values():
            member.stacks = member.sent is not None

    def step(self, queue: deque[Task]) -> list[Report]:
        pause = self._serve(queue)
        reports = self._hear(self._link.receive(pause), queue)
        if self._too_small and self._link.complete:
            self._report_too_small()
        more_are_waiting = bool(queue or self._sized.waiting)
        reports += self._trials.judge(self._link, self._coming > 0, more_are_waiting)
        members = self._members.values()
        if self._want:
            usual = [member for member in members if not member.offer.larger]
            held = sum(len(member.held) + len(member.health.withheld) for member in usual)
            larger = self._sized.ask_for_jobs(self._long)
            self._coming = self._want(len(queue) + self._sized.waiting + len(self._long) - larger + held)
        self.demand = 3 * (self._coming + sum(member.slots.size + member.reserve for member in members))
        self._serve(queue)  # Nodes get their next tasks before the caller spends time on the results.
        queue += self._cancelled
        self._cancelled.clear()
        refused = self._sized.take_refused()
        if refused:
            reports.append(Report(Slots("", 0, []), 0.0, [], refused=refused))
        return reports

    def finish(self, grace: float) -> Iterator[Report]:
        self._finishing = True
        grace_ends = time.monotonic() + grace
        told: set[str] = set()

        def is_waited_for(member: Member) -> bool:
            patience = _FINISH_SECONDS if member.name in told else _UNTOLD_SECONDS
            return member.sent is not None and time.monotonic() < grace_ends + patience

        try:
            while waiting := list(filter(is_waited_for, self._members.values())):
                for member in waiting:
                    if not member.awaited:
                        told.add(member.name)
                        self._send(member, Order([], wait=_LONG_WAIT, grace=grace))
                yield from self._hear(self._link.receive(_TICK), deque())
        finally:
            self._link.close()

    def _report_too_small(self) -> None:
        if not self._anyone_fitted:
            raise policy.no_room(self._too_small, self._work.needs)
        used = {member.slots.host for member in self._members.values()}
        idle = sorted({offer.host for offer in self._too_small} - used)
        if idle:
            hosts = printable(listed(idle))
            warn(f"no task fits on {hosts}, for lack of CPUs, GPUs or memory. The rest carry on.")
        self._too_small.clear()

    def _serve(self, queue: deque[Task]) -> float:
        """Send the orders that are due. Returns how long until the next one is."""
        self._sized.sort(queue, self.demand, self._link.complete)
        now = time.monotonic()
        members = self._members.values()
        rooms = [member.room(now) for member in members]
        workers = sum(rooms)
        idle = sum(
            max(0, room - len(member.held))
            for member, room in zip(members, rooms, strict=True)
            if not member.slots.room
        )
        suspects = [member for member in members if member.health.withheld and member.health.is_suspect]
        gap = policy.gap(len(members))
        pause = _TICK
        for member, room in zip(members, rooms, strict=True):
            if member.awaited:
                continue
            has_tasks = self._sized.waits_for(member) if member.slots.room else bool(queue)
            due = _next_order_at(member, now, gap, tasks_wait=bool(has_tasks or suspects or self._long))
            # A node that has run out of tasks need not wait for its turn, but not twice in a row.
            is_starved = has_tasks and 2 * len(member.held) < room and not member.slots.room
            if now < due and (member.was_hurried or not is_starved or due < now + _TICK):
                pause = min(pause, due - now)
                continue
            member.was_hurried = now < due
            if member.drain:
                grace = max(0, member.deadline - now)
                self._send(member, Order([], wait=_LONG_WAIT, grace=grace, warn=member.drain.warn))
                continue

            free = room - len(member.held)
            tasks = self._second_tries(member, free, suspects, queue)
            if member.slots.room:
                self._send_packed(member, tasks, room, workers)
                continue
            spare = 0
            if room:  # Idle workers anywhere come before this node's reserve.
                reserve = member.reserve if member.health.has_finished else self._first_reserve(member)
                spare = min(reserve, policy.fair_share(max(0, len(queue) - idle), room, workers))
            taken = policy.take(queue, max(0, free + spare - len(tasks)), _ORDER_BYTES)
            tasks += self._sized.without_larger(taken, queue)
            idle -= min(len(tasks), max(0, free))
            member.held.update((task[ID], task) for task in tasks)
            is_full = len(member.held) >= room
            wait = _wait_for_news(member, is_full, queue)
            self._send(member, Order(tasks, wait=wait, give_back=is_full and idle > len(queue)))
        return pause

    def _first_reserve(self, member: Member) -> int:
        """It lasts only for the first seconds, since tasks that take longer need none."""
        if member.health.failures or time.monotonic() > member.joined + _NEW_SECONDS:
            return member.reserve
        return max(member.reserve, policy.first_reserve(member.slots.size, len(self._members)))

    def _send_packed(self, member: Member, second_tries: list[Task], room: int, workers: int) -> None:
        member.held.update((task[ID], task) for task in second_tries)
        tasks = self._sized.take(member, room, workers)
        member.held.update((task[ID], task) for task in tasks)
        wait = _SHORT_WAIT if member.held else 0.0
        give_back = not tasks and not second_tries and self._sized.should_give_back(member)
        self._send(member, Order(second_tries + tasks, wait=wait, give_back=give_back))

    def _second_tries(
        self, member: Member, free: int, suspects: list[Member], queue: deque[Task]
    ) -> list[Task]:
        """The tasks that not every pool may have."""
        has_nothing_else = not member.held and (member.offer.larger or not (queue or self._sized.waiting))
        tasks: list[Task] = []
        if self._long and (has_nothing_else or time.monotonic() < member.joined + _NEW_SECONDS):
            suited = deque(task for task in self._long if self._sized.suits(member, task))
            tasks += policy.take(suited, max(0, free), _ORDER_BYTES)
            taken = {id for id, _ in tasks}
            self._long = deque(task for task in self._long if task[ID] not in taken)
        if not member.health.is_suspect and (member.health.has_finished or has_nothing_else):
            for suspect in suspects:
                withheld = suspect.health.withheld
                while withheld and len(tasks) < free and self._sized.suits(member, withheld[0][0]):
                    tasks.append(self._trials.begin(suspect))
        return tasks

    def _send(self, member: Member, order: Order) -> None:
        """Add what has been waiting for this member's next order."""
        if member.sent is None:
            order = order._replace(start=(self._work, member.slots))
        order = order._replace(
            works=tuple(member.works), cancelled=tuple(member.cancelled), stacks=member.stacks
        )
        self._link.send(member.name, order)
        member.sent = time.monotonic()
        member.awaited = True
        member.works.clear()
        member.cancelled.clear()
        member.stacks = False

    def _hear(self, events: list[Event], queue: deque[Task]) -> list[Report]:
        reports = []
        for name, event in events:
            member = self._members.get(name)
            if isinstance(event, Offer):
                self._admit(name, event)
            elif member is None:
                # A rank without workers reports only that it has had a stop signal.
                if isinstance(event, Report) and not event.slots.size:
                    reports.append(event)
            elif isinstance(event, Drain):
                member.leave(event)
            elif isinstance(event, Report):
                reports.append(self._settle(member, event, queue))
            else:
                reports.append(self._lose(member, event, queue))
        return reports

    def _admit(self, name: str, offer: Offer) -> None:
        earlier = [(other.offer, other.slots) for other in self._members.values()]
        slots = policy.divide(offer, self._work.needs, earlier)
        debug(f"a pool on {offer.host} has joined the run, with {counted(slots.size, 'worker')}")
        if slots.size:
            self._members[name] = Member(name, offer, slots, Report(slots, 0.0, [], name=name))
            self._members[name].works += self._works.values()
            self._anyone_fitted = True
        else:
            self._too_small.append(offer)

    def _settle(self, member: Member, report: Report, queue: deque[Task]) -> Report:
        member.awaited = False
        member.note(report)
        self._outlasted.difference_update(report.saved)
        took = time.monotonic() - (member.sent or 0) - report.waited
        member.period = 0.7 * member.period + 0.3 * (max(0, took) + policy.gap(len(self._members)))
        outcomes = [outcome for outcome in report.outcomes if outcome[STATUS] == DONE]
        for outcome in outcomes:
            del member.held[outcome[ID]]
        if report.returned:
            queue.extendleft(member.held.pop(id) for id in sorted(report.returned, reverse=True))
            member.reserve = 0
        elif report.outcomes:
            seconds = sum([outcome[SECONDS] for outcome in outcomes])
            nodes = len(self._members)
            member.reserve = policy.reserve(member.slots.size, len(outcomes), seconds, member.period, nodes)
        if outcomes:
            member.health.note_success()
        if len(outcomes) < len(report.outcomes):
            failures = [outcome for outcome in report.outcomes if outcome[STATUS] != DONE]
            outcomes += self._counted(member, failures, queue)
        self._trials.end(outcomes, member)
        if report.ended:
            self._remove(member, queue)
        return report._replace(
            name=member.name,
            outcomes=outcomes,
            set_aside=member.health.is_set_aside,
            job=self._job_of(member),
        )

    def _job_of(self, member: Member) -> JobSize | None:
        return self._job_sizes.of_job(member.offer) if self._job_sizes else None

    def _is_in_doubt(self, member: Member, task: Task, status: int) -> bool:
        """Whether the node may be at fault, and the other pools could tell."""
        if status == STOPPED or member.offer.larger or (status == OUT_OF_MEMORY and self._job_sizes):
            return False
        if isinstance(task[ITEM], Sized):
            usual = [other for other in self._members.values() if not other.offer.larger]
            if not all(self._sized.suits(other, task) for other in usual):
                return False
        return self._trials.may_have_another(task)

    def _can_have_longer(self, member: Member, task: Task) -> bool:
        job = self._job_of(member)
        return bool(job and sizes.grown(sizes.size_of(task[ITEM]), OUTLASTED, job))

    def _counted(self, member: Member, failures: Iterable[Outcome], queue: deque[Task]) -> Iterator[Outcome]:
        """The failures that count now. The other tasks go back to the queue, or are withheld."""
        for outcome in failures:
            id, status, worker, start, seconds, _, _ = outcome
            task = member.held.pop(id)
            is_in_doubt = self._is_in_doubt(member, task, status)
            if member.drain and (status == STOPPED or member.drain.warn):
                outlasted = member.outlasted(id, worker, start, seconds)
                if outlasted and (id in self._outlasted or self._can_have_longer(member, task)):
                    self._outlasted.discard(id)
                    yield outlasted
                    continue
                if outlasted:
                    self._outlasted.add(id)
                if member.was_long(seconds):
                    self._long.append(task)
                else:
                    queue.appendleft(task)
            elif not is_in_doubt or not member.health.withholds(task, outcome, time.monotonic()):
                yield outcome

    def _lose(self, member: Member, reason: str, queue: deque[Task]) -> Report:
        debug(f"the pool on {member.slots.host} is lost, with {counted(len(member.held), 'task')}")
        if member.drain:  # The loss was expected.
            now = member.latest.now
            cut = [
                (id, STOPPED, 0, at, now - at, b"", 0) for id, at in member.latest.active if id in member.held
            ]
            outcomes = list(self._counted(member, cut, queue))
        else:
            if not self._finishing:
                tasks = counted(len(member.held), "task")
                warn(printable(f"lost {member.slots.host}: {reason}. Its {tasks} will run elsewhere."))
            outcomes = member.lost(reason)
        self._remove(member, queue)
        return Report(
            member.slots, member.latest.now, outcomes, ended=True, name=member.name, job=self._job_of(member)
        )

    def _remove(self, member: Member, queue: deque[Task]) -> None:
        del self._members[member.name]
        tasks = [*member.held.values(), *(task for task, _ in member.health.withheld)]
        queue.extendleft(sorted(tasks, reverse=True))


def _next_order_at(member: Member, now: float, gap: float, tasks_wait: bool) -> float:
    """A node that has nothing to do and nothing to hear is only asked now and then whether it is there."""
    if member.sent is None:
        return now
    has_news = member.drain or member.stacks or member.cancelled
    if member.held or has_news or (tasks_wait and not member.health.is_resting(now)):
        return member.sent + gap
    return member.sent + max(gap, _IDLE_POLL)


def _wait_for_news(member: Member, is_full: bool, queue: deque[Task]) -> float:
    """How long a node may hold its answer back. It can be sent no task meanwhile."""
    if not member.held:
        return 0.0
    if is_full:
        return _LONG_WAIT
    return 0.0 if queue else _SHORT_WAIT
