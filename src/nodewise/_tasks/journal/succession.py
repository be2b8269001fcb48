"""Whether a map's worker jobs are to outlive its driver, and what that driver may take over from the one before."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base import files
from ..._base.debug import note_swallowed, swallow
from ..._base.errors import BadValue
from ..._collective.alone import inside_once
from ..._collective.identity import locate
from ..._jobs import receipts
from ..._jobs.slurm import Slurm
from ..._recovery import requeue
from ..._schedulers.errors import SchedulerError
from ..._schedulers.jobs import OwnJob
from ..messages import Work
from ..reads.places import describes_the_place
from . import driver_folder, leftovers
from .driver_folder import (
    CANCELLED,
    DRIVER,
    LEFT,
    OUTCOME,
    OUTLASTED,
    SURROUNDINGS,
    WORKERS,
    DriverNote,
    Succession,
    WorkersNote,
)
from .resume import Journal
from .setbacks import Setbacks

_SEARCH_PATHS = "PATH", "PYTHONPATH", "LD_LIBRARY_PATH"


def driving_job(engine: Any, resume: object) -> OwnJob | None:
    """This process's job, if that will run the map again when it has been stopped."""
    if not (resume and isinstance(engine, Slurm)) or os.environ.get("NODEWISE_TASK") or inside_once():
        return None
    job = requeue.batch_job()
    return job if job and requeue.has_our_script(job) and locate().world_size == 1 else None


@contextlib.contextmanager
def succeeding(job: OwnJob, engine: Slurm, work: Work, journal: Journal) -> Iterator[Succession | None]:
    """Gives None where the keys cannot be kept private. The worker jobs then end with this driver."""
    try:
        folder = driver_folder.make(journal.folder)
    except BadValue as error:
        note_swallowed(error)
        yield None
        return
    driver = _note_driver(folder, job, journal.run)
    is_new_job = driver.first_run == journal.run
    group = _group(folder, job, engine, work)
    leftovers.note_surroundings(folder, journal.run, journal.recorded.present)
    sound = [] if is_new_job and journal.recorded.has_redo else journal.recorded.sound_runs()
    journal.setbacks = Setbacks(journal.folder, [run for run in sound if run >= driver.first_run])
    ours = Succession(str(folder), group, job.id, journal.run, sound)
    try:
        yield ours
    finally:
        if not ours.is_to_leave_jobs():
            # If every result was recorded, no link has seen to the worker jobs.
            with swallow(SchedulerError):
                driver_folder.dismiss_workers(folder)
            stored = [] if files.exists(folder / CANCELLED) else [LEFT, SURROUNDINGS]
            driver_folder.remove(folder, *stored, OUTLASTED, *([] if driver.request else [DRIVER]))


def _note_driver(folder: Path, job: OwnJob, run: int) -> DriverNote:
    note = driver_folder.read_note(folder / DRIVER, DriverNote)
    if note and note.job == job.id:
        return note
    for name in CANCELLED, OUTCOME:
        (folder / name).unlink(missing_ok=True)
    receipt = receipts.read(job.id.partition("_")[0])
    note = DriverNote(job.id, receipt.name if receipt else "", run)
    driver_folder.write_note(folder / DRIVER, note)
    return note


def _group(folder: Path, job: OwnJob, engine: Slurm, work: Work) -> str:
    """The name of the map's worker jobs. Earlier ones are kept only if this driver would start the same."""
    options = _digest(
        engine.words, engine.container, work.needs, work.batched, work.task_timeout, work.log_dir, work.folder
    )
    names = sorted(name for name in os.environ if name in _SEARCH_PATHS or not describes_the_place(name))
    environment = _digest(work.argv, [(name, os.environ[name]) for name in names])
    earlier = driver_folder.read_note(folder / WORKERS, WorkersNote)
    if (
        earlier
        and earlier.options == options
        and (earlier.driver == job.id or earlier.environment == environment)
    ):
        group = earlier.group
    else:
        with swallow(SchedulerError):  # They also leave by themselves, once they see another group's address.
            driver_folder.dismiss_workers(folder)
        driver_folder.remove(folder, OUTLASTED)
        group = f"nodewise-map-{secrets.token_hex(4)}"
    driver_folder.write_note(folder / WORKERS, WorkersNote(group, job.id, options, environment))
    return group


def _digest(*parts: object) -> str:
    return xxh3_64_hexdigest(ascii(parts).encode())
