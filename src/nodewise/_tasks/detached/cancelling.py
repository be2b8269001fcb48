"""Ends a map for good: its driver, and all its worker jobs."""

from pathlib import Path

from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import printable
from ..._base.waiting import polling
from ..._jobs import receipts, report, states
from ..._schedulers import current
from ..journal import driver_folder, live_run, records
from ..journal.driver_folder import CANCELLED, OUTLASTED, REQUEST, WORKERS
from ..journal.results import journals_in
from . import state

_PATIENCE = 60.0


def cancel_map(resume: Path) -> bool:
    """Whether there was anything to end. It returns once the folder is free for another run."""
    standing = state.look(resume, freshness=0)
    if not standing.state:
        raise BadValue(printable(f"{resume} holds no map. Give the folder that was passed to resume=."))
    folder = driver_folder.place(resume)
    if folder.exists() and not driver_folder.is_private(folder):
        raise BadValue(printable(f"The map in {resume} is another user's, who alone can cancel it."))
    has_workers = (folder / WORKERS).exists()
    is_going = standing.state in state.GOING
    driver = standing.driver
    if driver and not standing.outcome:
        if is_going or has_workers:  # Workers with no driver store their last results when they see this.
            driver_folder.write(folder / CANCELLED, b"")
        if state.job_of(driver, 0):
            current.queue(driver.cluster).cancel(driver.job)
            states.watch(driver.job, driver.cluster, changed=True)
    _end_caller(resume)
    if has_workers or (folder / WORKERS).exists():
        driver_folder.dismiss_workers(folder)
    # The results that workers have stored without a driver stay for the next start.
    driver_folder.remove(folder, OUTLASTED, REQUEST)
    return is_going or has_workers


def _end_caller(resume: Path) -> None:
    """A caller may be on any machine, and in no job. It sees the mark within a second, and takes its jobs with it."""
    paths = journals_in(resume)
    if not paths or not live_run.live_owner(paths[-1]):
        return
    mark = records.cancel_mark(paths[-1])
    try:
        mark.touch()
    except OSError as error:
        raise BadValue(printable(f"Cannot cancel the map in {resume}: {error.strerror}.")) from None
    for _ in polling(_PATIENCE, 0.2):
        who = live_run.live_owner(paths[-1])
        if not who:
            with swallow(OSError):
                mark.unlink(missing_ok=True)
            return
    _cancel_jobs_of(resume)
    raise NodewiseError(
        printable(
            f"The map in {resume} has not stopped in {_PATIENCE:g} s ({who}). Its worker jobs are cancelled, "
        )
        + "and it will stop when it next runs."
    )


def _cancel_jobs_of(resume: Path) -> None:
    queue = current.queue()
    for job in queue.jobs().values() if queue.is_installed() else ():
        receipt = None if job.has_ended else driver_folder.receipt_of(job)
        if receipt and receipt.group and receipt.map and Path(receipt.map).resolve() == resume.resolve():
            queue.cancel(job.id)


def cancel_job(job_id: str) -> list[Path]:
    """Ends a job, and the maps that it drives or works for. Returns their folders."""
    job = report.find(job_id)
    if not job_id[0].isdecimal():
        raise BadValue(f"{job_id} is no job of a scheduler's. Interrupt its `nodewise run` instead.")
    own = receipts.read(job.whole_id or job_id)
    queue = current.queue(own.cluster if own else "")
    folders = {own.map} if own and own.map and not job.has_ended else set()
    for other in queue.jobs().values():
        receipt = None if other.has_ended else driver_folder.receipt_of(other)
        if receipt and receipt.map and receipt.driver == job_id:
            folders.add(receipt.map)
    maps = [Path(folder) for folder in sorted(folders) if Path(folder).is_dir()]
    ended = [folder for folder in maps if cancel_map(folder)]
    queue.cancel(job_id)
    return ended
