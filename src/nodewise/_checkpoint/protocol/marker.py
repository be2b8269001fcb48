"""What a job has committed, noted where no disk's loss can erase it: in the job's own comment.

The comment lasts exactly as long as the job, through any number of requeues. The user's own text stays.
"""

import os
import re
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.exit_hooks import per_process
from ..._base.text import warn
from ..._schedulers import current
from ..._schedulers.errors import SchedulerError, SchedulerMissing
from ..storage.catalog import Catalog
from ..storage.manifest import Name

_MARK = re.compile(r" ?nodewise:([0-9a-f]{8}):([0-9]{1,18}):step-([0-9]{1,19})")
_MAX_MARKS = 16  # folders
_PAUSE = 300.0  # seconds between updates, so that a large array does not burden the controller


class Marker(NamedTuple):
    sequence: int
    step: int


@dataclass
class _Commits:
    """The last one in each folder."""

    latest: dict[Path, Name] = field(default_factory=dict)
    recorded: dict[Path, Name] = field(default_factory=dict)
    is_watched: bool = False  # by a thread that records them
    failure: SchedulerError | None = None  # the last one
    lock: Any = field(default_factory=threading.Lock)


_commits = per_process(_Commits())


def note(folder: Path, name: Name, *, soon: bool) -> None:
    """Have a commit recorded `soon`, or else at `flush`. It never waits for the scheduler."""
    if not current.own_job():
        return
    _commits.latest[folder] = name
    if soon and not _commits.is_watched:
        with swallow(RuntimeError):  # Python is exiting, and a requeue calls `flush` itself.
            threading.Thread(target=_record_now_and_then, name="nodewise-marker", daemon=True).start()
            _commits.is_watched = True


def _record_now_and_then() -> None:
    """A scheduler that is silent or refuses may think better of it, so only one that is not there ends this."""
    flush()
    while not isinstance(_commits.failure, SchedulerMissing):
        time.sleep(_PAUSE)
        flush()


def flush() -> None:
    with _commits.lock:
        latest = _commits.latest.copy()
        job = current.own_job()
        if not job or latest == _commits.recorded:
            return
        try:
            if _record(job.id, latest):
                _commits.recorded = latest
        except SchedulerError as error:
            if not _commits.failure:
                warn(
                    f"Cannot note the last checkpoint in the comment of job {job.id}, for after a requeue: {error}"
                )
            _commits.failure = error


def _record(job: str, commits: dict[Path, Name]) -> bool:
    queue = current.queue()
    comment = queue.comment(job)
    for folder, name in commits.items():
        comment = with_mark(comment, folder, Marker(name.sequence, name.step))
    return queue.set_comment(job, comment)


def check(folder: Path, resumed: Name | None, catalog: Catalog) -> None:
    """Stop or warn if this is a requeued job, about to start below what it had committed."""
    own_job = current.own_job()
    if not own_job or not own_job.restarts:
        return
    job = own_job.id
    start = f"step {resumed.step}" if resumed else "the beginning"
    try:
        marker = mark_in(current.queue().comment(job), folder)
    except SchedulerError as error:
        warn(f"Job {job} was requeued and starts from {start}. It may have got further before: {error}")
        return
    if not marker and not resumed:
        warn(f"Job {job} was requeued, and {folder} holds no checkpoint, so it starts from the beginning.")
    if not marker or (resumed and resumed.step >= marker.step):
        return
    facts = f"Job {job} committed step {marker.step} in {folder} before it was requeued"
    if resumed and resumed.sequence > marker.sequence:  # a later save of ours, or another job's
        warn(f"{facts}, but the newest checkpoint there is a lower one, so it starts from {start}.")
    elif not any((name.sequence, name.step) == marker for name in catalog):
        raise NodewiseError(
            f"{facts}, and none of its nodes has that checkpoint now. The disks were wiped, or these are other "
            "nodes, or it was moved away. Keep checkpoints on storage that outlasts a job, or give a mirror. To go "
            f"back on purpose, call resume(step=). To start from {start} all the same, submit it as a new job."
        )
    else:
        warn(f"{facts}, but that checkpoint is not whole, so it starts from {start}.")


def with_mark(comment: str, folder: Path, marker: Marker) -> str:
    others = [mark[0].strip() for mark in _MARK.finditer(comment) if mark[1] != _label(folder)]
    marks = [*others, f"nodewise:{_label(folder)}:{marker.sequence}:step-{marker.step}"]
    return " ".join(filter(None, [_MARK.sub("", comment), *marks[-_MAX_MARKS:]]))


def mark_in(comment: str, folder: Path) -> Marker | None:
    marks = (mark for mark in _MARK.finditer(comment) if mark[1] == _label(folder))
    return next((Marker(int(mark[2]), int(mark[3])) for mark in marks), None)


def _label(folder: Path) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(folder))
