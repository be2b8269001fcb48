"""Where jobs stand: by the queue, else by the site's accounts, else by what the job itself left.

Whoever waits for a job or shows one asks here, so that all agree, and one question to the queue serves them all.
"""

import math
import re
import threading
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._base.exit_hooks import per_process
from .._schedulers import current
from .._schedulers.errors import SchedulerError
from .._schedulers.jobs import UNKNOWN, JobPhase, QueuedJob
from . import logs, receipts, reuse

__all__ = ["UNKNOWN", "combined", "forgotten_elements", "from_own_files", "look_up", "look_up_parts", "watch"]

# What slurmstepd writes into the log of a job that it ends.
_ENDINGS = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "": "CANCELLED"}


class _ClusterView:
    """What is known of one cluster's jobs."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._asked_at = -math.inf
        self._queued: dict[str, QueuedJob] = {}  # the latest answer
        self._error: SchedulerError | None = None  # or why there was none
        self._wanted: set[str] = set()
        self._ended_parts: dict[str, list[QueuedJob]] = {}
        self._forgotten: dict[str, QueuedJob] = {}

    def watch(self, job: str, changed: bool) -> None:
        self._wanted.add(job)
        if changed:
            self._asked_at = -math.inf
            self._forgotten.pop(job, None)
            self._ended_parts.pop(job, None)

    def parts(self, job: str, max_age: float) -> list[QueuedJob]:
        self._wanted.add(job)
        if job in self._forgotten:
            return [self._forgotten[job]]
        # A job that the last answer lacks may have been submitted since, by another process.
        may_be_new = not self._error and not _parts_among(self._queued, job)
        if may_be_new or time.monotonic() >= self._asked_at + max_age:
            self._ask()
        if self._error:
            raise self._error
        parts = _parts_among(self._queued, job)
        if parts:
            return self._completed(job, parts)
        self._look_up_forgotten()
        return [self._forgotten[job]]

    def _ask(self) -> None:
        try:
            self._queued = current.queue(self._cluster).jobs()
            self._error = None
        except SchedulerError as error:
            self._error = error
        self._asked_at = time.monotonic()

    def _completed(self, job: str, queued: list[QueuedJob]) -> list[QueuedJob]:
        """The queue forgets an array's elements one by one, and the status of those still counts."""
        reuse.notice_queued(combined(queued), self._cluster)
        known = {part.id for part in queued}
        parts = queued + [part for part in self._ended_parts.get(job, []) if part.id not in known]
        self._ended_parts[job] = [part for part in parts if part.has_ended]
        whole = combined(parts)
        if whole.state == "COMPLETED" and whole.id != job:
            # An element may have failed and been forgotten before we first asked.
            ending = receipts.ending(job)
            if ending and ending.status:
                whole = self._forgotten[job] = from_own_files(job)
                parts = [whole]
        if whole.has_ended:
            receipts.note_state(job, whole.state)
        return parts

    def _look_up_forgotten(self) -> None:
        """One question to the accounts covers every wanted job that the queue lacks."""
        jobs = sorted(
            job for job in self._wanted - self._forgotten.keys() if not _parts_among(self._queued, job)
        )
        accounts = current.queue(self._cluster).history(jobs)
        for job in jobs:
            parts = _parts_among(accounts, job)
            has_ended = parts and combined(parts).has_ended
            self._forgotten[job] = from_own_files(job, combined(parts) if has_ended else None)


@dataclass
class _Views:
    by_cluster: dict[str, _ClusterView] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.RLock)

    def of(self, cluster: str) -> _ClusterView:
        return self.by_cluster.setdefault(cluster, _ClusterView(cluster))


_views = per_process(_Views())


def watch(job: str, cluster: str, *, changed: bool = False) -> None:
    """Have this job looked up with the others. If it has just `changed`, the last answer will not do."""
    with _views.lock:
        _views.of(cluster).watch(job, changed)


def look_up(job: str, cluster: str, max_age: float) -> QueuedJob:
    """The job as a whole, by an answer of at most `max_age` seconds. Raises SchedulerError if there is none."""
    return combined(look_up_parts(job, cluster, max_age))


def look_up_parts(job: str, cluster: str, max_age: float) -> list[QueuedJob]:
    """The elements of an array, the components of a heterogeneous job, or else the one job. Never empty."""
    with _views.lock:
        return _views.of(cluster).parts(job, max_age)


def combined(parts: Sequence[QueuedJob]) -> QueuedJob:
    """An array or a heterogeneous job is as far as its slowest part, and as good as its worst."""
    return max(parts, key=lambda part: (not part.has_ended, part.phase is JobPhase.RUNNING, part.status))


def _parts_among(jobs: dict[str, QueuedJob], job: str) -> list[QueuedJob]:
    if job in jobs:
        return [jobs[job]]
    return [part for part in jobs.values() if job in (part.number, part.whole_id)]


def from_own_files(job: str, accounted: QueuedJob | None = None) -> QueuedJob:
    """How a job ended, by its receipt, its exit status and its log. What is `accounted` goes before those."""
    if accounted:
        reuse.notice_accounted(accounted)  # This may set the files aside, so it comes before they are read.
    ending = receipts.ending(job)
    status, restarts = ending or (0, 0)
    if accounted:
        return replace(accounted, restarts=restarts)

    state = UNKNOWN
    if ending:
        state = "FAILED" if status else "COMPLETED"
    receipt = receipts.read(job.partition("_")[0])
    noted = receipt.state if receipt and "_" not in job else None  # That of an array is its worst element's.
    number = receipts.number_of(job)
    if noted and not (noted == "COMPLETED" and status):
        state = noted
    elif receipt and state != "COMPLETED":
        state = _state_in_log(job, number, restarts) or state
    name = receipt.name if receipt and (number != job or "_" not in job) else ""
    return QueuedJob(job, number, state, restarts=restarts, exit_code=status, name=name)


def forgotten_elements(array: str, known: Container[str], most: int | None = None) -> list[QueuedJob]:
    """The elements of an array that have started and are not `known`, or the last `most` of those."""
    ids = [f"{array}_{index}" for index in sorted(receipts.elements(array), key=int)]
    forgotten = [job for job in ids if job not in known]
    return [from_own_files(job) for job in forgotten[-most if most else 0 :]]


def _state_in_log(job: str, number: str, restarts: int) -> str | None:
    notice = rf"\*\*\* JOB {re.escape(number)} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?"
    causes = re.findall(notice, logs.text(job, 1 << 20))
    # Each requeue has left a notice too, so only one more than that is of the last attempt.
    return _ENDINGS.get(causes[-1]) if len(causes) > restarts else None
