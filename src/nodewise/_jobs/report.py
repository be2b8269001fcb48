"""The facts behind `nodewise jobs` and `nodewise status JOB`: the queue's word on a job, with its own record."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.exit_hooks import UNFINISHED
from .._base.text import clip, warn
from .._schedulers import current
from .._schedulers.errors import SchedulerError
from .._schedulers.jobs import JobPhase, QueuedJob, phase_of
from . import receipts, record, reuse, states
from .record import Attempt, Event

_SILENT = 60  # After this many seconds, a record with no outcome is that of a launcher which was killed.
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
    jobs = _known_to_scheduler(most)
    numbers = set()
    for job in jobs.values():
        array_number, _, _ = job.id.partition("_")
        numbers |= {job.number, array_number}
    only_recorded = sorted(set(receipts.known_jobs()) - numbers, key=receipts.last_change)
    for job_id in only_recorded[-most:]:
        jobs[job_id] = _on_another_cluster(job_id) or states.from_own_files(job_id)
    ordered = _oldest_first(list(jobs.values()))
    older_but_live = [job for job in ordered[:-most] if not job.has_ended and job.state != states.UNKNOWN]
    return older_but_live + ordered[-most:]


def _known_to_scheduler(most_ended: int) -> dict[str, QueuedJob]:
    queue = current.queue()
    try:
        if not queue.is_installed():
            return {}
        queued = queue.jobs()
        for job in queued.values():
            reuse.notice_queued(job, "")
        ended = [job for job in queue.history().values() if job.has_ended]
        return {job.id: states.from_own_files(job.number, job) for job in ended[-most_ended:]} | queued
    except SchedulerError as error:
        warn(f"showing only what the jobs have recorded: {error}")
        return {}


def _is_local(job: QueuedJob) -> bool:
    """Whether it is a run that no scheduler started."""
    return not job.number.isdecimal()


def _oldest_first(jobs: list[QueuedJob]) -> list[QueuedJob]:
    """A scheduler numbers its jobs in order. A local run goes before the first job that has changed after it."""
    ordered = sorted((job for job in jobs if not _is_local(job)), key=lambda job: int(job.number))
    for run in filter(_is_local, jobs):
        changed = receipts.last_change(run.id)
        later = (place for place, job in enumerate(ordered) if receipts.last_change(job.number) > changed)
        ordered.insert(next(later, len(ordered)), run)
    return ordered


def _on_another_cluster(job: str) -> QueuedJob | None:
    receipt = receipts.read(job)
    if receipt and receipt.cluster:
        with swallow(SchedulerError):
            return states.look_up(job, receipt.cluster, 60)
    return None


def find(job: str | None) -> QueuedJob:
    """The job with this id, or the latest."""
    if job is None:
        jobs = recent(1)
        if not jobs:
            raise BadValue("You have no job yet. `nodewise submit` starts one.")
        return jobs[-1]
    if not record.folder(job) and not job.isdecimal():
        raise BadValue(f"{job!r:.100} is not a job's id. `nodewise jobs` lists yours.")
    found = states.from_own_files(job)
    receipt = receipts.read(job)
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
    if attempts is None:
        attempts = record.read(record.folder(job.number))
    last = attempts[-1] if attempts else None
    state = job.state
    if last and _is_local(job):
        state = _state_of_local_run(last)
    was_cancelled_unstarted = state == "CANCELLED" and not (job.host or job.used or attempts)
    starts = job.restarts
    if state != "PENDING" and not was_cancelled_unstarted:
        starts += 1
    done, total = receipts.tasks(job.number) or (None, None)
    return {
        "id": job.id,
        "name": job.name,
        "state": state,
        "attempts": max(len(attempts), starts),
        "step": _latest_step(attempts) or done,
        "tasks_done": done,
        "tasks_total": total,
        "reason": _reason(job, state, last),
    }


def _state_of_local_run(last: Attempt) -> str:
    if last.outcome in _OUTCOMES:
        return _OUTCOMES[last.outcome]
    return "RUNNING" if time.time() < last.seen + _SILENT else states.UNKNOWN


def _latest_step(attempts: Sequence[Attempt]) -> int | None:
    """The latest one that was saved or resumed from. Step 0 is no progress, and does not count."""
    latest = None
    for attempt in attempts:
        for step in [attempt.resumed, *(save.step for save in attempt.saves)]:
            if step:
                latest = step
    return latest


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
    lines = [line.strip() for line in event.text.splitlines() if line.strip()]
    brief = lines[0] if lines else event.kind
    if len(lines) > 1 and brief.endswith("failed:"):
        brief += f" {lines[-1]}"
    return clip(brief, 300)


def kept_until(attempts: Sequence[Attempt], is_running: bool) -> list[float | None]:
    """For each attempt, the time up to which its steps were kept. None if none was."""
    times: list[float | None] = []
    resumed: int | None = None  # This is the lowest step that a later attempt started from.
    is_last = True
    for attempt in reversed(attempts):
        saves = [save.time for save in attempt.saves if resumed is None or save.step <= resumed]
        # A stop in good order with no save of ours has saved with another library.
        is_whole = attempt.outcome == "finished" or (attempt.outcome == "unfinished" and not attempt.saves)
        if is_whole or (is_last and is_running and not attempt.outcome):
            times.append(attempt.last_progress)
        else:
            times.append(max(saves, default=None))
        if attempt.outcome == "finished":  # An earlier launch in the same job has checkpoints of its own.
            resumed = None
        if attempt.resumed is not None:
            resumed = attempt.resumed if resumed is None else min(resumed, attempt.resumed)
        is_last = False
    return times[::-1]


def _kept_seconds(attempt: Attempt, until: float | None) -> float:
    if until is None or attempt.first_step is None or until <= attempt.first_step:
        return 0.0
    # While any rank saves or is in `once`, no step is made.
    share_paused = 0.0
    for split in attempt.splits:
        total = sum(msgspec.structs.astuple(split))
        if total:
            share_paused = max(share_paused, split.paused / total)
    return (min(until, attempt.seen) - attempt.first_step) * (1 - share_paused)


def running_time(attempts: Sequence[Attempt]) -> float:
    """The gaps between restarts count, and time in the queue does not."""
    by_requeue: dict[int, list[Attempt]] = {}
    for attempt in attempts:
        by_requeue.setdefault(attempt.requeue, []).append(attempt)
    return sum(max(0.0, group[-1].seen - group[0].started) for group in by_requeue.values())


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
    seconds = running_time(attempts)
    kept = sum(each["kept_seconds"] for each in described)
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
                if seconds or part != "unsplit":
                    row[part] = row.get(part, 0) + seconds
    return [ranks[key] for key in sorted(ranks)]
