"""Whether the owner of a lease is still going. One that cannot be seen counts as alive until it is shown to be gone."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._base.debug import debug, swallow
from .._base.errors import NodewiseError
from .._base.waiting import polling
from .._schedulers import current
from .._schedulers.jobs import JobPhase
from . import locks, owner
from .owner import Owner

_LONGEST_END = 60  # seconds for the processes of a job that is being ended; Slurm's KillWait is usually 30
_LONGEST_UNNAMED = 1.0  # seconds between making a lease's file and writing the owner into it


class Sighting(NamedTuple):
    """What a lease's file shows at one moment."""

    owner: Owner | None  # None if it names none
    beat: object  # A live owner keeps changing this.


class _Standing(enum.Enum):
    """What the queue says of an owner. That its job runs says nothing of one process in it."""

    PAUSED = enum.auto()
    ENDING = enum.auto()
    GONE = enum.auto()
    UNKNOWN = enum.auto()


def live_owner(
    seen: Sighting,
    look: Callable[[], Sighting | None],
    file: Path | None,
    patience: float,
    waiting: Callable[[str], None] | None = None,
) -> str | None:
    """Names the process that holds a lease, or gives None if the lease is free. The owner must not be this process.

    `look` reads the lease's file again, and gives None once the lease has been given back. If nothing vouches for
    the owner, `waiting` is called with its name, and it has `patience` seconds to show a heartbeat.
    """
    who = owner.name_of(seen.owner)
    if not seen.owner:
        return _await_beat(seen, look, min(patience, _LONGEST_UNNAMED))
    verdict = is_alive(seen.owner, file)
    debug(f"lease: whether {who} is alive, by the kernel, the queue and the locks: {verdict}")
    if verdict is not None:
        return who if verdict else None
    if waiting:
        waiting(who)
    return _await_beat(seen, look, patience)


def is_alive(record: Owner, file: Path | None) -> bool | None:
    """None if nothing shows either. `file` is the lease's, if its storage has files."""
    in_table = owner.is_in_our_table(record)
    if in_table is not None:
        return in_table
    ours = owner.attempt()
    if owner.was_restarted(record, ours) or owner.was_requeued(record, ours):
        return False
    for _ in polling(_LONGEST_END, 1):
        is_locked = file is not None and locks.is_locked(file, record.get("token"))
        standing = _standing(record, ours)
        if not (is_locked and standing is _Standing.ENDING):
            break
    if standing is _Standing.PAUSED:
        return True
    if standing is _Standing.UNKNOWN:
        return True if is_locked else None
    # A lock may outlast a node that lost its power, and a process may outlast its job. The heartbeat tells which.
    return None if is_locked else False


def _await_beat(seen: Sighting, look: Callable[[], Sighting | None], patience: float) -> str | None:
    for _ in polling(patience, 0.1, longest=0.5):
        now = look()
        if now is None:
            return None
        if now.beat != seen.beat:
            return owner.name_of(now.owner or seen.owner)
    debug(f"lease: {owner.name_of(seen.owner)} showed no heartbeat in {patience:g} s, and counts as gone")
    return None


def _standing(record: Owner, ours: Owner) -> _Standing:
    job = str(record.get("job") or "")
    is_elsewhere = ours["job"] and record.get("cluster") != ours["cluster"]
    if job[:1].isdecimal() and not is_elsewhere:
        with swallow(NodewiseError, ValueError):
            return _ask_queue(job, record, is_same_cluster=bool(ours["job"]))
    return _Standing.UNKNOWN


def _ask_queue(job: str, record: Owner, *, is_same_cluster: bool) -> _Standing:
    """Outside a job, we cannot tell that the queue which answers is the owner's."""
    queue = current.queue()
    parts = queue.describe(job)
    phases = {part.phase for part in parts if str(part.restarts) == record.get("attempt")}
    if JobPhase.PAUSED in phases:
        return _Standing.PAUSED
    if not is_same_cluster:
        return _Standing.UNKNOWN
    if JobPhase.RUNNING in phases:
        # The components of a heterogeneous job have nodes that its own id does not list.
        has_left = len(parts) == 1 and record.get("node") and record["node"] not in queue.hosts(job)
        return _Standing.GONE if has_left else _Standing.UNKNOWN
    if not parts and record.get("user") != owner.user():
        return _Standing.UNKNOWN  # A site may hide other users' jobs, as Slurm does with PrivateData=jobs.
    return _Standing.ENDING if JobPhase.ENDING in phases else _Standing.GONE
