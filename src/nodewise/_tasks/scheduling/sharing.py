"""One engine for several runs. Its driver is the host, and each map that uses it is a guest, with its own driver."""

import itertools
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from .. import policy
from ..messages import SETUP, WORK_SHIFT, Engine, Report, Task, Work
from ..options import Options
from ..statistics import Statistics
from .driver import Driver

_TICK = 0.05
_QUIET_REPORTS = 0.25  # seconds between reports to a guest that have nothing new for it
_FINISH_SECONDS = 10.0


class Host(Driver):
    def __init__(self, options: Options, start: Callable[[], Engine]) -> None:
        self._numbers = itertools.count(1)
        self._arrivals: deque[Guest] = deque()
        self._guests: dict[int, Guest] = {}
        super().__init__(options, start, Statistics(), None)

    @property
    def room(self) -> int:
        """How many more tasks the queue should have. It is kept short, so that everyone gets a turn."""
        return (max(1, self._engine.demand // 2) if self._engine else 1) - len(self.queue)

    def receive(self, work: Work) -> Engine:
        self._arrivals.append(guest := Guest(self, work._replace(number=next(self._numbers))))
        return guest

    def _is_signalled(self) -> bool:
        return False  # a signal is for the guests, and for the script, which may have more to do

    def _is_finished(self) -> bool:
        return super()._is_finished() and not any(
            guest.unanswered or guest.queue for guest in self._guests.values()
        )

    def _step(self) -> None:
        while self._arrivals:
            self._engine = self._engine or self._start()
            guest = self._arrivals.popleft()
            self._guests[guest.work.number] = guest
            self._engine.add(guest.work)
        for place, guest in enumerate(guests := list(self._guests.values())):
            if guest.grace is None:
                tasks = policy.take(guest.queue, max(0, -(-self.room // (len(guests) - place))), 1 << 30)
                first, guest.unanswered = guest.work.number << WORK_SHIFT, guest.unanswered + len(tasks)
                self.queue.extend([(first | index, payload) for index, payload in tasks])
            else:
                self._wind_down(guest, guest.grace)
        if len(self._guests) > 1:  # the next one goes first next time
            number = next(iter(self._guests))
            self._guests[number] = self._guests.pop(number)
        super()._step()

    def _wind_down(self, guest: "Guest", grace: float) -> None:
        """Stop the tasks of a guest that is finishing, and drop it once they have all come back."""
        number = guest.work.number
        if self._engine and not guest.is_cancelled:
            guest.is_cancelled = True
            self._engine.cancel(number, grace)
        others = [task for task in self.queue if task[0] >> WORK_SHIFT != number]
        guest.unanswered -= len(self.queue) - len(others)
        self.queue.clear()
        self.queue.extend(others)
        if not guest.unanswered or guest.has_left:
            del self._guests[number]
            guest.has_left = True
            guest.inbox.put(None)

    def _absorb(self, report: Report) -> None:
        for guest in self._guests.values():
            guest.hear(report)
        super()._absorb(_part_for(0, report))


class Guest:
    """The `Engine` of a map that runs on a host's workers. The host's thread takes tasks from the map's queue."""

    def __init__(self, host: Host, work: Work) -> None:
        self._host, self.work = host, work
        self.queue: deque[Task] = deque()
        self.inbox: queue.SimpleQueue[Report | None] = queue.SimpleQueue()
        self.unanswered = 0
        self.grace: float | None = None  # set when it finishes
        self.is_cancelled = self.has_left = False
        self._heard: dict[str, float] = {}

    @property
    def demand(self) -> int:
        return self._host.demand

    def wake(self) -> None:
        self.inbox.put(None)

    def add(self, work: Work) -> None:
        raise NotImplementedError("A guest has no guests.")

    def cancel(self, number: int, grace: float) -> None:
        raise NotImplementedError("A guest has no guests.")

    def ask_for_stacks(self) -> None:
        """The host answers for all tasks."""

    def step(self, queue: deque[Task]) -> list[Report]:
        self.queue, had_ended = queue, self._host.ended
        if queue and self._host.room > 0:
            self._host.wake()
        if not (reports := self._news()) and had_ended and (queue or self.unanswered):
            raise self._host.error or NodewiseError("The executor that this map runs on has been shut down.")
        return reports

    def finish(self, grace: float) -> Iterator[Report]:
        self.queue, self.grace, deadline = deque(), grace, time.monotonic() + grace + _FINISH_SECONDS
        self._host.wake()
        while not (self.has_left or self._host.ended) and time.monotonic() < deadline:
            yield from self._news()
        self.has_left = True
        if not self.inbox.empty():
            yield from self._news()

    def hear(self, report: Report) -> None:
        """In the host's thread."""
        part = _part_for(self.work.number, report)
        self.unanswered -= len(part.outcomes)
        has_news = part.outcomes or part.saved or part.ended or part.stopping
        if has_news or time.monotonic() > self._heard.get(part.name, 0) + _QUIET_REPORTS:
            self._heard[part.name] = time.monotonic()
            self.inbox.put(part._replace(notices=(), stacks=None, error=None))

    def _news(self) -> list[Report]:
        reports = []
        with swallow(queue.Empty):
            reports.append(self.inbox.get(timeout=_TICK))
            while True:
                reports.append(self.inbox.get_nowait())
        return [report for report in reports if report is not None]


def _part_for(number: int, report: Report) -> Report:
    """What a report says about one work, with indexes for ids."""
    if not (report.outcomes or report.active or report.saved):
        return report
    return report._replace(
        outcomes=[
            (each[0] & SETUP, *each[1:]) for each in report.outcomes if each[0] >> WORK_SHIFT == number
        ],
        active=tuple((id & SETUP, start) for id, start in report.active if id >> WORK_SHIFT == number),
        saved=tuple(id & SETUP for id in report.saved if id >> WORK_SHIFT == number),
    )
