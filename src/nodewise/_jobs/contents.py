"""Which files in a job's folder are ours. A user may keep files in the same home, so we move and remove no others."""

import math
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from .._base.debug import swallow
from .._base.files import make_folder, names_in
from .._schedulers import current

RECEIPT, EXIT, STARTED = "submission.json", "exit", "started"

_RECORD = r"record-\d+-\d+-\w+\.json"
_NOTES = (
    r"exit|tasks|warned|requeue|progress|lost|refused|saved-\d+|avoid|restarts"
    r"|started|tasks-\d+-\w+"
    r"|element-\d+-\d+|stacks-(wanted-)?[0-9a-f]{16}"
)
_LOGGED = r"logged-\d+-\w+\.msgpack"
_NAMES = rf"submission\.json|{_RECORD}|{_LOGGED}|{_NOTES}"
_OURS = re.compile(rf"{_NAMES}|\.({_NAMES})\.[0-9a-f]{{8}}")  # the second is a draft of `files.replace`


def make(place: Path) -> None:
    """Make a job's folder, before writing in it. It is private even in a home that is not."""
    if not place.is_dir():
        make_folder(place, 0o700)
    leave_earlier_job(place)


def our_files(place: Path) -> list[Path]:
    if place.is_symlink():
        return []
    return [place / name for name in names_in(place) if _OURS.fullmatch(name)]


def has_record(place: Path) -> bool:
    return any(re.fullmatch(f"{_RECORD}|{_LOGGED}", path.name) for path in our_files(place))


def changed_at(path: Path) -> float:
    """Infinite if the file is missing, so that it is older than nothing."""
    with swallow(OSError):
        return path.lstat().st_mtime
    return math.inf


def set_aside(place: Path, paths: Iterable[Path]) -> None:
    """Move an earlier job's files out of the way: numbers start again, and clusters may share a home."""
    aside = place.with_name(f"old-{place.name}-{time.time_ns()}")
    # The exit status goes last, because `leave_earlier_job` takes its absence to mean that all is done.
    for path in sorted(paths, key=lambda path: path.name == EXIT):
        with swallow(OSError):  # another process may be doing the same
            aside.mkdir(0o700, exist_ok=True)
            path.rename(aside / path.name)
    with swallow(OSError):
        aside.rmdir()


def leave_earlier_job(place: Path) -> None:
    """In a job from plain sbatch, an exit status in our folder is that of an earlier job with our number.

    Only our own batch script writes one, and that script removes it before it starts its command.
    """
    job = current.own_job()
    if not job or place.name != job.number or job.restarts or "NODEWISE_RUN_BATCH" in os.environ:
        return
    ended = changed_at(place / EXIT)
    if ended < math.inf:
        set_aside(
            place, [path for path in our_files(place) if path.name == RECEIPT or changed_at(path) <= ended]
        )


def remove(place: Path, paths: Iterable[Path]) -> None:
    """Remove these files, and then their folder if nothing else is in it."""
    with swallow(OSError):
        for path in paths:
            path.unlink(missing_ok=True)
        place.rmdir()
