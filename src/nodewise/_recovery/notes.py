"""Small files in a job's folder, by which its attempts and its batch script tell each other things.

A signal would kill a command that does not expect it, and neither leaves a container nor outlasts a requeue.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from .._base.debug import swallow
from .._base.exit_hooks import per_process
from .._base.files import exists, read_start, replace
from .._jobs import contents, record
from .background import in_background

# The batch script removes these each time it starts.
WARNED = "warned"  # The job has had a stop signal. The note has its name, such as USR1.
REQUEUE = "requeue"  # The batch script is to ask for a requeue. The note names the lost nodes, if any.
REFUSED = "refused"  # A requeue was refused. The note has the reason, which the user has been told.
SAVED = "saved-{}"  # The run after that many requeues has saved something new.
# These outlast a requeue.
PROGRESS = "progress"  # It holds the highest number that was given to `nw.requeue`.
LOST = "lost"  # It holds the job's count of requeues, and then the nodes that were lost since the last one.
AVOID = "avoid"  # It names the nodes that have broken the job.
RESTARTS = "restarts"  # It holds a count of requeues, the restarts before the last of them, and those since.

_LONGEST_WRITE = 2.0  # seconds
_LARGEST = 1 << 20  # bytes


@dataclass
class _Writes:
    last: Future[None] | None = None
    overdue: Future[None] | None = None  # the last one for which a caller has waited in vain


_writes = per_process(_Writes())


def leave(name: str, text: str = "") -> None:
    with swallow(OSError):
        folder = record.own_folder()
        if folder:
            contents.make(folder)
            replace(folder / name, text.encode())


def find(name: str) -> str | None:
    """A note's text, or None if there is no such note."""
    with swallow(OSError):
        folder = record.own_folder()
        if folder:
            contents.leave_earlier_job(folder)
            if exists(folder / name):
                return read_start(folder / name, _LARGEST).decode(errors="replace")
    return None


def write_soon(write: Callable[[], object]) -> None:
    """Call `write` after all earlier ones, and wait for it only briefly.

    A dead mount must not hold up a restart, a save or a map. Even finding the job's folder touches that mount, so
    the caller must leave that to `write` too.
    """
    earlier = [_writes.last] if _writes.last else []

    def write_in_turn() -> None:
        wait(earlier)
        write()

    with swallow(RuntimeError):  # Python may be exiting, and then starts no thread.
        writing = _writes.last = in_background("nodewise-notes", write_in_turn)
        if not is_held_up() and wait([writing], _LONGEST_WRITE).not_done:
            _writes.overdue = writing


def is_held_up() -> bool:
    """Whether an earlier write is overdue, and has still not ended."""
    return _writes.overdue is not None and not _writes.overdue.done()
