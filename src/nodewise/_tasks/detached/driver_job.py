"""Stores a detached map's request, and submits the small job that drives it."""

import math
import os
from pathlib import Path

import msgspec

from ..._base.errors import BadValue, NodewiseError
from ..._base.processes import entry_command
from ..._base.text import printable
from ..._jobs import sending, states
from ..._jobs.slurm import Slurm
from ..._schedulers.slurm import job_size, sbatch_options
from ..._schedulers.slurm.sbatch import Refused, Unconfirmed
from ..journal import driver_folder
from ..journal.driver_folder import CANCELLED, DRIVER, LOG, OUTCOME, REQUEST, DriverNote
from .room import Room

# The driver's job takes these of the worker jobs' options. The rest ask for resources, or name files.
_SHARED = (
    "account A partition p qos q reservation time exclude export dependency d begin b nice wckey comment"
)
_SHORTEST_SHARE = 4  # It accepts one part in so many of their time limit.
_LEAST_MEMORY = 2048  # MiB
_BYTES_PER_ITEM = 1000
_COPIES = 8  # The driver may hold its request so many times over.


def memory_for(items: int, request: int = 0) -> int:
    """In bytes. `request` is the size of its pickle."""
    return (_LEAST_MEMORY << 20) + _COPIES * request + _BYTES_PER_ITEM * items


def submit(resume: Path, engine: Slurm, note: DriverNote, data: bytes, room: Room) -> None:
    folder = driver_folder.make(resume)
    try:
        driver_folder.write(folder / note.request, data)
        driver_folder.write_note(folder / DRIVER, note)
        earlier = [name for name in os.listdir(folder) if name.startswith(REQUEST) and name != note.request]
        driver_folder.remove(folder, OUTCOME, CANCELLED, *earlier)
    except OSError as error:
        driver_folder.remove(folder, note.request)
        raise BadValue(
            printable(f"Cannot store the map in {folder}: {error.strerror}. Make room there.")
        ) from None
    words = [*_shared_words(engine), f"--mem={memory_for(note.total, len(data)) >> 20}M"]
    off = []
    if room.avoid:
        excluded = job_size.nodes_named(sbatch_options.parse(engine.words), "exclude", "x")
        off = [f"--exclude={','.join([*excluded, *room.avoid])}"]
    try:
        try:
            job, cluster = _send(resume, engine, note, words + off if room.one_job is None else room.one_job)
        except Unconfirmed:
            raise
        except Refused:  # A site may take only jobs of some shape, and the user has given us one of those.
            if room.one_job is not None:
                raise
            job, cluster = _send(resume, engine, note, engine.words + off)
    except NodewiseError as error:
        if not isinstance(error, Unconfirmed):
            driver_folder.remove(folder, note.request, DRIVER)
        raise
    driver_folder.write_note(folder / DRIVER, msgspec.structs.replace(note, job=job, cluster=cluster))
    states.watch(job, cluster, changed=True)


def _shared_words(engine: Slurm) -> list[str]:
    words: list[str] = []
    for option in sbatch_options.parse(engine.words):
        if any(sbatch_options.given([option], name) is not None for name in _SHARED.split()):
            words += option.words
    limit = sbatch_options.time_limit(sbatch_options.parse(words), os.environ)
    # Once requeued, it stands behind its own worker jobs. With this, it can start in a gap before them.
    if limit:
        words.append(f"--time-min={math.ceil(limit / 60 / _SHORTEST_SHARE)}")
    return words


def _send(resume: Path, engine: Slurm, note: DriverNote, words: list[str]) -> tuple[str, str]:
    log = str(driver_folder.place(resume) / LOG).replace("%", "%%")
    words = [*words, f"--job-name={note.name}", f"--output={log}", f"--error={log}", "--requeue"]
    command = [*entry_command("map-driver"), str(resume), note.request]
    job, receipt = sending.prepare(words, command, snapshot=engine.snapshot)
    receipt.map = str(resume)
    return sending.send(job, receipt), receipt.cluster
