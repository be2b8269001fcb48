"""A Dask cluster of our own whose workers are Slurm jobs, which join and leave while the run goes on."""

import contextlib
import math
import os
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ...._base.text import counted, duration, listed, printable, warn
from ...._base.waiting import Notices
from ...._jobs.slurm import Slurm
from ...._schedulers.slurm import sbatch_options
from ...messages import DONE, Drain, Needs, Offer, Order, Report, Work
from ...scheduling.fleet import Event
from .. import own_cluster
from ..dask_link import DaskLink
from . import job_policy
from .job_queue import Job, JobQueue
from .job_script import JobScript

_TICK = 0.1
_FIRST_NOTICE = 10.0
_EXIT_SECONDS = 10.0  # for a job to end by itself once its pools have
_VERDICT_SECONDS = 3.0  # for Slurm to say why a worker was signalled, or has vanished
_SLURMS_DOING = "CANCELLED", "PREEMPTED", "TIMEOUT", "SUSPENDED", "PENDING", "REQUEUED"


@dataclass
class _Pool:
    member: "_Member"
    node: str
    slots: int = 0  # none until its first order
    held: int = 0
    told: tuple[Drain, float] | None = None  # and when that grace ends


@dataclass
class _Member:
    """A job that has joined, with a pool for each of its nodes."""

    job: Job
    pools: dict[str, _Pool] = field(default_factory=dict)
    busy: float = field(default_factory=time.monotonic)  # when it last had a task
    signalled: float | None = None
    is_set_aside: bool = False
    is_clean: bool = True  # all its pools that have ended did so in good order, so it will end by itself
    withheld: list[Event] = field(default_factory=list)
    asked: float = 0.0  # since when those have waited for Slurm's word

    def has_verdict(self, now: float) -> bool:
        """Slurm may not know yet that a job has ended, and says why only once it has."""
        is_known = bool(self.signalled) or self.job.state not in ("RUNNING", "COMPLETING")
        return (self.job.seen > self.asked and is_known) or now > self.asked + _VERDICT_SECONDS


class SlurmJobs:
    """The `Link` to those jobs."""

    def __init__(self, slurm: Slurm, work: Work, needs: Needs) -> None:
        self._most, self._grace = slurm.jobs, work.grace
        self._members: dict[str, _Member] = {}
        self._pools: dict[str, _Pool] = {}
        self._recent: deque[float] = deque(maxlen=200)  # how long tasks took
        self._tasks, self._reviewed, self._biggest = 0, 0.0, 0
        self._waiting: tuple[float, Notices] | None = None
        script = JobScript(slurm, work.folder, work.log_dir)
        self._guess = job_policy.likely_slots(script.options, needs)
        options = [*sbatch_options.defaults(script.options, os.environ, ""), *script.options]
        self._lead = (sbatch_options.own_warning(options, os.environ) or ("", 0))[1]

        def submit(credentials: dict[str, Any]) -> None:
            script.credentials = credentials
            self._queue.start()

        def connect() -> None:
            try:
                client = own_cluster.start_scheduler(self._stack, submit)
                self._connected.set_result(DaskLink(client, bool(needs.gpus_per_task), ours=True, once=True))
                self._stack.callback(self._link.close)
            except BaseException as error:
                self._connected.set_exception(error)

        with contextlib.ExitStack() as stack:
            stack.callback(script.remove_empty_logs)
            self._queue = JobQueue(script, slurm.jobs)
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

    def want(self, tasks: int) -> int:
        self._tasks = tasks
        each = self._biggest or self._guess
        placed = sum(pool.held if pool.told else pool.slots for pool in self._pools.values())
        # A job that has had no order yet is still to take its share of the tasks, as a queued one is.
        working = [m.job for m in self._members.values() if any(pool.slots for pool in m.pools.values())]
        self._queue.want(tasks - placed, each, working)
        return max(0, self._most - len(self._members)) * each

    def send(self, name: str, order: Order) -> None:
        if pool := self._pools.get(name):
            pool.held += len(order.tasks)
            if order.grace is not None and not pool.told:  # the run is ending
                self._queue.wind_down()
            if order.start:
                pool.slots = order.start[1].size
                self._biggest = max(self._biggest, sum(each.slots for each in pool.member.pools.values()))
        self._link.send(name, order)

    def wake(self) -> None:
        if self._connected.done() and not self._connected.exception():
            self._link.wake()

    def set_aside(self, name: str) -> None:
        if pool := self._pools.get(name):
            self._queue.avoid = self._queue.avoid | {pool.node}
            pool.member.is_set_aside = len(pool.member.pools) == 1

    def receive(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        if not self._connected.done():
            self._connecting.join(min(timeout, 0.02))
            return events
        for name, event in self._link.receive(timeout):
            if isinstance(event, Offer):
                events.append((name, self._admit(name, event)))
            elif pool := self._pools.get(name):
                events += self._hear(pool.member, name, event)
        if not events and self._queue.error:
            raise self._queue.error
        if (now := time.monotonic()) > self._reviewed + _TICK:
            self._reviewed, typical = now, job_policy.typical_seconds(self._recent)
            for member in list(self._members.values()):
                if not member.withheld or member.has_verdict(now):
                    events += self._review(member, now, typical) + self._release(member, now)
            self._say_what_is_awaited(now)
        return events

    def close(self) -> None:
        self._queue.wind_down()
        self._connecting.join()
        self._stack.close()

    def _admit(self, name: str, offer: Offer) -> Offer:
        origin = self._link.origins.pop(name)
        job = self._queue.join(origin.job)
        job.cancel_at, job.is_leaving = math.inf, False
        member = self._members.setdefault(job.id, _Member(job))
        member.pools[name] = self._pools[name] = _Pool(member, origin.node)
        member.busy = time.monotonic()
        return offer._replace(job=job.id)

    def _hear(self, member: _Member, name: str, event: Report | Drain | str) -> list[Event]:
        """What a signal or a loss costs the tasks depends on its cause, so the news waits for Slurm's word."""
        if isinstance(event, Report) and not member.withheld and (member.signalled or not event.stopping):
            return [self._pass_on(name, event)]
        if not member.withheld:
            member.asked = time.monotonic()
            self._queue.look_soon()
        if isinstance(event, Report) and event.stopping:
            member.signalled = member.signalled or member.asked
        member.withheld.append((name, event))
        return []

    def _release(self, member: _Member, now: float) -> list[Event]:
        events: list[Event] = []
        job, withheld, member.withheld = member.job, member.withheld, []
        for name, event in withheld:
            if not (pool := member.pools.get(name)):
                continue
            if isinstance(event, Report):
                events.append(self._pass_on(name, event))
                continue
            if job.state in _SLURMS_DOING and not pool.told:  # it was killed outright, with no warning
                pool.told = Drain(f"is {job.state}", 0.0, True, job.state == "TIMEOUT"), now
                events.append((name, pool.told[0]))
            events.append((name, f"{event}, in job {job.id}"))
            self._remove(name, is_clean=False)
        return events

    def _pass_on(self, name: str, report: Report) -> Event:
        pool = self._pools[name]
        if report.outcomes:
            pool.member.busy = time.monotonic()
            self._recent.extend(outcome[4] for outcome in report.outcomes[-10:] if outcome[1] == DONE)
        pool.held -= len(report.outcomes) + len(report.returned)
        if report.ended:
            self._remove(name, is_clean=True)
        return name, report._replace(stopping=False)  # one job's signal does not stop the run

    def _review(self, member: _Member, now: float, typical: float) -> list[Event]:
        """Tell the fleet if this job is to leave, or to leave sooner than it was told."""
        job, pools = member.job, member.pools
        if self._tasks and any(pool.held for pool in pools.values()):
            member.busy = now
        started, is_spared = job.started or now, job.state == "RUNNING" or job.reason == "TimeLimit"
        standing = job_policy.Standing(
            used=now - started,
            limit=job.limit,
            idle=math.inf if member.is_set_aside and member.busy < now else now - member.busy,
            queued=started - job.submitted,
            signalled=bool(member.signalled),
            is_spared=is_spared and job.seen > (member.signalled or now),
            lead=self._lead,
        )
        if not (drain := job_policy.drain(standing, typical, self._grace)):
            return []
        events: list[Event] = []
        for name, pool in list(pools.items()):
            before, ends = pool.told or (None, math.inf)
            is_graver = not before or drain.warn > before.warn or drain.expires > before.expires
            if not pool.slots and now > member.busy + job_policy.IDLE_LEAST:
                self._remove(name, is_clean=False)  # no task fits it, so the fleet has never used it
            elif is_graver or now + drain.grace < ends - 3:
                pool.told = drain, min(ends, now + drain.grace)
                events.append((name, drain._replace(grace=max(0.0, pool.told[1] - now))))
        return events

    def _remove(self, name: str, is_clean: bool) -> None:
        pool = self._pools.pop(name)
        member, job = pool.member, pool.member.job
        del member.pools[name]
        member.is_clean &= is_clean
        if member.pools:
            return
        del self._members[job.id]
        job.is_leaving, job.cancel_at = member.is_clean, time.monotonic() + _EXIT_SECONDS * member.is_clean
        self._queue.look_soon()
        if pool.told and pool.told[0].warn:
            warn(
                f"worker job {job.id} on {pool.node} {pool.told[0].reason}. What it left unfinished runs again."
            )

    def _say_what_is_awaited(self, now: float) -> None:
        if not self._tasks or any(pool.held for pool in self._pools.values()):
            self._waiting = None
            return
        since, notices = self._waiting = self._waiting or (now, Notices(_FIRST_NOTICE))
        if notices.is_due(now - since):
            jobs = [job for job in list(self._queue.jobs.values()) if job.is_live]
            states = Counter(
                "running, but not yet joined"
                if job.started and not job.joined
                else f"{job.state} ({job.reason})"
                for job in jobs
            )
            how = ", ".join(f"{count} {state}" for state, count in states.items()) or "none is queued yet"
            which = listed([job.id for job in jobs], 3) or counted(self._most, "job")
            warn(
                printable(f"after {duration(now - since)}, still waiting for a worker job ({which}): {how}.")
            )
