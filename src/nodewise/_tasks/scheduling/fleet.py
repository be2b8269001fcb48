"""Shares tasks among nodes. A `Link` carries the orders; what to send, and when, is decided here."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Protocol

from ..._base.text import clip, counted, error_line, listed, printable, warn
from .. import policy
from ..messages import DONE, STOPPED, Drain, Needs, Offer, Order, Outcome, Report, Task, Work
from ..payloads import load_task_error
from .member import Member

# What a node, known by its name, did: it joined, it answered an order, it is leaving, or it was lost for this reason.
Event = tuple[str, Offer | Report | Drain | str]

_ORDER_BYTES = 32 << 20
_TICK = 0.05
_IDLE_POLL = 1.0
_FINISH_SECONDS = 12.0
_JOIN_SECONDS = 30.0  # how long failures are withheld for a pool that has yet to join
_MOST_TRIALS = 3  # of one task, on pools that have finished nothing
_NEW_SECONDS = 2.0  # a pool that has been here no longer than this has all its time before it


class Link(Protocol):
    """A link whose pools come and go may have two more methods.

    `want(tasks)` is told how many tasks are unfinished, and returns how many slots are on their way.
    `set_aside(name)` is told of a broken pool.
    """

    @property
    def complete(self) -> bool:
        """Whether all the nodes that are expected have joined."""

    def send(self, name: str, order: Order) -> None:
        """A node has one order at a time."""

    def receive(self, timeout: float) -> list[Event]: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Fleet:
    """The `Engine` for several nodes."""

    def __init__(self, link: Link, work: Work, needs: Needs) -> None:
        self._link, self._work, self._needs = link, work, needs
        self._works: dict[int, Work] = {}  # those that were added
        self._members: dict[str, Member] = {}
        self._long: deque[Task] = deque()  # cut by a time limit, and waiting for a new pool
        self._outlasted: set[int] = set()  # those that have had one whole job since they last saved
        self._trials: dict[int, list[Member]] = {}  # for a task, the suspects that have failed it
        self._too_small: list[Offer] = []
        self._anyone_fitted = self._finishing = False
        self._coming = 0
        self.demand = 0

    def wake(self) -> None:
        self._link.wake()

    def add(self, work: Work) -> None:
        self._works[work.number] = work
        for member in self._members.values():
            member.works.append(work)

    def cancel(self, number: int, grace: float) -> None:
        self._works.pop(number, None)
        for member in self._members.values():
            member.cancelled.append((number, grace))

    def ask_for_stacks(self) -> None:
        for member in self._members.values():
            member.stacks = member.sent is not None

    def step(self, queue: deque[Task]) -> list[Report]:
        reports = self._hear(self._link.receive(self._serve(queue)), queue)
        if self._too_small and not self._anyone_fitted and self._link.complete:
            raise policy.no_room(self._too_small, self._needs)
        members = self._members.values()
        if self._too_small and self._anyone_fitted and self._link.complete:
            if idle := sorted(
                {offer.host for offer in self._too_small} - {each.slots.host for each in members}
            ):
                warn(
                    printable(
                        f"no task fits on {listed(idle)}, for lack of CPUs, GPUs or memory. The rest carry on."
                    )
                )
            self._too_small.clear()
        reports += self._judge(queue)
        if want := getattr(self._link, "want", None):
            held = sum(len(member.held) + len(member.health.withheld) for member in members)
            self._coming = want(len(queue) + len(self._long) + held)
        self.demand = 3 * (self._coming + sum(member.slots.size + member.reserve for member in members))
        self._serve(queue)  # before the caller spends time on the results
        return reports

    def finish(self, grace: float) -> Iterator[Report]:
        try:
            self._finishing, began = True, time.monotonic()
            told: set[str] = set()

            def is_waited_for(member: Member) -> bool:
                # A node that does not even take the order may be off, so it gets little time.
                deadline = began + grace + (_FINISH_SECONDS if member.name in told else 3.0)
                return member.sent is not None and time.monotonic() < deadline

            while waiting := list(filter(is_waited_for, self._members.values())):
                for member in waiting:
                    if not member.awaited:
                        told.add(member.name)
                        self._send(member, Order([], wait=0.25, grace=grace))
                yield from self._hear(self._link.receive(_TICK), deque())
        finally:
            self._link.close()

    def _serve(self, queue: deque[Task]) -> float:
        """Send the orders that are due. Returns how long until the next one is."""
        members, now = self._members.values(), time.monotonic()
        gap, pause = policy.gap(len(members)), _TICK
        rooms = [member.room(now) for member in members]
        workers = sum(rooms)
        idle = sum(max(0, room - len(member.held)) for member, room in zip(members, rooms, strict=True))
        suspects = [member for member in members if member.health.withheld and member.health.is_suspect]
        for member, room in zip(members, rooms, strict=True):
            if member.awaited:
                continue
            held = len(member.held)
            if member.sent is not None:
                has_news = member.drain or member.stacks or member.cancelled
                is_needed = (
                    held
                    or has_news
                    or ((queue or suspects or self._long) and not member.health.is_resting(now))
                )
                if now < (due := member.sent + (gap if is_needed else max(gap, _IDLE_POLL))):
                    pause = min(pause, due - now)
                    continue
            if member.drain:
                self._send(
                    member, Order([], wait=0.25, grace=max(0, member.deadline - now), warn=member.drain.warn)
                )
                continue
            tasks = self._second_tries(member, room - held, suspects, queue) if suspects or self._long else []
            # Idle workers anywhere come before this node's reserve.
            spare = room and min(member.reserve, policy.fair_share(max(0, len(queue) - idle), room, workers))
            tasks += policy.take(queue, max(0, room + spare - held - len(tasks)), _ORDER_BYTES)
            idle -= min(len(tasks), max(0, room - held))
            member.held.update((task[0], task) for task in tasks)
            full = len(member.held) >= room
            wait = 0.25 if full and member.held else 0.0 if queue or not member.held else 0.1
            self._send(member, Order(tasks, wait=wait, give_back=full and idle > len(queue)))
        return pause

    def _second_tries(
        self, member: Member, free: int, suspects: list[Member], queue: deque[Task]
    ) -> list[Task]:
        """The tasks that not every pool may have."""
        has_nothing_else = not member.held and not queue
        tasks: list[Task] = []
        if has_nothing_else or time.monotonic() < member.joined + _NEW_SECONDS:
            tasks += policy.take(self._long, max(0, free), _ORDER_BYTES)
        if not member.health.is_suspect and (member.health.has_finished or has_nothing_else):
            for suspect in suspects:
                while suspect.health.withheld and len(tasks) < free:
                    task, outcome = suspect.health.withheld.popleft()
                    suspect.health.on_trial[task[0]] = outcome[5]
                    self._trials.setdefault(task[0], []).append(suspect)
                    tasks.append(task)
        return tasks

    def _send(self, member: Member, order: Order) -> None:
        start = (self._work, member.slots) if member.sent is None else None
        works, cancelled = tuple(member.works), tuple(member.cancelled)
        self._link.send(
            member.name, order._replace(start=start, works=works, cancelled=cancelled, stacks=member.stacks)
        )
        member.sent, member.awaited = time.monotonic(), True
        member.works, member.cancelled, member.stacks = [], [], False

    def _hear(self, events: list[Event], queue: deque[Task]) -> list[Report]:
        reports = []
        for name, event in events:
            if isinstance(event, Offer):
                self._admit(name, event)
            elif not (member := self._members.get(name)):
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
        if (slots := policy.divide(offer, self._needs, earlier)).size:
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
        outcomes = [outcome for outcome in report.outcomes if outcome[1] == DONE]
        for outcome in outcomes:
            del member.held[outcome[0]]
        if report.returned:
            queue.extendleft(member.held.pop(id) for id in sorted(report.returned, reverse=True))
            member.reserve = 0
        elif report.outcomes:
            seconds = sum([outcome[4] for outcome in outcomes])
            nodes = len(self._members)
            member.reserve = policy.reserve(member.slots.size, len(outcomes), seconds, member.period, nodes)
        if outcomes:
            member.health.note_success()
        if len(outcomes) < len(report.outcomes):
            outcomes += self._counted(member, (each for each in report.outcomes if each[1] != DONE), queue)
        self._end_trials(outcomes, member)
        if report.ended:
            self._remove(member, queue)
        return report._replace(name=member.name, outcomes=outcomes, set_aside=member.health.is_set_aside)

    def _counted(self, member: Member, failures: Iterable[Outcome], queue: deque[Task]) -> Iterator[Outcome]:
        """The failures that count now. The other tasks go back to the queue, or are withheld."""
        for outcome in failures:
            id, status, worker, start, seconds, _, _ = outcome
            task = member.held.pop(id)
            is_in_doubt = status != STOPPED and len(self._trials.get(id, ())) < _MOST_TRIALS
            if member.drain and (status == STOPPED or member.drain.warn):
                outlasted = member.outlasted(id, worker, start, seconds)
                if outlasted and id in self._outlasted:
                    self._outlasted.remove(id)
                    yield outlasted
                    continue
                if outlasted:
                    self._outlasted.add(id)
                self._long.append(task) if member.was_long(seconds) else queue.appendleft(task)
            elif not is_in_doubt or not member.health.withholds(task, outcome, time.monotonic()):
                yield outcome

    def _end_trials(self, outcomes: list[Outcome], member: Member) -> None:
        """These outcomes count, so they tell about the suspects that failed the same tasks."""
        for outcome in outcomes if self._trials else ():
            for suspect in self._trials.pop(outcome[0], ()):
                error = suspect.health.on_trial.pop(outcome[0], None)
                if error and outcome[1] == DONE and suspect is not member and not suspect.health.is_set_aside:
                    self._set_aside(suspect, error)

    def _set_aside(self, member: Member, error: bytes) -> None:
        member.health.is_set_aside = True
        failed, cause = (
            counted(member.health.failures, "task"),
            clip(error_line(load_task_error(error, "")[0]), 500),
        )
        warn(
            printable(
                f"{member.slots.host} is set aside, and gets no more tasks. It failed {failed} that other nodes can "
                f"do, at no cost in retries. For example: {cause}"
            )
        )
        if tell := getattr(self._link, "set_aside", None):
            tell(member.name)

    def _judge(self, queue: deque[Task]) -> list[Report]:
        """Reports of the withheld failures that count after all."""
        members, now = self._members.values(), time.monotonic()
        if not (doubtful := [each for each in members if each.health.withheld or each.health.is_suspect]):
            return []
        trusted = [member for member in members if not member.health.is_suspect and not member.drain]
        reports = []
        for member in doubtful:
            health = member.health
            has_company = any(other is not member for other in trusted) or (
                health.is_set_aside and self._coming > 0
            )
            has_company |= not self._link.complete and now < health.first_failure + _JOIN_SECONDS
            if released := health.verdict(now, has_company, bool(member.held), bool(queue)):
                self._end_trials(released, member)
                reports.append(member.latest._replace(outcomes=released))
        return reports

    def _lose(self, member: Member, reason: str, queue: deque[Task]) -> Report:
        if member.drain:  # the loss was expected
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
        return Report(member.slots, member.latest.now, outcomes, ended=True, name=member.name)

    def _remove(self, member: Member, queue: deque[Task]) -> None:
        del self._members[member.name]
        tasks = [*member.held.values(), *(task for task, _ in member.health.withheld)]
        queue.extendleft(sorted(tasks, reverse=True))
