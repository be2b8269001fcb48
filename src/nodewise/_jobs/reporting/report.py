"""The facts behind `nodewise jobs` and `nodewise status JOB`: Slurm's word on a job, with the job's own record."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.exit_hooks import UNFINISHED
from ..._base.text import clip, warn
from ..._schedulers import current
from ..._schedulers.errors import SchedulerError
from ..._schedulers.jobs import JobPhase, QueuedJob, phase_of
from .. import receipts, record, reuse, states
from ..record import Attempt, Event

_SILENT = 60  # seconds after which a record with no outcome is that of a launcher which was killed
_OUTCOMES = {"finished": "COMPLETED", "interrupted": "CANCELLED", "failed": "FAILED", "unfinished": "FAILED"}
_ENDINGS = {
    "TIMEOUT": "it reached its time limit",
    "CANCELLED": "it was cancelled",
    "PREEMPTED": "it was preempted",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    states.UNKNOWN: "it left no word of its end",
}


def recent(most: int) -> list[QueuedJob]:
    """The user's latest jobs, oldest first. All that are queued or running are among them."""
    jobs: dict[str, QueuedJob] = {}
    try:
        if current.queue().is_installed():
            queued = current.queue().jobs()
            for each in queued.values():
                reuse.notice_queued(each, "")
            ended = [each for each in current.queue().history().values() if each.has_ended][-most:]
            jobs = {each.id: states.from_own_files(each.number, each) for each in ended} | queued
    except SchedulerError as error:
        warn(f"showing only what the jobs have recorded: {error}")
    numbers = {name for each in jobs.values() for name in (each.number, each.id.partition("_")[0])}
    noted = sorted(set(receipts.known_jobs()) - numbers, key=receipts.last_change)[-most:]
    jobs |= {job: _on_another_cluster(job) or states.from_own_files(job) for job in noted}
    # Slurm numbers its jobs in order, and a local run goes before the first that was submitted after it.
    ordered = sorted(
        (job for job in jobs.values() if job.number.isdecimal()), key=lambda job: int(job.number)
    )
    for job in (job for job in jobs.values() if not job.number.isdecimal()):
        began = receipts.last_change(job.id)
        later = (place for place, other in enumerate(ordered) if receipts.last_change(other.number) > began)
        ordered.insert(next(later, len(ordered)), job)
    is_over = [job.has_ended or job.state == states.UNKNOWN for job in ordered]
    return [job for place, job in enumerate(ordered) if place >= len(ordered) - most or not is_over[place]]


def _on_another_cluster(job: str) -> QueuedJob | None:
    with swallow(SchedulerError):
        if (receipt := receipts.read(job)) and receipt.cluster:
            return states.look_up(job, receipt.cluster, 60)
    return None


def find(job: str | None) -> QueuedJob:
    """The job with this id, or the latest."""
    if job is None:
        if not (jobs := recent(1)):
            raise BadValue("You have no job yet. `nodewise submit` starts one.")
        return jobs[-1]
    if not record.folder(job) and not job.isdecimal():
        raise BadValue(f"{job!r:.100} is not a job's id. `nodewise jobs` lists yours.")
    found, receipt = states.from_own_files(job), receipts.read(job)
    try:
        if job[0].isdecimal() and current.queue().is_installed():
            found = states.look_up(job, receipt.cluster if receipt else "", 0)
    except SchedulerError as error:
        warn(f"showing only what the job has recorded: {error}")
    if found.state == states.UNKNOWN and job not in receipts.known_jobs():
        raise BadValue(
            f"There is no job {job}, in Slurm or under NODEWISE_HOME. `nodewise jobs` lists yours."
        )
    return found


def summary(job: QueuedJob, attempts: Sequence[Attempt] | None = None) -> dict[str, Any]:
    """A row of `nodewise jobs`."""
    attempts = record.read(record.folder(job.number)) if attempts is None else attempts
    last, state = attempts[-1] if attempts else None, job.state
    if last and not job.number.isdecimal():  # a run outside Slurm
        is_live = time.time() < last.seen + _SILENT
        state = _OUTCOMES.get(last.outcome or "", "RUNNING" if is_live else states.UNKNOWN)
    steps = [
        step for each in attempts for step in (each.resumed, *(save.step for save in each.saves)) if step
    ]
    done, total = receipts.tasks(job.number) or (None, None)
    runs = job.restarts + (
        state != "PENDING" and bool(job.host or job.used or attempts or state != "CANCELLED")
    )
    return {
        "id": job.id,
        "name": job.name,
        "state": state,
        "attempts": max(len(attempts), runs),
        "step": steps[-1] if steps else done,
        "tasks_done": done,
        "tasks_total": total,
        "reason": _reason(job, state, last),
    }


def _reason(job: QueuedJob, state: str, last: Attempt | None) -> str | None:
    if state in ("RUNNING", "COMPLETED", "COMPLETING"):
        return None
    if state in _ENDINGS:
        return _ENDINGS[state]
    if phase_of(state) is not JobPhase.ENDED:
        return None if job.reason == "None" else job.reason
    if job.status == UNFINISHED or (last and last.outcome == "unfinished"):
        return "it stopped unfinished, and was not requeued"
    return first_line(last.cause) if last and last.cause else f"it exited with status {job.status}"


def first_line(event: Event) -> str:
    """An event in brief. Of a traceback, that is its last line too."""
    lines = [line.strip() for line in event.text.splitlines() if line.strip()] or [event.kind]
    return clip(f"{lines[0]} {lines[-1]}" if lines[1:] and lines[0].endswith("failed:") else lines[0], 300)


def kept_until(attempts: Sequence[Attempt], is_running: bool) -> list[float | None]:
    """For each attempt, the time up to which its steps were kept. None if none was."""
    times: list[float | None] = []
    resumed: int | None = None  # the lowest step that a later attempt started from
    is_last = True
    for attempt in reversed(attempts):
        saves = [save.time for save in attempt.saves if resumed is None or save.step <= resumed]
        # A stop in good order with no save of ours has saved with another library.
        is_whole = attempt.outcome == "finished" or (attempt.outcome == "unfinished" and not attempt.saves)
        if is_whole or (is_last and is_running and not attempt.outcome):
            times.append(attempt.last_progress)
        else:
            times.append(max(saves, default=None))
        if attempt.outcome == "finished":  # an earlier launch in the same job has checkpoints of its own
            resumed = None
        if attempt.resumed is not None:
            resumed = attempt.resumed if resumed is None else min(resumed, attempt.resumed)
        is_last = False
    return times[::-1]


def _kept_seconds(attempt: Attempt, until: float | None) -> float:
    if until is None or attempt.first_step is None or until <= attempt.first_step:
        return 0.0
    paused = [
        split.paused / total for split in attempt.splits if (total := sum(msgspec.structs.astuple(split)))
    ]
    return (min(until, attempt.seen) - attempt.first_step) * (1 - max(paused, default=0))


def running_time(attempts: Sequence[Attempt]) -> float:
    """The gaps between restarts count, and time in the queue does not."""
    requeues = [
        [each for each in attempts if each.requeue == number]
        for number in {each.requeue for each in attempts}
    ]
    return sum(max(0.0, group[-1].seen - group[0].started) for group in requeues)


def describe(job: QueuedJob) -> dict[str, Any]:
    """As JSON data. Times are seconds since the epoch."""
    attempts = record.read(record.folder(job.number))
    return with_attempts(summary(job, attempts), attempts)


def with_attempts(row: dict[str, Any], attempts: Sequence[Attempt]) -> dict[str, Any]:
    described = []
    for attempt, until in zip(attempts, kept_until(attempts, row["state"] == "RUNNING"), strict=True):
        facts = msgspec.to_builtins(attempt)
        del facts["splits"]
        facts["saves"] = [msgspec.structs.asdict(save) for save in attempt.saves]
        described.append(facts | {"kept_until": until, "kept_seconds": _kept_seconds(attempt, until)})
    seconds, kept = running_time(attempts), sum(each["kept_seconds"] for each in described)
    has_steps = seconds and any(attempt.first_step for attempt in attempts)
    return {
        "kind": "job",
        **row,
        "seconds": seconds,
        "goodput": min(1.0, kept / seconds) if has_steps else None,
        "attempts": described,
        "saves": [
            save | {"attempt": number} for number, each in enumerate(described, 1) for save in each["saves"]
        ],
        "ranks": _ranks(attempts),
    }


def _ranks(attempts: Sequence[Attempt]) -> list[dict[str, Any]]:
    """Each rank's seconds on each node that it ran on."""
    ranks: dict[tuple[int, str], dict[str, Any]] = {}
    for attempt in attempts:
        for rank, (host, split) in enumerate(zip(attempt.hosts, attempt.splits, strict=False)):
            row = ranks.setdefault((rank, host), {"rank": rank, "host": host})
            for part, seconds in msgspec.structs.asdict(split).items():
                row[part] = row.get(part, 0) + seconds
    return [ranks[key] for key in sorted(ranks)]
