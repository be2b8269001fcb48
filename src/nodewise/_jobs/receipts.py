"""What is noted about a job when it is submitted, in its folder under NODEWISE_HOME, and pruning those."""

import json
import os
import re
import shutil
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from .._base import files
from .._base.debug import swallow
from .._base.home import home
from . import call, contents, record, snapshot
from .contents import EXIT, RECEIPT

KEEP_DAYS, KEEP_JOBS = 30, 1000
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


def known_jobs() -> list[str]:
    root = home()
    return [name for name in files.names_in(root / "jobs") if re.fullmatch(_JOB, name)] if root else []


def write(job: str, receipt: Receipt, *, reused: bool) -> None:
    """With `reused`, the folder is an older job's."""
    with swallow(OSError):
        if folder := record.folder(job):
            if reused:
                contents.set_aside(folder, contents.our_files(folder))
            contents.make(folder)
            files.replace(folder / RECEIPT, json.dumps(msgspec.to_builtins(receipt)).encode())


def read(job: str) -> Receipt | None:
    with swallow(OSError, ValueError, RecursionError, msgspec.ValidationError):
        if (folder := record.folder(job)) and files.exists(folder / RECEIPT):
            return msgspec.convert(json.loads(files.read_start(folder / RECEIPT, _LARGEST_RECEIPT)), Receipt)
    return None


def ending(job: str) -> tuple[int, int] | None:
    """The batch script's exit status and number of requeues, if it lived to note them. Of an array, the worst."""
    endings = []
    if folder := record.folder(job):
        for name in [name for name in files.names_in(folder) if name.startswith("element-")] or [EXIT]:
            with swallow(OSError, ValueError):
                status, restarts = map(int, files.read_start(folder / name, _LARGEST_NOTE).split()[:2])
                endings += [(status, restarts)] if min(status, restarts) >= 0 else []
    return max(endings, default=None)


def elements(array: str) -> dict[str, str]:
    """The job numbers of an array's elements that have started, by their index."""
    names = files.names_in(folder) if (folder := record.folder(array)) else []
    return {parts[1]: parts[2] for name in names if (parts := name.split("-"))[0] == "element" and parts[2:]}


def note_state(job: str, state: str) -> None:
    """How Slurm says that a job ended, for when it has forgotten."""
    if (receipt := read(job)) and receipt.state != state:
        receipt.state = state
        write(job, receipt, reused=False)


def confirm(job: str, submitted: float) -> None:
    """Spares later readers the question whether the job that Slurm has is the receipt's."""
    if receipt := read(job):
        receipt.confirmed = submitted
        write(job, receipt, reused=False)


def note_tasks(done: int, total: int | None) -> None:
    """For a map in a Slurm job, so that `nodewise jobs` can show how far it is."""
    with swallow(OSError):
        if folder := record.own_folder():
            contents.make(folder)
            files.replace(folder / "tasks", json.dumps([done, total]).encode())


def tasks(job: str) -> tuple[int, int | None] | None:
    with swallow(OSError, msgspec.DecodeError):
        if folder := record.folder(job):
            return msgspec.json.decode(
                files.read_start(folder / "tasks", _LARGEST_NOTE), type=tuple[int, int | None]
            )
    return None


def last_change(job: str) -> float:
    """When the job was submitted, or else when its folder last changed. It orders only what is shown."""
    with swallow(OSError):
        if folder := record.folder(job):
            return receipt.submitted if (receipt := read(job)) else os.path.getmtime(folder)
    return 0


def is_time_to_prune() -> bool:
    """True once a day."""
    with swallow(OSError):
        if root := home():
            marker = root / "pruned"
            is_first, is_due = not marker.exists(), _age(marker) > 1
            if is_due:
                marker.touch()
            return is_due and not is_first
    return False


def prune(live: Collection[str]) -> None:
    """Remove old jobs' folders, but not those of `live` jobs, nor a function's outcome that nobody has collected."""
    if not (root := home()):
        return
    names = [
        name for name in files.names_in(root / "jobs") if re.fullmatch(rf"{_JOB}|old-({_JOB})-[0-9]+", name)
    ]
    in_use = set()
    for place, folder in enumerate(sorted((root / "jobs" / name for name in names), key=_age)):
        receipt = read(folder.name)
        # Names such as `exit` and `tasks` could be the user's, so they alone do not make a folder ours.
        if not (receipt or contents.has_record(folder)):
            continue
        outcome = Path(receipt.call) if receipt and receipt.call else None
        awaited = outcome and (outcome / call.OUTCOME).exists() and not (outcome / call.COLLECTED).exists()
        is_recent = _age(folder) < (KEEP_DAYS if place < KEEP_JOBS else 1)
        # Another cluster's queue cannot be seen from here, so there only an exit status shows that a job is over.
        is_elsewhere = receipt and (receipt.cluster or not shutil.which("squeue")) and not ending(folder.name)
        if folder.name in live or awaited or is_recent or is_elsewhere:
            in_use.add(receipt and receipt.snapshot)
            continue
        if outcome:
            call.remove(outcome)
        contents.remove(folder, contents.our_files(folder))
    for name in files.names_in(root / "snapshots"):
        copy = root / "snapshots" / name
        if snapshot.is_ours(copy) and str(copy) not in in_use and _age(copy) > KEEP_DAYS:
            shutil.rmtree(copy, ignore_errors=True)


def _age(path: Path) -> float:
    """In days."""
    with swallow(OSError):
        return (time.time() - os.path.getmtime(path)) / 86400
    return float("inf")
