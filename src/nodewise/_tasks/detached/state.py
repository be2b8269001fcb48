"""How a map is doing, by its latest journal and by the job that drives it."""

from pathlib import Path
from typing import Any, NamedTuple

from ..._base import files
from ..._jobs import states
from ..._schedulers import current
from ..._schedulers.errors import SchedulerError
from ..._schedulers.jobs import JobPhase, QueuedJob
from ..journal import driver_folder, live_run, records
from ..journal.driver_folder import CANCELLED, DRIVER, OUTCOME, DriverNote, Outcome
from ..journal.results import journals_in
from ..reporting import history

GOING = "running", "queued"


class Standing(NamedTuple):
    state: str  # It is empty if the folder holds no map.
    driver: DriverNote | None = None  # unless a map has run in the folder since
    outcome: Outcome | None = None
    reason: str = ""  # why its job waits


def look(resume: Path, freshness: float = 1.0) -> Standing:
    """The queue is asked only about a driver that is not at work, and its answer may be `freshness` seconds old."""
    folder = driver_folder.place(resume)
    driver = driver_folder.read_note(folder / DRIVER, DriverNote)
    outcome = driver_folder.read_note(folder / OUTCOME, Outcome)
    paths = journals_in(resume)
    said = _said_by(paths[-1]) if paths else ""
    if not driver or (paths and _is_superseded(driver, paths[-1])):
        return Standing(said)
    if not paths or records.number(paths[-1]) < driver.first_run:
        said = ""
    if files.exists(folder / CANCELLED):
        return Standing("cancelled", driver)
    if outcome:
        return Standing(said if said in ("finished", "cancelled") else "failed", driver, outcome)
    if said == "running":
        return Standing(said, driver)
    try:
        job = job_of(driver, freshness)
    except SchedulerError as error:
        return Standing("queued", driver, reason=f"the queue cannot be asked: {error}")
    if job and job.is_queued:
        return Standing("queued", driver, reason="" if job.reason == "None" else job.reason)
    if job:
        return Standing("running" if job.phase is not JobPhase.WAITING else "queued", driver)
    if driver_folder.read_note(folder / OUTCOME, Outcome) is not None:
        return look(resume, freshness)  # It has ended just now.
    return Standing(said or "interrupted", driver)


def job_of(driver: DriverNote, freshness: float) -> QueuedJob | None:
    """Its job, unless that has ended."""
    if not driver.job or not current.queue().is_installed():
        return None
    job = states.look_up(driver.job, driver.cluster, freshness)
    is_another = bool(job.name and driver.name and job.name != driver.name)
    return None if job.has_ended or job.state == states.UNKNOWN or is_another else job


def _said_by(journal: Path) -> str:
    is_live = live_run.live_owner(journal)
    return str(records.end_of(journal) or ("running" if is_live else "interrupted"))


def _is_superseded(driver: DriverNote, journal: Path) -> bool:
    header, _, _ = records.glance(journal)
    if not header or records.number(journal) < driver.first_run:
        return False
    return bool((header["owner"] or {}).get("job") != driver.job)


def describe(resume: Path) -> tuple[history.History | None, dict[str, Any]] | None:
    """What `history.describe` gives, with the word of `look`. None if the folder holds no map."""
    standing = look(resume)
    driver = standing.driver
    runs = history.read(resume)
    if runs:
        facts = history.describe(runs)
    elif driver:
        facts = history.describe_unstarted(resume, driver.function, driver.total)
    else:
        return None
    if driver:
        facts["state"] = standing.state
        error = standing.outcome.error if standing.outcome else ""
        facts["driver"] = {"job": driver.job, "reason": standing.reason or None, "error": error or None}
    return runs, facts
