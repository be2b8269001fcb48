"""What is noted about a job when it is submitted, in its folder under NODEWISE_HOME, and pruning those."""

import functools
import json
import os
import re
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._base import files
from .._base.debug import swallow
from .._base.home import home
from .._schedulers import current
from . import call, contents, record
from .contents import EXIT, RECEIPT
from .snapshots import hook, taking

KEEP_DAYS, KEEP_JOBS = 30, 1000
_KEEP_MARKS_DAYS = 365
_LARGEST_RECEIPT, _LARGEST_NOTE = 16 << 20, 1024  # bytes
_JOB = r"[0-9][0-9_+]*|local-\w+"


class Receipt(msgspec.Struct):
    """Later releases may add fields. One that changes the meaning of these must raise the version."""

    name: str
    submitted: float
    logs: list[str]  # in sbatch's notation
    offsets: dict[str, int]  # how much of each is older than the job
    appends: bool
    cluster: str = ""
    call: str | None = None  # the folder of a submitted function
    snapshot: str | None = None
    state: str | None = None
    version: int = 1
    tag: str = ""  # random, and in the job's script too
    confirmed: float = 0  # Slurm's time of submission, when its script was last seen to have the tag
    # Only a map's worker job has this: the job in whose folder the map answers. Its first names none but itself.
    answered_in: str | None = None
    map: str | None = None  # the `resume` folder of the map that it drives or works for
    group: str | None = None  # the name that a map has for all its worker jobs
    driver: str | None = None  # the job that submitted this worker job, if that one is to outlive it
    size: tuple[int, int, int, float] | None = (
        None  # the GPUs, CPUs, memory and seconds of a larger worker job
    )


class ScriptEnding(NamedTuple):
    """What the batch script notes as it exits."""

    status: int
    restarts: int


def known_jobs() -> list[str]:
    root = home()
    return [name for name in files.names_in(root / "jobs") if re.fullmatch(_JOB, name)] if root else []


def write(job: str, receipt: Receipt, *, reused: bool) -> None:
    """With `reused`, the folder is an older job's."""
    folder = record.folder(job)
    if not folder:
        return
    with swallow(OSError):
        if reused:
            contents.set_aside(folder, contents.our_files(folder))
        contents.make(folder)
        files.replace(folder / RECEIPT, json.dumps(msgspec.to_builtins(receipt)).encode())


def read(job: str) -> Receipt | None:
    with swallow(OSError, ValueError, RecursionError, msgspec.ValidationError):
        folder = record.folder(job)
        if folder and files.exists(folder / RECEIPT):
            return msgspec.convert(json.loads(files.read_start(folder / RECEIPT, _LARGEST_RECEIPT)), Receipt)
    return None


def ending(job: str) -> ScriptEnding | None:
    """How the batch script ended, if it lived to note that. Of an array, the worst element's."""
    array, _, index = job.partition("_")
    folder = record.folder(array)
    if not folder:
        return None
    of_elements = [
        f"element-{each}-{number}" for each, number in elements(array).items() if index in ("", each)
    ]
    if index and not of_elements:
        return None
    endings = []
    for name in of_elements or [EXIT]:
        with swallow(OSError, ValueError):
            status, restarts = map(int, files.read_start(folder / name, _LARGEST_NOTE).split()[:2])
            if status >= 0 and restarts >= 0:
                endings.append(ScriptEnding(status, restarts))
    return max(endings, default=None)


def elements(array: str) -> Mapping[str, str]:
    """The job numbers of an array's elements that have started, by their index."""
    folder = record.folder(array)
    return _elements_among(tuple(files.names_in(folder))) if folder else {}


@functools.lru_cache(1)
def _elements_among(names: tuple[str, ...]) -> Mapping[str, str]:
    """It is asked once for each element of a large array."""
    found = map(re.compile("element-([0-9]+)-([0-9]+)").fullmatch, names)
    return {match[1]: match[2] for match in found if match}


def number_of(job: str) -> str:
    """What the job's folder is named after. An element's number is not its own once another job has been given it."""
    array, _, index = job.partition("_")
    number = elements(array).get(index) if index else None
    if not number or (number != array and read(number)):
        return job
    return number


def is_of_a_map(job: str) -> bool:
    receipt = read(job.partition("_")[0])
    return receipt is not None and receipt.answered_in is not None


def note_state(job: str, state: str) -> None:
    """How Slurm says that a job ended, for when it has forgotten."""
    receipt = read(job)
    if receipt and receipt.state != state:
        receipt.state = state
        write(job, receipt, reused=False)


def confirm(job: str, submitted: float) -> None:
    """Spares later readers the question whether the job that Slurm has is the receipt's."""
    receipt = read(job)
    if receipt:
        receipt.confirmed = submitted
        write(job, receipt, reused=False)


def last_change(job: str) -> float:
    """When the job was submitted, or else when its folder last changed. It orders only what is shown."""
    receipt = read(job)
    if receipt:
        return receipt.submitted
    with swallow(OSError):
        folder = record.folder(job)
        if folder:
            return os.path.getmtime(folder)
    return 0


def is_time_to_prune() -> bool:
    """True once a day."""
    with swallow(OSError):
        root = home()
        if root:
            marker = root / "pruned"
            is_first = not marker.exists()
            is_due = _age(marker) > 1
            if is_due:
                marker.touch()
            return is_due and not is_first
    return False


def prune(live: Collection[str]) -> None:
    """Remove old jobs' folders, but not those of `live` jobs, nor a function's outcome that nobody has collected."""
    root = home()
    if not root:
        return
    names = [
        name for name in files.names_in(root / "jobs") if re.fullmatch(rf"{_JOB}|old-({_JOB})-[0-9]+", name)
    ]
    newest_first = sorted((root / "jobs" / name for name in names), key=_age)
    snapshots_in_use = set()
    for place, folder in enumerate(newest_first):
        receipt = read(folder.name)
        # Names such as `exit` and `tasks` could be the user's, so they alone do not make a folder ours.
        if not (receipt or contents.has_record(folder)):
            continue
        is_recent = _age(folder) < (KEEP_DAYS if place < KEEP_JOBS else 1)
        if folder.name in live or is_recent or (receipt and _is_still_needed(folder.name, receipt)):
            if receipt and receipt.snapshot:
                snapshots_in_use.add(os.path.basename(receipt.snapshot))
            continue
        if receipt and receipt.call:
            call.remove(Path(receipt.call))
        contents.remove(folder, contents.our_files(folder))
    _prune_snapshots(root / "snapshots", snapshots_in_use)


def _prune_snapshots(store: Path, in_use: Collection[str]) -> None:
    for name in files.names_in(store):
        copy = store / name
        if taking.is_ours(copy) and name not in in_use and _age(copy) > KEEP_DAYS:
            shutil.rmtree(copy, ignore_errors=True)
    for name in files.names_in(store / hook.WRITTEN):
        mark = store / hook.WRITTEN / name
        with swallow(OSError):
            # A job that has written a file may go on for months, and must never be given the old copy again.
            days = _KEEP_MARKS_DAYS if mark.stat().st_size else KEEP_DAYS
            if re.fullmatch("[0-9a-f]{16}", name) and _age(mark) > days:
                mark.unlink()


def _is_still_needed(job: str, receipt: Receipt) -> bool:
    if receipt.call:
        folder = Path(receipt.call)
        if (folder / call.OUTCOME).exists() and not (folder / call.COLLECTED).exists():
            return True
    # Another cluster's queue cannot be seen from here, so there only an exit status shows that a job is over.
    is_elsewhere = bool(receipt.cluster) or not current.queue().is_installed()
    return is_elsewhere and not ending(job)


def _age(path: Path) -> float:
    """In days."""
    with swallow(OSError):
        return (time.time() - os.path.getmtime(path)) / 86400
    return float("inf")
