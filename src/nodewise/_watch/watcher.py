"""Watches one attempt: judges the ranks' samples, says what it finds, and keeps the attempt's record.

It runs in the launcher of `nodewise run`, and in rank 0 under any other launcher.
"""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .._base.errors import NodewiseError
from .._base.text import duration, name_ranks, printable, warn
from .._base.waiting import AwakeClock
from .._jobs import record
from .._schedulers.slurm.controller import own_job
from .._schedulers.slurm.requeueing import ask_for_requeue, seconds_left
from . import notes, stacks, stalls, stragglers
from .progress import Sample

_RECORD_EVERY = 10.0
_HUNG_AT_WARNING = 10.0  # the least time without progress for a job that has been warned to count as hung


class Stall(NamedTuple):
    ranks: list[int]
    message: str
    is_fatal: bool
    wants_requeue: bool


def requeue_after_stall(stall: Stall) -> bool:
    """Have the job run again if it hung at its time limit. Returns whether Slurm has agreed."""
    if stall.wants_requeue and (job := own_job(os.environ)):
        try:
            return ask_for_requeue(job, True)
        except NodewiseError as error:
            warn(f"leaving the requeue of job {job} to its batch script: {error}")
            notes.leave(notes.REQUEUE)
    return False


class Watcher:
    def __init__(
        self,
        limit: float,
        writer: record.Writer,
        restart: int,
        say: Callable[[str], object],
        period: float = 0.25,
    ) -> None:
        self.samples: dict[int, Sample] = {}  # of the ranks that run, for the owner to fill
        self.clock = stalls.StallClock()
        self._limit, self._writer, self._say = limit, writer, say
        self._hosts: Sequence[str] = ()
        self._entry = record.Attempt(
            requeue=record.requeues(), restart=restart, started=time.time(), seen=time.time()
        )
        # From when until when ranks last stood waiting, and for whom.
        self._waited_for: tuple[float, float, list[int]] = 0, 0, []
        self._stragglers = stragglers.Stragglers()
        self._at_first_step: dict[int, Sample] = {}
        self._latest: dict[int, Sample] = {}  # of the ranks that have ended too
        self._awake = AwakeClock(period)
        self._period = period
        self._looked_at = self._written_at = self._moved_at = self._blind_until = 0.0
        self._is_reported = self._has_news = self._is_done_with_warning = False
        self._warned_at = math.inf
        self._patience: float | None = None
        writer.attempts.append(self._entry)
        writer.write()

    def begin(self, hosts: Sequence[str], since: float | None = None) -> None:
        """The ranks are starting, or have been running `since` then."""
        self._hosts, self._entry.hosts, self._has_news = hosts, [printable(host) for host in hosts], True
        self._entry.started = since or self._entry.started

    def retire(self, rank: int) -> None:
        if rank in self.samples:
            self._latest[rank] = self.samples.pop(rank)._replace(has_finished=True)

    def note(self, what: str, step: int) -> None:
        """What rank 0's `progress.listen` has heard."""
        if what == "saved":
            record.add(self._entry.saves, record.Save(step, time.time()))
        elif what == "resumed":
            self._entry.resumed = step
        elif what == "unfinished":  # Its requeue may end this process before `end` is called.
            self._entry.outcome = self._entry.outcome or what
            self._write()
        self._has_news = True

    def add_event(self, kind: str, message: str, rank: int | None = None, host: str | None = None) -> None:
        record.add(self._entry.events, record.event(kind, message, rank, host))
        self._has_news = True

    def warn_of_the_end(self) -> None:
        """The job has had a stop signal."""
        self._warned_at = min(self._warned_at, self._looked_at)

    def look(self, cut_for: Callable[[], float]) -> Stall | None:
        """Call this often. `cut_for()` is how long a node has been out of touch, and then nothing can be judged."""
        if (now := self._awake()) - self._looked_at < self._period:
            return None
        passed, self._looked_at = now - self._looked_at, now
        if cut := cut_for():  # TCP's retries double their interval, so the ranks may need as long again
            self._blind_until = now + cut
        self._follow(0 if now <= self._blind_until else passed)
        if now - self._written_at >= (1 if self._has_news else _RECORD_EVERY):
            self._write()
        clock = self.clock
        if clock.has_moved:
            self._moved_at = now
        elif now - self._moved_at > 2 * self._period and any(map(stalls.is_waiting, self.samples.values())):
            self._waited_for = self._moved_at, now, clock.behind
        if clock.has_moved:
            self._is_done_with_warning |= now > self._warned_at + 1  # it can stop by itself
            if self._is_reported:
                self._is_reported = False
                self._say("the ranks are making progress again.")
        if not clock.behind or not clock.quiet:
            return None
        is_warned = self._warned_at < math.inf and not self._is_done_with_warning
        if (is_warned and clock.quiet >= self._limit) or self._cannot_heed_warning(now):
            self._is_done_with_warning = True
            has_saved = any(sample.has_saved for sample in self._latest.values())
            has_saved |= any(attempt.saves for attempt in self._writer.attempts[:-1])  # before a restart
            ending = "It was asked to stop, and " + ("cannot." if has_saved else "has saved nothing new.")
            return self._stall(ending, is_fatal=has_saved, wants_requeue=has_saved)
        if clock.quiet >= self._limit:
            return self._stall(f"The limit is {self._limit:g} s.", is_fatal=True)
        if clock.is_unusual(clock.waited) and not self._is_reported:
            how = "Nothing is ended unless you set --stall-after or NODEWISE_STALL_AFTER."
            return self._stall(how if self._limit == math.inf else f"The limit is {self._limit:g} s.")
        return None

    def report(self, stall: Stall, found: Mapping[int, str]) -> Stall:
        """Say it, with the stacks. Where the counters did not tell the ranks apart, those may."""
        if len(stall.ranks) == len(found) > 1:
            stall = stall._replace(ranks=stacks.odd_ones(found))
        self._say(line := self.line(stall))
        self._say(stacks.show(found, self._hosts))
        self.add_event("stall", line, stall.ranks[0], self._hosts[stall.ranks[0]])
        return stall._replace(message=line)

    def line(self, stall: Stall) -> str:
        states = {stalls.doing(self._latest[rank]) for rank in stall.ranks if rank in self._latest}
        state = f" ({states.pop()})" if len(states) == 1 else ""
        few = [[rank] for rank in stall.ranks] if len(stall.ranks) <= 4 else [stall.ranks]
        return (
            f"{' and '.join(name_ranks(ranks, self._hosts) for ranks in few)} stalled{state}: {stall.message}"
        )

    def waited_for(self, waiter: int | None, least: float) -> Stall | None:
        """Whom a rank was waiting for, if its wait has just timed out after `least` seconds or more."""
        since, when, ranks = self._waited_for
        if not ranks or waiter in ranks or self._looked_at - when > 2 or when - since < least:
            return None
        return Stall(ranks, "the others' wait for it timed out.", False, False)

    def end(self, outcome: str, cause: record.Event | None = None) -> None:
        self._follow(0)
        self._entry.outcome, self._entry.cause = outcome, cause
        self._write()

    def _cannot_heed_warning(self, now: float) -> bool:
        """A job that stands still gets half of the time that is left to come round."""
        if self._is_done_with_warning or now < self._warned_at + 2:
            return False
        if self._patience is None:
            left = seconds_left(own_job(os.environ))
            self._patience = min(60, (20 if left is None else left) / 2)
        return now >= self._warned_at + self._patience and self.clock.is_unusual(
            self.clock.quiet, _HUNG_AT_WARNING
        )

    def _stall(self, ending: str, *, is_fatal: bool = False, wants_requeue: bool = False) -> Stall:
        self._is_reported = True
        message = f"the job has made no progress for {duration(self.clock.quiet)}. {ending}"
        return Stall(self.clock.behind, message, is_fatal, wants_requeue)

    def _follow(self, passed: float) -> None:
        self._latest |= self.samples
        self.clock.update(self._latest, passed)
        if not self.clock.has_stepped:
            return
        if self.clock.has_moved:
            self._entry.last_progress = time.time()
        if self._entry.first_step is None:
            self._entry.first_step, self._at_first_step = time.time(), dict(self._latest)
        for rank, ratio, cause in self._stragglers.update(self.samples, passed):
            why = "It waits longer for its data." if cause == "data" else "Its compute takes longer."
            who = name_ranks([rank], self._hosts)
            line = f"{who} is {ratio:.1f}x slower than the median, and holds up the job. {why}"
            self._say(line)
            self.add_event("straggler", line, rank, self._hosts[rank])

    def _write(self) -> None:
        if self._entry.first_step is not None and self._entry.hosts:
            nothing = Sample()
            splits = (
                stragglers.split(self._latest.get(rank, nothing), self._at_first_step.get(rank, nothing))
                for rank in range(len(self._hosts))
            )
            self._entry.splits = [record.Split(*(round(part, 3) for part in parts)) for parts in splits]
        self._entry.seen, self._written_at, self._has_news = time.time(), self._looked_at, False
        self._writer.write()
