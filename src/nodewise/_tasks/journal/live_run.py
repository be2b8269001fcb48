"""A journal as the lease on its folder: the header names the owner, and a live run writes every second."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..._lease import liveness, owner
from ..._lease.liveness import Sighting
from ..._lease.locks import Locks
from . import records

BEAT_SECONDS = 1.0

_writing: dict[Path, Locks] = {}  # by this process, which may outlive a run that could not record its end


def begin(path: Path) -> None:
    """This process writes the journal at this resolved path, until `end`."""
    end(path)
    _writing[path] = Locks(path)


def end(path: Path) -> None:
    if locks := _writing.pop(path, None):
        locks.end()


def live_owner(
    path: Path, patience: float = 3 * BEAT_SECONDS, waiting: Callable[[str], None] | None = None
) -> str | None:
    """Who is writing this journal. One on another machine has `patience` seconds to show itself."""
    seen = _look(path)
    if seen is None or (seen.beat and not seen.owner):  # It has ended, or its header is damaged.
        return None
    if seen.owner and owner.is_me(seen.owner):
        return "this process" if path.resolve() in _writing else None
    return liveness.live_owner(seen, partial(_look, path), path, patience, waiting)


def _look(path: Path) -> Sighting | None:
    header, has_ended, size = records.glance(path)  # Opening it makes NFS ask the server.
    if has_ended:
        return None
    if header and isinstance(header["owner"], dict):
        return Sighting(header["owner"], size)
    return Sighting(None, size)
