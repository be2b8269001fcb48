"""Watches one attempt: judges the ranks' samples, says what it finds, and has it recorded.

It runs inside its owner's loop, so it never waits, neither for the scheduler nor for a disk.
"""

import enum
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from .._base.debug import debug
from .._base.text import duration, name_ranks
from .._base.waiting import AwakeClock
from .._jobs import record
from .._recovery import saves, timekeeper
from .._recovery.background import in_background
from .._recovery.requeue import seconds_left
from . import limits, stalls, stragglers
from .progress import Sample
from .recorder import Recorder

_PERIOD = 0.25  # seconds between two judgements
_IDLE_REPORTED_AFTER = 300.0  # seconds
_IDLE_AFTER_FAILURE = 120.0  # seconds. The ranks that are left have their own ways to end by then.
_MOST_NAMED_ALONE = 4  # More ranks than this are named as one list.

# After a stop signal, a job that stands still gets half of the time that is left to come round. All are seconds.
_HUNG_AT_WARNING = 10.0  # the least time without progress for it to count as hung
_LONGEST_PATIENCE = 60.0
_PATIENCE_WITH_NO_DEADLINE = 10.0
_ASK_AFTER = 2.0  # Most jobs move on sooner than this, and the scheduler is then not asked.
_REPORTS_IN_FLIGHT = 1.0  # Progress that shows this soon after the signal may have been made before it.


class Stall(NamedTuple):
    ranks: list[int]
    message: str
    is_fatal: bool = False
    wants_requeue: bool = False
    is_tie: bool = False  # Nothing tells its ranks apart, so none of them is to blame.


class _Wait(NamedTuple):
    """A time in which ranks stood waiting, on the watcher's clock."""

    since: float
    until: float
    for_ranks: list[int]


class _StopPhase(enum.Enum):
    """Where the attempt stands with a stop signal."""

    UNWARNED = enum.auto()
    WARNED = enum.auto()  # It has made no progress since, so it may be unable to stop.
    SETTLED = enum.auto()  # It has moved on and can stop by itself, or its hang has been reported.


class Watcher:
    def __init__(
        self, limit: float | None, writer: record.Writer, restart: int, say: Callable[[str], object]
    ) -> None:
        self.samples: dict[int, Sample] = {}  # of the ranks that run, for the job's monitor to fill
        self.clock = stalls.StallClock()
        self._idle = stalls.IdleClock()
        self.limit = limit
        self._expects_progress = True
        self._least_idle = 0.0
        self._say = say
        self._recorder = Recorder(writer, restart)
        self._stragglers = stragglers.Stragglers()
        self._hosts: Sequence[str] = ()
        self._latest: dict[int, Sample] = {}  # of the ranks that have ended too
        self._is_reported = False  # whether the present stall is
        self._phase = _StopPhase.UNWARNED
        self._time_left: Future[int | None] | None = None  # The scheduler can take a minute to answer.
        # These times are on a clock that stands while this process is stopped.
        self._awake = AwakeClock(_PERIOD)
        self._looked_at = 0.0
        self._moved_at = 0.0
        self._warned_at = 0.0
        self._blind_until = 0.0
        self._last_wait = _Wait(0, 0, [])

    def begin(self, hosts: Sequence[str], since: float | None = None) -> None:
        """The ranks are starting, or have been running `since` then."""
        self._hosts = hosts
        self._recorder.begin(hosts, since)

    def retire(self, rank: int) -> None:
        if rank in self.samples:
            self._latest[rank] = self.samples.pop(rank)._replace(has_finished=True)

    def hear_logged(self, curves: bytes) -> None:
        self._recorder.keep_logged(curves)

    def hear_news(self, what: str, step: int) -> None:
        """What rank 0's `progress.listen` has heard."""
        self._recorder.hear_news(what, step)

    def add_event(self, kind: str, message: str, rank: int | None = None, host: str | None = None) -> None:
        self._recorder.add_event(record.event(kind, message, rank, host))

    def expect_no_progress(self, *, has_failed: bool) -> None:
        """The ranks are on their way out. From now on, only idleness is a hang."""
        self._expects_progress = False
        if has_failed:
            self._least_idle = _IDLE_AFTER_FAILURE

    @property
    def has_saved_itself(self) -> bool:
        """Whether this attempt has."""
        return any(sample.has_saved for sample in self._latest.values())

    def marks(self, rank: int) -> int:
        """How far a rank has come in this attempt."""
        return int(self._latest.get(rank, Sample()).marks)

    def warn_of_the_end(self) -> None:
        """The job has had a stop signal."""
        if self._phase is _StopPhase.UNWARNED:
            self._phase = _StopPhase.WARNED
            self._warned_at = self._looked_at

    def look(self, cut_for: Callable[[], float]) -> Stall | None:
        """Call this often. `cut_for()` is how long a node has been out of touch, and then nothing can be judged."""
        now = self._awake()
        passed = now - self._looked_at
        if passed < _PERIOD:
            return None
        self._looked_at = now
        cut = cut_for()
        if cut:  # TCP's retries double their interval, so the ranks may need as long again.
            self._blind_until = now + cut
        self._follow(0 if now <= self._blind_until else passed)
        self._recorder.write_if_due()
        if self.clock.has_moved:
            self._see_progress(now)
            return None
        if now - self._moved_at > 2 * _PERIOD and any(map(stalls.is_waiting, self.samples.values())):
            self._last_wait = _Wait(self._moved_at, now, self.clock.behind)
        stall = None
        if self._expects_progress and self.clock.behind and self.clock.quiet:
            stall = self._verdict(now)
        return stall or self._verdict_on_idleness()

    def announce(self, stall: Stall, stacks: str) -> Stall:
        """Say it and record it. Returns it with the whole line as its message."""
        line = self.line(stall)
        self._say(line)
        self._say(stacks)
        if stall.is_tie:
            self.add_event("stall", line)
        else:
            self.add_event("stall", line, stall.ranks[0], self._hosts[stall.ranks[0]])
        return stall._replace(message=line)

    def line(self, stall: Stall) -> str:
        if len(stall.ranks) <= _MOST_NAMED_ALONE:
            who = " and ".join(name_ranks([rank], self._hosts) for rank in stall.ranks)
        else:
            who = name_ranks(stall.ranks, self._hosts)
        states = {stalls.doing(self._latest[rank]) for rank in stall.ranks if rank in self._latest}
        state = f" ({states.pop()})" if len(states) == 1 else ""
        tie = " Nothing tells these ranks apart, so none is blamed." if stall.is_tie else ""
        return f"{who} stalled{state}: {stall.message}{tie}"

    def waited_for(self, waiter: int | None, least: float) -> Stall | None:
        """Whom a rank was waiting for, if its wait has just timed out after `least` seconds or more."""
        wait = self._last_wait
        if not wait.for_ranks or wait.for_ranks == [waiter]:
            return None
        is_recent = self._looked_at - wait.until <= 2
        if not is_recent or wait.until - wait.since < least:
            return None
        if waiter in wait.for_ranks:  # It is only the first of them to give up.
            return Stall(wait.for_ranks, "their wait for each other timed out.", is_tie=True)
        return Stall(wait.for_ranks, "the others' wait for it timed out.")

    def end(self, outcome: str, cause: record.Event | None = None) -> None:
        self._follow(0)
        self._recorder.end(outcome, cause)

    def _follow(self, passed: float) -> None:
        self._latest |= self.samples
        self._idle.update(self.samples, passed)
        if not self._expects_progress:
            passed = 0
        self.clock.update(self._latest, passed)
        if self.has_saved_itself:
            timekeeper.see_save()
        if not self.clock.has_stepped:
            return
        self._recorder.follow(self._latest, self.clock.has_moved)
        for rank, ratio, cause in self._stragglers.update(self.samples, passed):
            why = "It waits longer for its data." if cause == "data" else "Its compute takes longer."
            who = name_ranks([rank], self._hosts)
            line = f"{who} is {ratio:.1f}x slower than the median, and holds up the job. {why}"
            debug(f"{who} is a straggler")
            self._say(line)
            self.add_event("straggler", line, rank, self._hosts[rank])

    def _see_progress(self, now: float) -> None:
        self._moved_at = now
        if self._phase is _StopPhase.WARNED and now > self._warned_at + _REPORTS_IN_FLIGHT:
            self._phase = _StopPhase.SETTLED
        if self._is_reported:
            self._is_reported = False
            self._say("the ranks are making progress again.")

    def _verdict(self, now: float) -> Stall | None:
        """What follows now that the job stands still."""
        is_over_limit = self.limit is not None and self.clock.quiet >= self.limit
        if self._phase is _StopPhase.WARNED and (is_over_limit or self._cannot_heed_warning(now)):
            self._phase = _StopPhase.SETTLED
            if self._has_saved():
                return self._stall("It was asked to stop, and cannot.", is_fatal=True, wants_requeue=True)
            if os.environ.get(saves.FOLDER):
                # It may be writing its own checkpoint now, so it gets all its time.
                return self._stall("It was asked to stop. If it has saved, it is requeued at its time limit.")
            return self._stall("It was asked to stop, and has saved nothing new.")
        if is_over_limit:
            return self._stall(self._outlook(), is_fatal=True)
        if self._is_reported or not self.clock.is_unusual(self.clock.waited):
            return None
        return self._stall(self._outlook())

    def _verdict_on_idleness(self) -> Stall | None:
        """This also holds where no progress is due: before the first step, in a save, and at exit."""
        idle = self._idle.idle
        if not idle:
            return None
        limit = max(limits.idle_limit(self.limit), self._least_idle)
        if any(sample.announced for sample in self.samples.values()):
            limit = max(limit, limits.IDLE_BY_DEFAULT)
        is_fatal = idle >= limit and self.limit != math.inf
        # Under a longer limit, efforts are counted too seldom to tell so soon.
        is_news = not self._is_reported and idle >= max(_IDLE_REPORTED_AFTER, limit / 6)
        if not (is_fatal or is_news):
            return None
        self._is_reported = True
        ending = "Nothing is ended." if self.limit == math.inf else f"The limit is {limit:g} s."
        if self.limit is None:
            ending += " --stall-after or NODEWISE_STALL_AFTER sets another, and off ends nothing."
        message = (
            f"the job has made no progress, and used no CPU, device or disk, for {duration(idle)}. {ending}"
        )
        ranks = self.clock.behind or stalls.exiting(self.samples)
        is_warned = self._phase is _StopPhase.WARNED
        return Stall(ranks, message, is_fatal, wants_requeue=is_fatal and is_warned and self._has_saved())

    def _outlook(self) -> str:
        if self.limit is None:
            return (
                "It is ended after 30 minutes with no use of a CPU, a device or a disk, or by --stall-after."
            )
        if self.limit == math.inf:
            return "Nothing is ended."
        return f"The limit is {self.limit:g} s."

    def _has_saved(self) -> bool:
        return self.has_saved_itself or self._recorder.saved_before_a_restart

    def _cannot_heed_warning(self, now: float) -> bool:
        since_warning = now - self._warned_at
        if since_warning < _ASK_AFTER:
            return False
        if since_warning < self._patience():
            return False
        return self.clock.is_unusual(self.clock.quiet, _HUNG_AT_WARNING)

    def _patience(self) -> float:
        """How long a job that was warned may stand still. Until the scheduler has answered, the longest."""
        if self._time_left is None:
            self._time_left = in_background("nodewise-time-left", seconds_left)
        if not self._time_left.done():
            return _LONGEST_PATIENCE
        left = self._time_left.result()
        if left is None:
            return _PATIENCE_WITH_NO_DEADLINE
        return min(_LONGEST_PATIENCE, left / 2)

    def _stall(self, ending: str, *, is_fatal: bool = False, wants_requeue: bool = False) -> Stall:
        self._is_reported = True
        message = f"the job has made no progress for {duration(self.clock.quiet)}. {ending}"
        return Stall(self.clock.behind, message, is_fatal, wants_requeue)
