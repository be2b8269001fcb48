"""Small files in a job's folder, by which its attempts and its batch script tell each other things.

A signal would kill a command that does not expect it, and neither leaves a container nor outlasts a requeue.
"""

from .._base.debug import swallow
from .._base.files import exists, read_start, replace
from .._jobs import contents, record

# The batch script removes these two each time it starts.
WARNED = "warned"  # The job has had a stop signal.
REQUEUE = "requeue"  # The batch script is to ask for a requeue. The note names the lost nodes, if any.
# These two outlast a requeue.
PROGRESS = "progress"  # It holds the highest number that was given to `nw.requeue`.
LOST = "lost"  # It holds the job's count of requeues, and then the nodes that were lost since the last one.

_LARGEST = 1 << 20  # bytes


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
