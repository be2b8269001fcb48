"""The private part of a `resume` folder, through which a map's worker jobs outlive its driver and find the next.

A *driver* is the process that calls a map. One in a job that can be requeued leaves its worker jobs running when it
goes. This folder then holds the run's keys and pickles, so only its owner may enter it.
"""

import json
import os
import pickle
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from xxhash import xxh3_128_digest

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.own_folders import make_own_folder
from ..._base.pickling import PROTOCOL
from ..._base.text import printable
from ..._jobs import receipts, reuse
from ..._schedulers import current
from ..._schedulers.jobs import QueuedJob
from ..._stopping import signals
from . import records

T = TypeVar("T")

NAME = "nodewise-driver"
DRIVER = "driver.json"
WORKERS = "workers.json"
# This file has the credentials of the latest driver. Without it, no worker waits for another.
ADDRESS = "address.json"
LEFT = "left-"  # Each of these has results that a worker has had no driver for.
SURROUNDINGS = "surroundings-"  # Each driver has one, by which a later one judges those results.
OUTLASTED = "outlasted-"
REQUEST = "request-"
OUTCOME = "outcome"
CANCELLED = "cancelled"
LOG = "driver.log"

_LARGEST_NOTE = 16 << 20
_CHECKSUM_SIZE = 16
_DRAFT = r"(?:\.draft-)?"


class DriverNote(msgspec.Struct):
    """Which job drives the map. Its name is here too, since Slurm uses an id again."""

    job: str  # It is empty while the job is being submitted.
    name: str
    first_run: int  # This is the number of its first journal.
    cluster: str = ""
    # Only a map that `nw.start` has detached has the rest.
    request: str = ""
    items: str = ""  # This is the digest of their keys.
    total: int = 0
    function: Any = None
    fingerprint: Any = None
    settings: dict[str, Any] = {}  # Each of its options has a fingerprint too.


class WorkersNote(msgspec.Struct):
    """Which worker jobs are the map's, and the digests of what they were started with."""

    group: str
    driver: str
    options: str
    environment: str


class Outcome(msgspec.Struct):
    """How a detached map has ended."""

    how: str  # "finished", "tasks failed" or "failed"
    error: str


class Succession(NamedTuple):
    """One driver's place among those of its map."""

    folder: str  # This is the private one.
    group: str  # This is the name of the map's worker jobs.
    job: str
    run: int  # This is the number of its journal.
    sound: list[int]  # It would reuse the results of these earlier runs.

    def is_to_leave_jobs(self) -> bool:
        """At this driver's end: whether another has taken over already, or may come after a stop signal."""
        return signals.signalled() or files.exists(records.path_of(Path(self.folder).parent, self.run + 1))


def place(resume: Path) -> Path:
    return resume.absolute() / NAME


def make(resume: Path) -> Path:
    folder = place(resume)
    try:
        make_own_folder(folder.parent)
        files.make_folder(folder, 0o700)
    except OSError as error:
        raise BadValue(
            printable(f"Cannot make {folder}: {error.strerror}. Give resume a folder that you can write to.")
        ) from None
    if not is_private(folder):
        raise BadValue(
            printable(f"{folder} holds the keys of the run, but it is another user's or open to others. ")
            + "If it is yours, give it mode 700. Otherwise resume in a folder of your own."
        )
    return folder


def is_private(folder: Path) -> bool:
    with swallow(OSError):
        facts = folder.lstat()
        return stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.geteuid() and not facts.st_mode & 0o077
    return False


def write(path: Path, data: bytes) -> None:
    """A reader finds all of it or none. The folder is not made again if the run's end has removed it."""
    draft = path.with_name(f".draft-{path.name}{os.urandom(4).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            files.flush(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_note(path: Path, note: object) -> None:
    write(path, json.dumps(msgspec.to_builtins(note)).encode())


def read_note(path: Path, kind: type[T]) -> T | None:
    with swallow(OSError, ValueError, RecursionError, msgspec.ValidationError):
        if files.exists(path) and is_private(path.parent):
            return msgspec.convert(json.loads(files.read_start(path, _LARGEST_NOTE)), kind)
    return None


def write_pickle(path: Path, value: object) -> None:
    data = pickle.dumps(value, PROTOCOL)
    write(path, xxh3_128_digest(data) + data)


def read_pickle(path: Path) -> Any:
    """None if the file is damaged or gone."""
    with swallow(OSError, pickle.UnpicklingError):
        files.exists(path)  # Another node may have just made it.
        with path.open("rb") as file:
            checksum = file.read(_CHECKSUM_SIZE)
            data = file.read()
        if xxh3_128_digest(data) == checksum:
            return pickle.loads(data)
    return None


def remove(folder: Path, *beginnings: str) -> None:
    """Remove the files whose names begin so, with their drafts, and the folder if that leaves it empty."""
    ours = re.compile(_DRAFT + f"(?:{'|'.join(map(re.escape, beginnings))})")
    for name in filter(ours.match, files.names_in(folder)):
        with swallow(OSError):
            (folder / name).unlink()
    with swallow(OSError):
        folder.rmdir()


def jobs_of(group: str, queued: dict[str, QueuedJob]) -> list[QueuedJob]:
    """The worker jobs of this group that have not ended. A job has the group's name, unless the user chose one."""
    found = []
    for job in queued.values():
        if job.has_ended:
            continue
        receipt = None if job.name == group else receipt_of(job)
        if job.name == group or (receipt and receipt.group == group):
            found.append(job)
    return found


def receipt_of(job: QueuedJob) -> receipts.Receipt | None:
    """It is never that of an earlier job with the same id."""
    reuse.notice_queued(job, "")
    return receipts.read(job.whole_id)


def dismiss_workers(folder: Path) -> None:
    """End the map's worker jobs, and forget them. Raises `SchedulerError` if the queue cannot be asked."""
    workers = read_note(folder / WORKERS, WorkersNote)
    with swallow(OSError):
        (folder / ADDRESS).unlink()
    if workers:
        queue = current.queue()
        jobs = jobs_of(workers.group, queue.jobs())
        if jobs:
            queue.cancel(*(job.id for job in jobs))
    with swallow(OSError):
        (folder / WORKERS).unlink()
