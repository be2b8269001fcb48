"""Keeps the wanted number of worker jobs in the scheduler's queue.

The queue's calls may take a minute, so they all run in one thread here. The link only sets what it wants, and reads
what was last seen.
"""

import enum
import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from ...._base.debug import debug
from ...._base.errors import NodewiseError
from ...._base.sockets import connect_timeout
from ...._base.text import counted, printable, warn
from ...._base.waiting import BackOff, Notices, polling
from ...._schedulers.errors import SchedulerError, SchedulerSilent
from ...._schedulers.jobs import JobPhase, QueuedJob
from ...._schedulers.protocols import Queue
from ...messages import Size
from . import job_policy
from .worker_job import Caretaker, JobSource, WorkerJob

_LONGEST_PAUSE = 30.0  # between two questions
_FIRST_BACK_OFF = 2.0
_LONGEST_BACK_OFF = 300.0
_BENEFIT_OF_DOUBT = 10.0  # after the first job has died, for others that are starting


class _Demand(NamedTuple):
    waiting: int = 0  # tasks that have no place
    slots_each: int = 1
    working: Sequence[WorkerJob] = ()


class _FirstDeath(NamedTuple):
    """A job ended before any had joined. Unless one joins soon, the others are taken to be as broken."""

    at: float
    message: str


class _RunPhase(enum.Enum):
    STARTING = enum.auto()  # No job has joined yet, so a refusal or a death ends the run.
    WORKING = enum.auto()  # One has, so those only delay the next job.
    CLOSED = enum.auto()


class _Pace:
    """When to ask the queue: soon after an event or the start of an outage, and then ever more rarely."""

    def __init__(self) -> None:
        self.asked_at = time.monotonic()
        self.event_at = self.asked_at
        self.silent_since: float | None = None
        self._notices = Notices(0)

    def is_due(self, now: float) -> bool:
        if self.silent_since is None:
            pause = max(1, self.asked_at - self.event_at)
        else:
            pause = 1 + (self.asked_at - self.silent_since) / 2
        return now >= self.asked_at + min(pause, _LONGEST_PAUSE)

    def note_failure(self) -> bool:
        """Returns whether the user should be told."""
        self.asked_at = time.monotonic()
        if self.silent_since is None:
            self.silent_since = self.asked_at
            self._notices = Notices(0)
        # The head start makes the second notice come after 15 s, and not at once.
        return self._notices.is_due(self.asked_at - self.silent_since + 15)


class JobQueue:
    def __init__(self, queue: Queue, source: JobSource, most: int, janitor: Caretaker) -> None:
        self._queue = queue
        self._source = source
        self._most = most
        self._janitor = janitor
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._main, name="nodewise-worker-jobs", daemon=True)

        # The link reads these.
        self.jobs: dict[str, WorkerJob] = {}  # until they have ended
        self.error: BaseException | None = None
        self.lacks_usual = False  # A usual job is wanted, and the run has as many jobs as it may have.
        self.lacks_larger = False
        self.must_make_way = False  # A usual job has the place of the only larger one.

        # The link sets these.
        self.avoid: set[str] = set()  # nodes
        self._phase = _RunPhase.STARTING
        self._demand = _Demand()

        # These are the thread's own.
        self._pace = _Pace()
        self._back_off = BackOff(_FIRST_BACK_OFF, _LONGEST_BACK_OFF)
        self._largest_array = most
        self._larger_places = 0
        self._larger_served_at = time.monotonic()  # when no task last waited in vain for a larger job
        self._all_needed_at = time.monotonic()  # when there were last no more jobs than were wanted
        self._may_have_strays = False  # jobs that the scheduler took without giving us their ids
        self._first_death: _FirstDeath | None = None

    def inherit(self, jobs: Sequence[QueuedJob]) -> None:
        """Call this before `start`."""
        for seen in jobs:
            job = self._add(seen.id)
            job.is_inherited = True
            job.larger = self._source.size_of(seen)
            job.update(seen, time.monotonic())

    def start(self) -> None:
        self._thread.start()

    def want(self, waiting: int, slots_each: int, working: Sequence[WorkerJob]) -> None:
        before = self._wanted
        self._demand = _Demand(waiting, slots_each, working)
        if self._wanted > before:
            self._woken.set()

    @property
    def _wanted(self) -> int:
        """How many usual jobs the run is to have."""
        return min(self._usual_demand, self._most - self._larger_places)

    @property
    def _usual_demand(self) -> int:
        demand = self._demand
        # A job that the scheduler has ended may still be handing back its tasks. It must not be replaced twice.
        working = sum(job.is_live for job in demand.working)
        return job_policy.jobs_wanted(demand.waiting, working, demand.slots_each, self._most)

    def live_jobs(self) -> list[WorkerJob]:
        return [job for job in list(self.jobs.values()) if job.is_live]

    def wind_down(self) -> None:
        """Queued jobs would only start in the place of those that now end."""
        self._demand = _Demand()
        self._all_needed_at = -math.inf
        self._woken.set()

    def join(self, name: str) -> WorkerJob:
        """Note that a job's worker has reached us. The job may be a stray, and so be new to us."""
        job = self._add(name)
        job.joined = True
        job.state = "RUNNING"
        job.started = job.started or time.monotonic()
        job.is_leaving = False
        job.cancel_at = math.inf
        if self._phase is _RunPhase.STARTING:
            self._phase = _RunPhase.WORKING
        self._back_off.reset()
        self.look_soon()
        return job

    def look_soon(self) -> None:
        self._pace.event_at = time.monotonic()
        self._woken.set()

    def close(self) -> None:
        self._phase = _RunPhase.CLOSED
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(3)  # It may be about to learn a new job's id.
        self._brief_janitor()
        if not self._janitor.finish(10):
            warn(
                f"{self._queue.name} does not answer. The run's jobs will be cancelled when it does, or exit as "
                "they start."
            )

    def _main(self) -> None:
        try:
            self._source.prepare()
            while not self._has_closed():
                self.tend()
                self._woken.wait(0.25)
                self._woken.clear()
        except Exception as error:
            self.error = error

    def tend(self) -> None:
        """One round of the thread: look if that is due, and then cancel or submit. Raises if the run cannot go on."""
        now = time.monotonic()
        try:
            has_reason_to_look = self.jobs or self._may_have_strays or self._pace.silent_since is not None
            if has_reason_to_look and self._pace.is_due(now):
                self._look()
            # In an outage, a request would only wait in the controller's backlog, and take effect much later.
            if self._pace.silent_since is None:
                self._adjust(now)
        except SchedulerError as error:
            if self._pace.note_failure():
                news = f"{self._queue.name} does not answer, and will be asked again. Running tasks go on."
                warn(printable(f"{news} {error}"))
        self._brief_janitor()

    def _add(self, name: str) -> WorkerJob:
        return self.jobs.setdefault(name, WorkerJob(name, self._source.limit))

    def _look(self) -> None:
        now = self._pace.asked_at = time.monotonic()
        found = self._queue.jobs()
        self._pace.silent_since = None
        if self._may_have_strays:
            for each in found.values():
                if each.name == self._source.own_name and each.state == "PENDING":
                    self._add(each.id)
        deaths = {}
        for job in list(self.jobs.values()):
            has_joined_since = job.started and job.started > now
            if not has_joined_since:
                how = self._take_news(job, found.get(job.id), now)
                if how:
                    deaths[job.id] = how
        if deaths:
            self._note_deaths(deaths, now)

    def _take_news(self, job: WorkerJob, seen: QueuedJob | None, now: float) -> str | None:
        """Returns what became of the job, if it has come to nothing."""
        job.update(seen, now)
        if job.state == "PENDING" and job.started:  # It was requeued, so it will join anew.
            self.jobs[job.id] = WorkerJob(job.id, job.limit, larger=job.larger)
        elif job.phase is JobPhase.ENDED:
            del self.jobs[job.id]
            if not job.joined and not job.is_inherited and job.state != "PREEMPTED":
                how = f" as {seen.state}, with status {seen.status}," if seen else ""
                return f"ended{how} before it joined the run"
        elif (
            job.phase is JobPhase.RUNNING and not job.joined and job.seconds_to_join(now) > connect_timeout()
        ):
            job.cancel_at = now
            return f"did not join the run within {connect_timeout():g} s (NODEWISE_CONNECT_TIMEOUT)"
        return None

    def _note_deaths(self, deaths: dict[str, str], now: float) -> None:
        first, *others = deaths
        also = f", as did {counted(len(others), 'other')}" if others else ""
        message = f"Worker job {first} {deaths[first]}{also}. {self._source.last_words(first)}"
        if self._phase is not _RunPhase.STARTING:
            self._pause_submitting(message)
        elif not self._first_death:
            self._first_death = _FirstDeath(now, message)

    def _adjust(self, now: float) -> None:
        live = self.live_jobs()
        self._judge_first_death(now, others_are_starting=any(job.started for job in live))
        usual = [job for job in live if not job.larger]
        larger = [job for job in live if job.larger]
        new = self._plan_larger(usual, larger, now)
        unwanted = self._unwanted(usual, now) + self._unwanted_larger(larger, now)
        may_submit = len(live) < self._most and self._back_off.is_due() and not self._first_death
        if unwanted:
            debug(f"cancelling worker jobs that are not wanted: {', '.join(unwanted)}")
            self._queue.cancel(*unwanted)
            for name in unwanted:
                self.jobs.pop(name, None)
        elif new and may_submit:
            self._send(1, len(live), new[0])
        elif len(usual) >= self._wanted:
            self._largest_array = self._most
        elif may_submit:
            self._submit(len(usual), len(live))

    def _plan_larger(self, usual: list[WorkerJob], larger: list[WorkerJob], now: float) -> list[Size]:
        """Share the run's places between the two kinds. Returns the larger jobs that are to be submitted."""
        coming = [job for job in larger if not job.joined]
        needed, new = self._source.sizing.plan([job.larger for job in coming if job.larger], self._most)
        for place in needed:
            coming[place].needed_at = now
        if larger or not new:
            self._larger_served_at = now
        kept = len(larger) - len(coming) + len(needed)
        self._larger_places = job_policy.larger_places(
            self._most,
            self._usual_demand,
            kept + len(new),
            has_usual=bool(usual),
            waited=now - self._larger_served_at,
        )
        is_full = len(usual) + len(larger) >= self._most
        self.lacks_usual = is_full and len(usual) < self._usual_demand
        self.lacks_larger = is_full and bool(new)
        is_first = self.lacks_larger and self._larger_places > 0 and not larger
        is_overdue = is_first and now > self._larger_served_at + job_policy.MAKE_WAY_AFTER
        self.must_make_way = is_overdue and all(job.started for job in usual)
        return new[: max(0, self._larger_places - len(larger))]

    def _unwanted_larger(self, larger: list[WorkerJob], now: float) -> list[str]:
        unwanted = [job.id for job in larger if now >= job.cancel_at]
        lull = 0.0 if self.lacks_usual or self.lacks_larger else job_policy.IDLE_LEAST
        for job in larger:
            if job.started or not job.larger:
                continue
            if self._source.is_final(job.reason, is_queued=True):
                self._source.sizing.note_refusal(job.larger, f"it would wait for ever ({job.reason}).")
                unwanted.append(job.id)
            elif now > job.needed_at + lull:
                unwanted.append(job.id)
        return unwanted

    def _judge_first_death(self, now: float, others_are_starting: bool) -> None:
        death = self._first_death
        if not death:
            return
        if self._phase is not _RunPhase.STARTING:
            self._first_death = None
            self._pause_submitting(death.message)
        elif not others_are_starting or now > death.at + _BENEFIT_OF_DOUBT:
            raise NodewiseError(death.message)

    def _unwanted(self, live: list[WorkerJob], now: float) -> list[str]:
        """The jobs whose time to be cancelled has come, and the queued ones that are too many."""
        if len(live) <= self._wanted:
            self._all_needed_at = now
        # A queued job has a place in the queue to lose, so it outlasts a short lull.
        is_long_lull = now > self._all_needed_at + job_policy.IDLE_LEAST
        keep = self._wanted if is_long_lull else self._most - self._larger_places
        started_first = sorted(live, key=lambda job: not job.started)
        overdue = [job.id for job in live if now >= job.cancel_at]
        return overdue + [job.id for job in started_first[keep:] if not job.started]

    def _submit(self, usual: int, live: int) -> None:
        self._let_demand_settle()
        has_news = self._source.sizing.larger and not self._larger_places and not usual
        if not has_news:  # Otherwise the places must first be shared anew.
            self._send(min(self._wanted - usual, self._most - live, self._largest_array), live)

    def _send(self, count: int, live: int, larger: Size | None = None) -> None:
        if count < 1 or self._has_closed():
            return
        had_strays = self._may_have_strays
        self._may_have_strays = True  # The caller may be killed before the ids are known.
        self._brief_janitor()
        try:
            names = self._source.submit(count, sorted(self.avoid), larger)
        except SchedulerError as error:
            # A limit on the queue or on arrays refuses the whole array, and may allow a smaller one.
            self._largest_array = max(1, count // 2)
            if isinstance(error, SchedulerSilent):
                raise
            self._may_have_strays = had_strays
            if count == 1:
                self._note_refusal(printable(str(error), keep="\n"), live, larger)
        else:
            if self._has_closed():  # Then the janitor may have finished already.
                self._queue.cancel(*names)
            for name in names:
                self._add(name).larger = larger
                if larger and larger.seconds:
                    self.jobs[name].limit = larger.seconds
            self._may_have_strays = had_strays
            self._pace.asked_at = time.monotonic()
            self.look_soon()
        self._woken.set()

    def _has_closed(self) -> bool:
        return self._phase is _RunPhase.CLOSED

    def _let_demand_settle(self) -> None:
        """The caller may still be reading items, and one array is better than several."""
        before = None
        for _ in polling(1):
            if self._wanted in (before, self._most):
                return
            before = self._wanted

    def _note_refusal(self, said: str, live: int, larger: Size | None) -> None:
        if larger and not self.avoid and self._source.is_final(said, is_queued=False):
            self._source.sizing.note_refusal(larger, " ".join(said.split()))
            return
        if not live and self._phase is _RunPhase.STARTING:
            raise NodewiseError(f"{self._queue.name} refused the worker jobs:\n{said}")
        self.avoid = set()  # Those nodes may have been all that fit.
        self._pause_submitting(
            f"{self._queue.name} refuses another worker job, beside the {live} that the run has:\n{said}"
        )

    def _pause_submitting(self, why: str) -> None:
        warn(f"{why}\nThe run goes on, and submits no job for {self._back_off.fail():g} s.")

    def _brief_janitor(self) -> None:
        jobs = [job.id for job in self.live_jobs() if not job.is_leaving]
        self._janitor.tell(jobs, self._source.own_name if self._may_have_strays else None)
