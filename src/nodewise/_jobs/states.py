"""Where jobs stand, from the controller, else from the site's accounts, else from what the job itself left."""

import re
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from .._base.exit_hooks import per_process
from .._schedulers.slurm import queue
from .._schedulers.slurm.controller import SlurmError
from .._schedulers.slurm.queue import QueuedJob
from . import logs, receipts, reuse

UNKNOWN = "UNKNOWN"  # Slurm has forgotten the job, and it left no word
# What slurmstepd writes into the log of a job that it ends.
_ENDINGS = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "": "CANCELLED"}


@dataclass
class _Answer:
    """One cluster's latest, which all who ask in this process share."""

    at: float = float("-inf")
    jobs: dict[str, QueuedJob] = field(default_factory=dict)
    error: SlurmError | None = None
    wanted: set[str] = field(default_factory=set)
    forgotten: dict[str, QueuedJob] = field(default_factory=dict)


@dataclass
class _Answers:
    by_cluster: dict[str, _Answer] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.RLock)


_answers = per_process(_Answers())


def watch(job: str, cluster: str, *, changed: bool = False) -> None:
    """Have this job looked up with the others. If it has just `changed`, the last answer will not do."""
    with _answers.lock:
        answer = _answers.by_cluster.setdefault(cluster, _Answer())
        answer.wanted.add(job)
        if changed:
            answer.at = float("-inf")
            answer.forgotten.pop(job, None)


def look_up(job: str, cluster: str, max_age: float) -> QueuedJob:
    """Raises SlurmError if the controller does not answer."""
    with _answers.lock:
        watch(job, cluster)
        answer, where = _answers.by_cluster[cluster], ["--clusters", cluster] * bool(cluster)
        if job in answer.forgotten:
            return answer.forgotten[job]
        # A job that the last answer lacks may have been submitted since, by another process.
        if time.monotonic() > answer.at + max_age or not (answer.error or combined(job, answer.jobs)):
            try:
                answer.jobs, answer.error = queue.own_jobs(*where), None
            except SlurmError as error:
                answer.error = error
            answer.at = time.monotonic()
        if answer.error:
            raise answer.error
        if found := combined(job, answer.jobs):
            reuse.notice_queued(found, cluster)
            # The controller forgets an array's elements one by one, and one of those may have failed.
            if found.state == "COMPLETED" and found.id != job and (receipts.ending(job) or [0])[0]:
                found = answer.forgotten[job] = from_own_files(job)
            if found.has_ended:
                receipts.note_state(job, found.state)
            return found
        answer.forgotten |= _forgotten_by_controller(
            {each for each in answer.wanted if not combined(each, answer.jobs)} - set(answer.forgotten), where
        )
        return answer.forgotten[job]


def combined(job: str, jobs: dict[str, QueuedJob]) -> QueuedJob | None:
    """An array or a heterogeneous job is as far as its slowest part, and as good as its worst."""
    if job in jobs:
        return jobs[job]
    parts = [part for part in jobs.values() if job in (part.number, re.split("[_+]", part.id)[0])]
    return max(
        parts, key=lambda part: (not part.has_ended, part.state == "RUNNING", part.status), default=None
    )


def _forgotten_by_controller(jobs: Collection[str], where: list[str]) -> dict[str, QueuedJob]:
    """What the site's accounts say of each, or else the job's own files."""
    accounts = queue.accounted(sorted(jobs), *where) if jobs else {}
    found = {job: combined(job, accounts) for job in jobs}
    return {
        job: from_own_files(job, each if each and each.has_ended else None) for job, each in found.items()
    }


def from_own_files(job: str, accounted: QueuedJob | None = None) -> QueuedJob:
    """How a job ended, by its receipt, its exit status and its log. What is `accounted` goes before those."""
    if accounted:
        reuse.notice_accounted(accounted)
    status, restarts = receipts.ending(job) or (None, 0)
    if accounted:
        return replace(accounted, restarts=restarts)
    receipt = receipts.read(job)
    state = UNKNOWN if status is None else "FAILED" if status else "COMPLETED"
    if receipt and receipt.state and not (receipt.state == "COMPLETED" and status):
        state = receipt.state
    elif receipt and status != 0:
        notice = rf"\*\*\* JOB {job} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?"
        # Each requeue has left a notice too, so only one more than that is of the last attempt.
        if len(notices := re.findall(notice, logs.text(job, 1 << 20))) > restarts:
            state = _ENDINGS.get(notices[-1], state)
    return QueuedJob(
        job, job, state, restarts=restarts, exit_code=f"{status or 0}:0", name=receipt.name if receipt else ""
    )
