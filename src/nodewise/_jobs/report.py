"""The facts behind `nodewise jobs` and `nodewise status JOB`: the queue's word on a job, with its own record."""

import re
import time
from collections import deque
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
from . import logged, logs, receipts, record, reuse, states, task_counts
from .record import Attempt, Event

_SILENT = 60  # After this many seconds, a record with no outcome is that of a launcher which was killed.
_MOST_PASSED_OVER = 200
_JUST_ASKED = 10  # seconds for which the answer that `find` got will do
_OUTCOMES = {"finished": "COMPLETED", "interrupted": "CANCELLED", "failed": "FAILED", "unfinished": "FAILED"}
_ENDINGS = {
    "TIMEOUT": "it reached its time limit",
    "CANCELLED": "it was cancelled",
    "PREEMPTED": "it was preempted",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    states.UNKNOWN: "it left no word of its end",
}


def recent(most: int, *, must_ask: bool = False) -> list[QueuedJob]:
    """The user's latest jobs, oldest first. All that are queued or running are among them.

    If only local runs are recorded, the scheduler is left alone unless we `must_ask`. Its commands can take long to
    fail on a machine that has them and no cluster.
    """
    known = receipts.known_jobs()
    are_all_local = bool(known) and all(map(_is_local, known))
    jobs = {} if are_all_local and not must_ask else _known_to_scheduler(most)
    for number in known:
        if not _is_local(number):
            jobs |= {element.id: element for element in states.forgotten_elements(number, jobs, most)}
    numbers = {name for job in jobs.values() for name in (job.number, job.id.partition("_")[0])}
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


def _is_local(job: str) -> bool:
    """Whether it is a run that no scheduler started."""
    return job.startswith("local-")


def _order_of(job: QueuedJob) -> list[int]:
    """A scheduler numbers its jobs in order, and an array's elements stay together."""
    return [int(number) for number in re.findall("[0-9]+", job.id)]


def _oldest_first(jobs: list[QueuedJob]) -> list[QueuedJob]:
    """A local run goes before the first of the scheduler's jobs that has changed after it."""
    changed = {job.id: receipts.last_change(job.id) for job in jobs if _is_local(job.id)}
    local_runs = deque(sorted((job for job in jobs if job.id in changed), key=lambda job: changed[job.id]))
    ordered = []
    for job in sorted((job for job in jobs if job.id not in changed), key=_order_of):
        while local_runs and changed[local_runs[0].id] < receipts.last_change(job.whole_id):
            ordered.append(local_runs.popleft())
        ordered.append(job)
    return [*ordered, *local_runs]


def _on_another_cluster(job: str) -> QueuedJob | None:
    receipt = receipts.read(job)
    if receipt and receipt.cluster:
        with swallow(SchedulerError):
            return states.look_up(job, receipt.cluster, 60)
    return None


def latest_with_log() -> QueuedJob:
    """The latest job, unless that is a local run or a map's worker job that has printed nothing."""
    jobs = recent(_MOST_PASSED_OVER, must_ask=True)
    for job in reversed(jobs):
        if not _is_local(job.id) and (not receipts.is_of_a_map(job.id) or logs.text(job.id, 1)):
            return job
    return jobs[-1] if jobs else find(None)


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
    if found.state == states.UNKNOWN and found.number not in receipts.known_jobs() and not found.name:
        raise BadValue(
            f"There is no job {job}, in Slurm or under NODEWISE_HOME. `nodewise jobs` lists yours."
        )
    return found


def summary(job: QueuedJob) -> dict[str, Any]:
    """A row of `nodewise jobs`."""
    folder = record.folder(job.number)
    return _summary(job, record.read(folder), logged.read(folder))


def _summary(job: QueuedJob, attempts: Sequence[Attempt], curves: logged.Curves) -> dict[str, Any]:
    last = attempts[-1] if attempts else None
    state = job.state
    if last and _is_local(job.id):
        state = _state_of_local_run(last)
    was_cancelled_unstarted = state == "CANCELLED" and not (job.host or job.used or attempts)
    starts = job.restarts
    if state != "PENDING" and not was_cancelled_unstarted:
        starts += 1
    done, total, maps = task_counts.read(job.number) or (None, None, 0)
    receipt = receipts.read(job.whole_id)
    last_points = {name: points[-1] for name, points in curves.points.items()}
    logged_step = max((step for step, _ in last_points.values()), default=None)
    return {
        "id": job.id,
        "name": job.name,
        "state": state,
        "attempts": max(len(attempts), starts),
        "step": _latest_step(attempts) or done or logged_step,
        "tasks_done": done,
        "tasks_total": total,
        "maps": maps,
        "map": receipt.map if receipt else None,
        "last_logged": {name: logged.as_json(value) for name, (_, value) in last_points.items()},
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
    folder = record.folder(job.number)
    attempts = record.read(folder)
    curves = logged.read(folder)
    return with_attempts(_summary(job, attempts, curves), attempts, curves)


def describe_array(job: str) -> dict[str, Any] | None:
    """As JSON data, or None if this is not the id of a whole array."""
    if not job.isdecimal():
        return None
    receipt = receipts.read(job)
    parts = []
    with swallow(SchedulerError):
        if current.queue().is_installed():
            parts = states.look_up_parts(job, receipt.cluster if receipt else "", _JUST_ASKED)
    known = {part.id: part for part in parts if part.id.startswith(f"{job}_")}
    elements = sorted([*known.values(), *states.forgotten_elements(job, known)], key=_order_of)
    if not elements:
        return None
    described = []
    for element in elements:
        folder = record.folder(element.number)
        curves = logged.read(folder)
        described.append(_summary(element, record.read(folder), curves) | {"logged": _logged(curves)})
    whole = states.combined(elements)
    return {"kind": "array", "id": job, "name": whole.name, "state": whole.state, "elements": described}


def _logged(curves: logged.Curves) -> dict[str, list[list[float | str]]]:
    return {
        name: [[step, logged.as_json(value)] for step, value in points]
        for name, points in curves.points.items()
    }


def _steps_of(kind: str, attempts: Sequence[Attempt]) -> set[int]:
    events = (event for attempt in attempts for event in attempt.events)
    return {event.step for event in events if event.kind == kind and event.step is not None}


def _went_back(attempts: Sequence[Attempt]) -> list[int]:
    """A run also goes back when it resumes from an older checkpoint than its last, which may have been damaged."""
    steps = _steps_of(record.WENT_BACK, attempts)
    last_saved = 0
    for attempt in attempts:
        if attempt.resumed is not None:
            if attempt.resumed < last_saved:
                steps.add(attempt.resumed)
            last_saved = attempt.resumed
        if attempt.saves:
            last_saved = attempt.saves[-1].step
        if attempt.outcome == "finished":  # A later launch in the same job has checkpoints of its own.
            last_saved = 0
    return sorted(steps)


def with_attempts(
    row: dict[str, Any], attempts: Sequence[Attempt], curves: logged.Curves | None = None
) -> dict[str, Any]:
    curves = curves or logged.Curves()
    described = []
    for attempt, until in zip(attempts, kept_until(attempts, row["state"] == "RUNNING"), strict=True):
        facts = msgspec.to_builtins(attempt)
        del facts["splits"]
        for event in filter(None, [facts["cause"], *facts["events"]]):
            if event["step"] is None:  # Most events are about no step.
                del event["step"]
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
        "logged": _logged(curves),
        "restarted_at": curves.restarts,
        "went_back": _went_back(attempts),
        "skipped": sorted(_steps_of(record.SKIPPED, attempts)),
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
