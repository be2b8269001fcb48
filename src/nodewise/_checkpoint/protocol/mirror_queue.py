"""The thread that keeps a mirror up to date, and its queue of requests. Every rank has one.

Each commit is an *offer*, and all ranks number their offers alike. An offer is *settled* once the mirror has what it
was for. Copies are made in *passes*, in which the threads of all ranks take part. Between passes they sleep and send
nothing. Rank 0 rings for a pass when one is due, and any rank rings when its script waits for the mirror.
"""

import math
import threading
import time
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ..._base.debug import debug, note_swallowed
from ..._base.errors import NodewiseError, RankLost
from ..._base.text import error_line, warn
from ..._base.waiting import BackOff, Notices
from ..._collective.protocol.rounds import to_all
from .mirror_copier import Copier
from .upload import DOING

_FIRST_PAUSE = 1.0  # seconds between tries of a mirror that is down
_LONGEST_PAUSE = 60.0
_LONGEST_SLEEP = 3600.0  # A queue takes no endless timeout.


@dataclass
class Ticket:
    """The answer to a request. `failure` is set before `done`."""

    done: threading.Event = field(default_factory=threading.Event)
    failure: Exception | None = None
    is_awaited: bool = True

    def answer(self, failure: Exception | None) -> None:
        self.failure = failure
        self.done.set()


class _Offer(NamedTuple):
    number: int


class _Flush(NamedTuple):
    offer: int
    ticket: Ticket


class _Ring(NamedTuple):
    number: int  # of the pass


class _Clear(NamedTuple):
    ticket: Ticket


class _StopServing:
    pass


_Request = _Offer | _Flush | _Ring | _Clear | _StopServing


class _Wish(NamedTuple):
    """What a rank wants of a pass."""

    offer: int
    with_newest: bool  # and not only the best and the milestones


def _joint_wish(wishes: list[_Wish]) -> _Wish:
    """Rank 0 records a commit before any rank offers it, so its ledger knows even the highest offer."""
    return _Wish(max(wish.offer for wish in wishes), any(wish.with_newest for wish in wishes))


class MirrorQueue:
    """The public methods only put a request in the queue. The rest belongs to the thread, and needs no lock."""

    def __init__(self, copier: Copier) -> None:
        self.every = 0.0  # seconds between copies of the newest checkpoint
        self.settled = 0  # the highest offer that is
        self.failure: Exception | None = None  # of the last pass
        self.is_served = False
        self._copier = copier
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._offered = 0
        self._flushes: list[_Flush] = []
        self._rung = 0
        self._passes = 0
        self._copied_at: float | None = None
        self._back_off = BackOff(_FIRST_PAUSE, _LONGEST_PAUSE)
        self._outage: _Outage | None = None
        if tree := copier.storage.session.tree:
            tree.bells[copier.storage.channel] = lambda number: self._requests.put(_Ring(number))

    def start(self) -> None:
        """Raises RuntimeError if the thread is not there and cannot be started."""
        if self.is_served:
            return
        thread = threading.Thread(
            target=self._serve, args=[self._thread], name="nodewise-mirror", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:
            self.failure = error
            raise
        self._thread = thread
        self.is_served = True

    def stop(self) -> None:
        """The thread ends after the pass that it is in."""
        if self.is_served:
            self.is_served = False
            self._requests.put(_StopServing())

    def offer(self, number: int) -> None:
        self._requests.put(_Offer(number))

    def flush(self, offer: int) -> Ticket:
        """It is answered when that offer is settled, or when a pass that begins after this call fails."""
        ticket = Ticket()
        if self.is_served:
            self._requests.put(_Flush(offer, ticket))
        else:
            ticket.answer(self.failure or NodewiseError("Its copy was given up."))
        return ticket

    def clear(self) -> Ticket:
        """Every rank must call it, when all know that every offer is settled. No pass can then come in between."""
        ticket = Ticket()
        self._requests.put(_Clear(ticket))
        return ticket

    def _serve(self, predecessor: threading.Thread | None) -> None:
        if predecessor:
            predecessor.join()
        self._offered = self.settled  # What was given up waits for the next offer.
        while True:
            pause = self._seconds_to_pass()
            try:
                request = self._requests.get(timeout=min(pause, _LONGEST_SLEEP))
            except Empty:
                if pause == 0:
                    self._make_pass()
                continue
            match request:
                case _Offer(number):
                    self._offered = max(self._offered, number)
                case _Flush(offer):
                    self._offered = max(self._offered, offer)
                    self._flushes.append(request)
                    self._answer_flushes(None)
                case _Ring(number):
                    self._rung = number
                case _Clear(ticket):
                    self._clear(ticket)
                case _StopServing():
                    return

    def _seconds_to_pass(self) -> float:
        if self._flushes or self._rung > self._passes:
            return 0
        if self._copier.storage.rank != 0 or self.settled >= self._offered or self._is_job_over():
            return math.inf
        if self._copier.ledger.is_pressing:
            return self._back_off.seconds_left()
        return max(self._back_off.seconds_left(), self._seconds_to_newest())

    def _seconds_to_newest(self) -> float:
        if self._copied_at is None:
            return 0
        return max(0, self._copied_at + self.every - time.monotonic())

    def _is_job_over(self) -> bool:
        tree = self._copier.storage.session.tree
        return isinstance(self.failure, RankLost) or bool(tree and tree.failure)

    def _make_pass(self) -> None:
        storage = self._copier.storage
        self._passes += 1
        if tree := storage.session.tree:
            tree.post(tree.ring, storage.channel, self._passes)
        failure = None
        try:
            self._copy()
        except Exception as error:
            note_swallowed(error)
            failure = error
            self._back_off.fail()
        else:
            self._back_off.reset()
        self.failure = failure
        if storage.rank == 0 and not self._is_job_over():
            self._report(failure)
        self._answer_flushes(failure)

    def _copy(self) -> None:
        storage = self._copier.storage
        is_time = storage.rank == 0 and self._seconds_to_newest() == 0
        own = _Wish(self._offered, with_newest=is_time or bool(self._flushes))
        wish = storage.step(DOING, lambda: own, to_all(_joint_wish))
        copies = self._copier.copy(with_newest=wish.with_newest)
        if copies and wish.with_newest:
            self._copied_at = time.monotonic()
        if wish.with_newest or copies is None or any(copy.is_newest for copy in copies):
            self.settled = max(self.settled, wish.offer)
        if storage.rank == 0:
            debug(f"mirror: pass {self._passes} copied steps {[copy.name.step for copy in copies or ()]}")

    def _answer_flushes(self, failure: Exception | None) -> None:
        unanswered = []
        for flush in self._flushes:
            if flush.offer <= self.settled:
                flush.ticket.answer(None)
            elif failure:
                flush.ticket.answer(failure)
            else:
                unanswered.append(flush)
        self._flushes = unanswered

    def _clear(self, ticket: Ticket) -> None:
        try:
            self._copier.clear(lambda: ticket.is_awaited)
        except Exception as error:
            ticket.answer(error)
        else:
            ticket.answer(None)

    def _report(self, failure: Exception | None) -> None:
        store = self._copier.store
        if failure:
            self._outage = self._outage or _Outage()
            if self._outage.is_news():
                warn(f"Cannot copy to the mirror {store}, and will try again. {error_line(failure)}")
        elif self._outage:
            self._outage = None
            warn(f"The mirror {store} works again.")


class _Outage:
    """It is reported at once, after a minute, and then ever more rarely."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._notices = Notices(0)

    def is_news(self) -> bool:
        return self._notices.is_due(time.monotonic() - self._since + _LONGEST_PAUSE)
