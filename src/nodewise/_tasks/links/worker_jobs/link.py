"""A Dask cluster of our own whose workers are Slurm jobs, which join and leave while the run goes on."""

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...._base.debug import debug
from ...._base.text import counted, duration, listed, printable, warn
from ...._base.waiting import Notices
from ...._jobs.slurm import Slurm, job_cpus
from ...._schedulers import current
from ...._schedulers.jobs import JobPhase
from ...._stopping import signals
from ...._stopping.requeue import note_progress
from ...journal.driver_folder import Succession
from ...messages import DONE, SECONDS, STATUS, Drain, Needs, Offer, Order, Report, Work
from ...scheduling.link import Event
from ...scheduling.member import KilledForMemory, Member
from .. import own_cluster
from ..dask_link import DaskLink
from . import job_policy
from .handover import Handover
from .janitor import Janitor
from .job_queue import JobQueue
from .job_script import JobScript
from .worker_job import WorkerJob

_TICK = 0.1
_FIRST_NOTICE = 10.0
_EXIT_SECONDS = 10.0  # for a job to end by itself once its pools have
_VERDICT_SECONDS = 3.0  # for Slurm to say why a worker was signalled, or has vanished
_SCHEDULERS_DOING = "CANCELLED", "PREEMPTED", "TIMEOUT", "SUSPENDED", "PENDING", "REQUEUED"


class _Told(NamedTuple):
    """How a pool was told to leave."""

    drain: Drain
    ends_at: float  # its grace


@dataclass
class _JobNode:
    """One node of a job that has joined, where a pool runs."""

    joined: "_JoinedJob"
    node: str
    told: _Told | None = None


@dataclass
class _JoinedJob:
    """A job that has joined, with a pool for each of its nodes."""

    job: WorkerJob
    pools: dict[str, _JobNode] = field(default_factory=dict)
    busy: float = field(default_factory=time.monotonic)  # when it last had a task
    signalled: float | None = None
    is_set_aside: bool = False
    has_lost_a_node: bool = False
    makes_way: bool = False
    is_clean: bool = True  # all its pools that have ended did so in good order, so it will end by itself
    withheld: list[Event] = field(default_factory=list)
    asked: float = 0.0  # since when those have waited for Slurm's word

    def has_verdict(self, now: float) -> bool:
        """Slurm may not know yet that a job has ended, and says why only once it has."""
        is_known = bool(self.signalled) or self.job.phase not in (JobPhase.RUNNING, JobPhase.ENDING)
        return (self.job.seen > self.asked and is_known) or now > self.asked + _VERDICT_SECONDS


class SlurmJobs:
    """The `Link` to those jobs."""

    def __init__(
        self,
        slurm: Slurm,
        work: Work,
        needs: Needs,
        resume: str | None = None,
        succession: Succession | None = None,
    ) -> None:
        handover = self.handover = Handover(succession) if succession else None
        self._most = slurm.jobs
        self._grace = work.grace
        self._joined: dict[str, _JoinedJob] = {}
        self._pools: dict[str, _JobNode] = {}
        self._members: Mapping[str, Member] = {}  # the fleet's record of those pools
        self._recent: deque[float] = deque(maxlen=200)  # how long tasks took
        self._tasks = 0  # that are unfinished
        self._reviewed = 0.0
        self._biggest = 0  # the most slots that a job has had
        self._waiting: tuple[float, Notices] | None = None
        script = JobScript(slurm, needs, work.folder, work.log_dir, resume, succession)
        self._guess = job_policy.likely_slots(job_cpus(slurm).least, needs)
        self._lead = script.lead
        self.job_sizes = script.sizing

        def submit(credentials: dict[str, Any]) -> None:
            script.credentials = handover.publish(credentials) if handover else credentials
            self._queue.start()

        def connect() -> None:
            try:
                client = own_cluster.start_scheduler(self._stack, submit)
                self._connected.set_result(DaskLink(client, bool(needs.gpus_per_task), ours=True, once=True))
                self._stack.callback(self._link.close)
            except BaseException as error:
                self._connected.set_exception(error)

        with contextlib.ExitStack() as stack:
            stack.callback(lambda: script.close(jobs_stay=bool(handover and handover.jobs_stay)))
            self._queue = JobQueue(current.queue(), script, slurm.jobs, handover or Janitor())
            if handover:
                self._queue.inherit(handover.inherited)
                note_progress()  # A next driver would gain the jobs' places in the queue, even if no task has ended.
            stack.callback(self._queue.close)
            self._stack = stack.pop_all()
        # Dask takes a second to start. Meanwhile we learn how many jobs are wanted, and submit them.
        self._connected: Future[DaskLink] = Future()
        self._connecting = threading.Thread(target=connect, name="nodewise-dask", daemon=True)
        self._connecting.start()

    @property
    def _link(self) -> DaskLink:
        return self._connected.result()

    @property
    def complete(self) -> bool:
        jobs = list(self._queue.jobs.values())
        return bool(self._pools) and all(job.joined or not job.started for job in jobs)

    @property
    def is_gathering(self) -> bool:
        """Whether jobs of an earlier driver have yet to say which tasks they hold."""
        return bool(self.handover and self.handover.is_gathering(self._queue.live_jobs))

    def follow(self, members: Mapping[str, Member]) -> None:
        self._members = members

    def want(self, tasks: int) -> int:
        """`tasks` are those that the usual jobs can hold."""
        usual = {name: pool for name, pool in self._pools.items() if not pool.joined.job.larger}
        in_larger = sum(map(self._held, self._pools.keys() - usual.keys()))
        self._tasks = tasks + in_larger + len(self.job_sizes.larger)
        slots_each = self._biggest or self._guess
        # A pool that was told to leave takes no more tasks than it holds.
        placed = sum(self._held(name) if pool.told else self._slots(name) for name, pool in usual.items())
        # A job that has had no order yet is still to take its share of the tasks, as a queued one is.
        working = [joined.job for joined in self._joined.values() if any(map(self._slots, joined.pools))]
        waiting = max(tasks - placed, math.ceil(self.job_sizes.usual_jobs * slots_each))
        self._queue.want(waiting, slots_each, [job for job in working if not job.larger])
        return max(0, self._most - len(self._joined)) * slots_each

    def _held(self, name: str) -> int:
        member = self._members.get(name)
        return len(member.held) if member else 0

    def _slots(self, name: str) -> int:
        """A pool has none until its first order, which it never gets if no task fits it."""
        member = self._members.get(name)
        return member.slots.size if member and member.sent is not None else 0

    def send(self, name: str, order: Order) -> None:
        pool = self._pools.get(name)
        if pool and order.grace is not None and not pool.told:  # The run is ending.
            self._queue.wind_down()
        if pool and order.start and not pool.joined.job.larger:
            _, slots = order.start
            others = sum(self._slots(other) for other in pool.joined.pools if other != name)
            self._biggest = max(self._biggest, slots.size + others)
        self._link.send(name, order)

    def wake(self) -> None:
        if self._connected.done() and not self._connected.exception():
            self._link.wake()

    def set_aside(self, name: str) -> None:
        pool = self._pools.get(name)
        if pool:
            self._queue.avoid = self._queue.avoid | {pool.node}
            pool.joined.is_set_aside = len(pool.joined.pools) == 1

    def receive(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        if not self._connected.done():
            self._connecting.join(min(timeout, 0.02))
            return events
        for name, event in self._link.receive(timeout):
            if isinstance(event, Offer):
                events.append((name, self._admit(name, event)))
            elif name in self._pools:
                events += self._hear(self._pools[name].joined, name, event)
        if not events and self._queue.error:
            raise self._queue.error
        now = time.monotonic()
        if now > self._reviewed + _TICK:
            self._reviewed = now
            typical = job_policy.typical_seconds(self._recent)
            self._make_way()
            for joined in list(self._joined.values()):
                if not joined.withheld or joined.has_verdict(now):
                    events += self._review(joined, now, typical) + self._release(joined, now)
            self._say_what_is_awaited(now)
        return events

    def close(self) -> None:
        if not (self.handover and signals.signalled()):
            self._queue.wind_down()
        self._connecting.join()
        if self.handover:
            self.handover.end()
        self._stack.close()

    def _admit(self, name: str, offer: Offer) -> Offer:
        origin = self._link.origins.pop(name)
        job = self._queue.join(origin.job)
        if self.handover:
            self.handover.note_return(name, job.id, origin.kept)
        joined = self._joined.setdefault(job.id, _JoinedJob(job))
        joined.pools[name] = self._pools[name] = _JobNode(joined, origin.node)
        joined.busy = time.monotonic()
        return self.job_sizes.admit(offer._replace(job=job.id), job.larger)

    def _make_way(self) -> None:
        """Let the job with the fewest tasks finish them and leave, unless one is leaving anyway."""
        if not self._queue.must_make_way or any(pool.told for pool in self._pools.values()):
            return
        if self._joined and all(job.id in self._joined for job in self._queue.live_jobs()):
            chosen = min(self._joined.values(), key=lambda joined: sum(map(self._held, joined.pools)))
            chosen.makes_way = True

    def _hear(self, joined: _JoinedJob, name: str, event: Report | Drain | str) -> list[Event]:
        """What a signal or a loss costs the tasks depends on its cause, so the news waits for Slurm's word."""
        if isinstance(event, Report) and not joined.withheld and (joined.signalled or not event.stopping):
            return [self._pass_on(name, event)]
        if not joined.withheld:
            joined.asked = time.monotonic()
            self._queue.look_soon()
        if isinstance(event, Report) and event.stopping:
            joined.signalled = joined.signalled or joined.asked
        joined.withheld.append((name, event))
        return []

    def _release(self, joined: _JoinedJob, now: float) -> list[Event]:
        events: list[Event] = []
        job = joined.job
        withheld = joined.withheld
        joined.withheld = []
        for name, event in withheld:
            pool = joined.pools.get(name)
            if not pool:
                continue
            if isinstance(event, Report):
                events.append(self._pass_on(name, event))
                continue
            if job.state in _SCHEDULERS_DOING and not pool.told:  # it was killed outright, with no warning
                drain = Drain(f"is {job.state}", 0.0, warn=True, expires=job.state == "TIMEOUT")
                pool.told = _Told(drain, now)
                events.append((name, drain))
            reason = f"{event}, in job {job.id}"
            events.append((name, KilledForMemory(reason) if job.state == "OUT_OF_MEMORY" else reason))
            joined.has_lost_a_node |= not pool.told
            self._remove(name, is_clean=False)
        return events

    def _pass_on(self, name: str, report: Report) -> Event:
        pool = self._pools[name]
        if report.outcomes:
            pool.joined.busy = time.monotonic()
            self._recent.extend(
                outcome[SECONDS] for outcome in report.outcomes[-10:] if outcome[STATUS] == DONE
            )
        if report.ended:
            self._remove(name, is_clean=True)
        return name, report._replace(stopping=False)  # one job's signal does not stop the run

    def _review(self, joined: _JoinedJob, now: float, typical: float) -> list[Event]:
        """Tell the fleet if this job is to leave, or to leave sooner than it was told."""
        job = joined.job
        pools = joined.pools
        if (self._tasks and any(map(self._held, pools))) or self.is_gathering:
            joined.busy = now
        started = job.started or now
        self.job_sizes.note_limit(job.id, job.limit, is_usual=not job.larger)
        is_spared = job.phase is JobPhase.RUNNING or job.reason == "TimeLimit"
        standing = job_policy.Standing(
            used=now - started,
            limit=job.limit,
            idle=math.inf if joined.is_set_aside and joined.busy < now else now - joined.busy,
            queued=started - job.submitted,
            signalled=bool(joined.signalled),
            is_spared=is_spared and job.seen > (joined.signalled or now),
            lead=self._lead,
            has_lost_a_node=joined.has_lost_a_node,
            is_larger=bool(job.larger),
            is_in_the_way=self._queue.lacks_larger or (bool(job.larger) and self._queue.lacks_usual),
            makes_way=joined.makes_way,
        )
        drain = job_policy.drain(standing, typical, self._grace)
        if not drain:
            return []
        events: list[Event] = []
        for name, pool in list(pools.items()):
            if not self._slots(name) and now > joined.busy + job_policy.IDLE_LEAST:
                self._remove(name, is_clean=False)  # No task fits it, so the fleet has never used it.
            elif _is_news(drain, pool.told, now):
                ends_at = min(now + drain.grace, pool.told.ends_at if pool.told else math.inf)
                pool.told = _Told(drain, ends_at)
                debug(f"worker job {job.id} on {pool.node} {drain.reason}, and is to leave")
                events.append((name, drain._replace(grace=max(0.0, ends_at - now))))
        return events

    def _remove(self, name: str, is_clean: bool) -> None:
        pool = self._pools.pop(name)
        joined = pool.joined
        del joined.pools[name]
        joined.is_clean &= is_clean
        if joined.pools:
            return
        job = joined.job
        del self._joined[job.id]
        job.is_leaving = joined.is_clean
        job.cancel_at = time.monotonic() + (_EXIT_SECONDS if joined.is_clean else 0)
        self._queue.look_soon()
        if pool.told and pool.told.drain.warn:
            reason = pool.told.drain.reason
            warn(f"worker job {job.id} on {pool.node} {reason}. What it left unfinished runs again.")

    def _say_what_is_awaited(self, now: float) -> None:
        if not self._tasks or any(map(self._held, self._pools)):
            self._waiting = None
            return
        if not self._waiting:
            self._waiting = now, Notices(_FIRST_NOTICE)
        since, notices = self._waiting
        if notices.is_due(now - since):
            jobs = self._queue.live_jobs()
            states = Counter(map(_why_awaited, jobs))
            how = ", ".join(f"{count} {state}" for state, count in states.items()) or "none is queued yet"
            which = listed([job.id for job in jobs], 3) or counted(self._most, "job")
            warn(
                printable(f"after {duration(now - since)}, still waiting for a worker job ({which}): {how}.")
            )


def _is_news(drain: Drain, told: _Told | None, now: float) -> bool:
    """Whether this is graver than what a pool was told, or leaves it clearly less time."""
    if not told:
        return True
    is_graver = (drain.warn and not told.drain.warn) or (drain.expires and not told.drain.expires)
    return is_graver or now + drain.grace < told.ends_at - 3


def _why_awaited(job: WorkerJob) -> str:
    if job.started and not job.joined:
        return "running, but not yet joined"
    return f"{job.state} ({job.reason})"
