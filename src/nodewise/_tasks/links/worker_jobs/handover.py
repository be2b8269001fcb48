"""A driver's side of worker jobs that outlive it: taking over the last driver's, and leaving them to the next."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...._base import sockets
from ...._base.debug import swallow
from ...._base.waiting import polling
from ...._recovery.requeue import LONGEST_WATCH
from ...._schedulers import current
from ...._schedulers.errors import SchedulerError, SchedulerSilent
from ...._schedulers.jobs import JobPhase, QueuedJob
from ...._stopping import signals
from ...journal import driver_folder
from ...journal.driver_folder import ADDRESS, WORKERS, Succession
from ...journal.leftovers import Kept
from .janitor import Janitor
from .worker_job import WorkerJob

_TIME_TO_REJOIN = 10.0  # This comes on top of the time that a worker may take to miss the last driver.


class Handover:
    """For a `JobQueue` it takes the place of the janitor, which would cancel the jobs if this driver were killed."""

    def __init__(self, succession: Succession) -> None:
        self._succession = succession
        self._folder = Path(succession.folder)
        self.inherited = self._earlier_jobs() if succession.run > 1 else []
        self.jobs_stay = False
        self.kept: dict[str, Kept] = {}  # by the name of each pool that has joined, for the fleet to take
        self._awaited = {job.id for job in self.inherited if job.phase is JobPhase.RUNNING}
        self._rejoined: Counter[str] = Counter()
        self._deadline = float("inf")
        self._told: tuple[list[str], str | None] = [], None

    def _earlier_jobs(self) -> list[QueuedJob]:
        for waited in polling(pause=1, longest=15):
            try:
                jobs = driver_folder.jobs_of(self._succession.group, current.queue().jobs())
                break
            except SchedulerSilent:
                if waited > LONGEST_WATCH or signals.signalled():
                    raise
        return [job for job in jobs if job.phase is not JobPhase.ENDING]

    def publish(self, credentials: dict[str, Any]) -> dict[str, Any]:
        """Tell the workers where this driver is. Returns the credentials for new jobs."""
        published = credentials | {"succession": self._succession}
        driver_folder.write_note(self._folder / ADDRESS, published)
        self._deadline = time.monotonic() + sockets.lost_after() + _TIME_TO_REJOIN
        return published

    def note_return(self, pool: str, job: str, kept: Kept | None) -> None:
        if kept:
            self.kept[pool] = kept
        self._rejoined[job] += 1
        if not kept or self._rejoined[job] >= kept.nodes:
            self._awaited.discard(job)

    def is_gathering(self, live_jobs: Callable[[], list[WorkerJob]]) -> bool:
        """Whether a running job has yet to say which tasks it holds."""
        if time.monotonic() > self._deadline:
            self._awaited.clear()
        if self._awaited:
            self._awaited &= {job.id for job in live_jobs()}
        return bool(self._awaited)

    def end(self) -> None:
        """Call this before the workers lose their connection, since they then look whether another driver will come."""
        self.jobs_stay = self._succession.is_to_leave_jobs()
        if not self.jobs_stay:
            with swallow(OSError):
                (self._folder / ADDRESS).unlink()

    def tell(self, jobs: list[str], name: str | None) -> None:
        self._told = jobs, name

    def finish(self, patience: float) -> bool:
        if self.jobs_stay:
            with swallow(SchedulerError):
                self._cancel_queued_if_last()
            return True
        janitor = Janitor()
        janitor.tell(*self._told)
        (self._folder / WORKERS).unlink(missing_ok=True)
        return janitor.finish(patience)

    def _cancel_queued_if_last(self) -> None:
        """Running jobs see for themselves that no driver will come. A queued one would see it only when it starts."""
        queue = current.queue()
        own = current.own_job()
        parts = queue.describe(self._succession.job)
        if not own or not parts or will_run_again(parts[0], own.restarts):
            return
        queued = [
            job.id for job in driver_folder.jobs_of(self._succession.group, queue.jobs()) if job.is_queued
        ]
        if queued:
            queue.cancel(*queued)


def will_run_again(job: QueuedJob, restarts: int) -> bool:
    """For a job that has had a stop signal after that many requeues."""
    if job.restarts > restarts or job.is_queued:
        return True
    return job.may_requeue and (job.phase is JobPhase.RUNNING or job.has_timed_out)
