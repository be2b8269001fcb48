"""Whether the job has saved something new since it left the queue, as a process outside its ranks can know it.

Whoever sees a save leaves a note. For a script that knows nothing of nodewise, `nodewise submit --checkpoints` names
a folder, and the batch script takes a stamp of that before it starts the command.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from .._base.debug import swallow
from .._base.exit_hooks import per_process
from .._base.variables import text
from .._jobs import record
from .._schedulers import current
from . import notes

FOLDER = "NODEWISE_RUN_CHECKPOINTS"
_FIRST_STAMP = "NODEWISE_RUN_STAMP"


class Stamp(NamedTuple):
    """The files in a folder, in brief."""

    files: int
    newest: int  # the latest time of modification
    digest: int

    def has_more_than(self, earlier: "Stamp") -> bool:
        """Any change but a removal counts. Times only tell a removal apart, so clocks need not agree."""
        is_only_removal = self.files < earlier.files and self.newest <= earlier.newest
        return self.digest != earlier.digest and not is_only_removal


@dataclass
class _Seen:
    has_saved: bool = False
    has_told: bool = False


_seen = per_process(_Seen())


def remember() -> None:
    """The job has saved something new. Only this process learns of it."""
    _seen.has_saved = True


def note() -> None:
    """`remember`, and tell the job's other processes. Only the first call of a process does that."""
    remember()
    if not _seen.has_told:
        _seen.has_told = True
        if current.own_job():
            notes.write_soon(lambda: notes.leave(_own_note()))


def is_noted() -> bool:
    """Whether the job's other processes can know of it."""
    return notes.find(_own_note()) is not None


def has_saved() -> bool:
    if _seen.has_saved or is_noted():
        return True
    first = text(os.environ, _FIRST_STAMP)
    latest = stamp() if first else None
    return bool(first and latest and latest.has_more_than(Stamp(*map(int, first.split()))))


def stamp() -> Stamp | None:
    """Of the folder that `--checkpoints` names, if there is one. The folder need not exist."""
    folder = os.environ.get(FOLDER)
    if not folder:
        return None
    count = newest = digest = 0
    for path, facts in _files_in(folder):
        count += 1
        newest = max(newest, facts.st_mtime_ns)
        digest ^= xxhash.xxh64_intdigest(b"%s %d %d" % (os.fsencode(path), facts.st_size, facts.st_mtime_ns))
    return Stamp(count, newest, digest)


def _own_note() -> str:
    return notes.SAVED.format(record.requeues())


def _files_in(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """The job's logs and records may lie there too, and they grow whether or not it gets anywhere."""
    own = record.own_folder()
    home = os.path.realpath(own.parent.parent) if own else None
    logs = os.environ.get("NODEWISE_RUN_LOGS", "").splitlines()
    top = os.path.realpath(top)
    seen = {home, f"{home}/jobs"} - {top}
    paths = [top]  # It may turn out to be the script's one file.
    while paths:
        path = paths.pop()
        with swallow(OSError):
            facts = os.lstat(path)
            if stat.S_ISLNK(facts.st_mode):  # On clusters, a run's folder is often a link to scratch space.
                paths.append(os.path.realpath(path, strict=True))
            elif path in seen or path in logs:
                continue
            elif stat.S_ISDIR(facts.st_mode):
                seen.add(path)
                paths += [os.path.join(path, name) for name in os.listdir(path) if name != "__pycache__"]
            elif stat.S_ISREG(facts.st_mode):
                seen.add(path)
                yield path, facts
