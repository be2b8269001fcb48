"""The launchers' restarts before a job's last requeue. `restart_count` includes them, so that it only grows."""

from .._base.debug import swallow
from .._jobs import record
from .._schedulers import current
from . import notes

VARIABLE = "NODEWISE_RUN_EARLIER"  # The batch script sets it too, for launchers that are not ours.


def earlier() -> int:
    before, _ = _counts()
    return before


def note(restarts: int) -> None:
    """A launcher has made this many in this run of the job."""

    def write() -> None:
        before, since = _counts()
        notes.leave(notes.RESTARTS, f"{record.requeues()} {before} {max(since, restarts)}\n")

    if restarts and current.own_job():
        notes.write_soon(write)


def _counts() -> tuple[int, int]:
    """The restarts before the last requeue, and those since."""
    with swallow(ValueError):
        requeues, before, since = map(int, (notes.find(notes.RESTARTS) or "0 0 0").split())
        if requeues == record.requeues():
            return before, since
        if requeues < record.requeues():
            return before + since, 0
    return 0, 0
