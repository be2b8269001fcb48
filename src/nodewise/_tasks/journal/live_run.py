"""Whether the run that writes a journal is still going.

The kernel, a lock on the journal or Slurm may say. Otherwise it shows in that a live run writes every second.
A run that was wrongly given up finds its successor's journal and stops, so nothing depends on this being right.
"""

from collections.abc import Callable
from pathlib import Path

from ..._base.presence import Presence
from ..._base.waiting import polling
from ..._schedulers.slurm import owner
from . import records

BEAT_SECONDS = 1.0

_writing: dict[Path, Presence] = {}  # by this process, which may outlive a run that could not record its end


def begin(path: Path) -> None:
    """This process writes the journal at this resolved path, until `end`."""
    end(path)
    _writing[path] = Presence(path)


def end(path: Path) -> None:
    if presence := _writing.pop(path, None):
        presence.end()


def live_owner(path: Path, patience: float, waiting: Callable[[str], None] | None = None) -> str | None:
    """Who is writing this journal. One on another machine has `patience` seconds to show itself."""
    header, ended, size = records.glance(path)
    if ended:
        return None
    if not header or not isinstance(record := header["owner"], dict):
        # Its maker may be about to write the header.
        return "another process" if not size and _grows(path, size, min(patience, 1)) else None
    if owner.is_me(record):
        return "this process" if path.resolve() in _writing else None
    who = owner.name_of(record)
    if (alive := owner.is_alive(record, path)) is None:
        if waiting:
            waiting(who)
        alive = _grows(path, size, patience)
    return who if alive else None


def _grows(path: Path, size: int, patience: float) -> bool:
    for _ in polling(patience, 0.1):
        _, ended, now = records.glance(path)  # opening it makes NFS ask the server
        if ended or now != size:
            return not ended
    return False
