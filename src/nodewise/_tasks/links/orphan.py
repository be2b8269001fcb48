"""A worker job's side of having no driver: its tasks go on, and it waits for the next one for a bounded time."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

from ..._base import files, sockets
from ..._base.debug import swallow
from ..._schedulers import current
from ..._schedulers.errors import SchedulerError
from ..._schedulers.jobs import JobPhase
from ..._stopping import signals
from ..journal import driver_folder
from ..journal.driver_folder import ADDRESS, CANCELLED, Succession
from ..workers.keeper import Keeper

Credentials = dict[str, Any]

# All are seconds.
_TICK = 0.1
_SLOW_TICK = 1.0
_EAGER = 30.0  # For so long, the next driver may be about to start.
_STORE_EVERY = 30.0
_ASK_EVERY = 60.0
_LONGEST_GRACE = 110.0  # Slurm warns a job two minutes before its end.
_NEAR_LIMIT = 300.0  # A signal with less time left is the time limit's warning.
_LONGEST_LEAD = 3600.0  # So is an earlier one up to this, in the job's last quarter.
_TIME_TO_START_AGAIN = 3  # For this many times `lost_after`, a job outlives a driver whose own job has ended.


def driver_in(credentials: Credentials) -> Succession:
    return Succession(*credentials["succession"])


def latest_address(credentials: Credentials) -> Credentials | None:
    """None if this job's run is over, if its workers end with their driver, or if this node cannot see the folder."""
    if "succession" not in credentials:
        return None
    ours = driver_in(credentials)
    found = driver_folder.read_note(Path(ours.folder, ADDRESS), dict)
    if not found or driver_in(found).group != ours.group:
        return None
    return credentials | found


def is_driver_running(credentials: Credentials) -> bool:
    with swallow(SchedulerError):
        return any(
            job.phase is JobPhase.RUNNING for job in current.queue().describe(driver_in(credentials).job)
        )
    return False


async def await_driver(keeper: Keeper, last: Credentials, patience: float) -> Credentials | None:
    """The next driver's credentials, or None if this job is to leave. It waits for `patience` with nothing to do."""
    keeper.detach()
    began = busy_at = time.monotonic()
    stored_at = float("-inf")
    ask_at = began + _TIME_TO_START_AGAIN * sockets.lost_after()
    has_stopped = False
    while latest := latest_address(last):
        now = time.monotonic()
        keeper.collect()
        is_new = latest["cert"] != last["cert"]
        if signals.signalled() and not has_stopped:
            has_stopped = True
            keeper.stop(_LONGEST_GRACE)
            keeper.store_results()  # Slurm may be slow to answer.
            _note_time_limit(keeper)
        if is_new or has_stopped or not keeper.has_tasks or now > stored_at + _STORE_EVERY:
            keeper.store_results()
            stored_at = now
        if keeper.has_tasks:
            busy_at = now
        elif has_stopped:
            return None
        if is_new:
            keeper.driver = driver_in(latest)
            return latest
        if now > busy_at + patience:
            _give_up(keeper, f"has had no driver and nothing to do for {patience:g} s")
            return None
        if now > ask_at:
            ask_at = now + _ASK_EVERY
            if await _end_if_abandoned(keeper):
                return None
        await asyncio.sleep(_TICK if now < began + _EAGER or has_stopped else _SLOW_TICK)
    if "succession" in last and files.exists(Path(driver_in(last).folder, CANCELLED)):
        keeper.collect()
        keeper.store_results()
    return None


def _note_time_limit(keeper: Keeper) -> None:
    own = current.own_job()
    if not own or not keeper.has_tasks:
        return
    with swallow(SchedulerError):
        job = current.queue().jobs().get(own.id)
        is_spared = job and (job.phase is JobPhase.RUNNING or job.has_timed_out)
        if job and is_spared and job.limit - job.used < max(_NEAR_LIMIT, min(job.limit / 4, _LONGEST_LEAD)):
            keeper.note_time_limit(own.id, job.limit)


async def _end_if_abandoned(keeper: Keeper) -> bool:
    """If no driver is queued or running, this also cancels the map's jobs that have not started."""
    queue = current.queue()
    last = keeper.driver
    with swallow(SchedulerError):
        jobs = await asyncio.to_thread(queue.jobs)
        note = driver_folder.read_note(Path(last.folder, driver_folder.DRIVER), driver_folder.DriverNote)
        drivers = [jobs.get(last.job), jobs.get(note.job) if note else None]
        if any(job and not job.has_ended for job in drivers):
            return False
        _give_up(keeper, f"has lost its driver, whose job {last.job} has ended")
        queued = [job.id for job in driver_folder.jobs_of(last.group, jobs) if job.is_queued]
        if queued:
            queue.cancel(*queued)
        return True
    return False


def _give_up(keeper: Keeper, why: str) -> None:
    keeper.collect()
    keeper.store_results()
    print(f"nodewise: this worker job {why}, so it leaves. What it has finished is kept.", file=sys.stderr)
