"""Ends an unfinished attempt, and asks Slurm for another where that is right."""

import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, SupportsFloat

from .._base.arguments import unusable
from .._base.debug import swallow
from .._base.errors import BadValue, NodewiseError, RankLost
from .._base.exit_hooks import REQUEUE_WANTED, UNFINISHED, per_process
from .._base.text import warn
from .._base.variables import text
from .._collective import session
from .._collective.alone import inside_once
from .._jobs.record import requeues
from .._schedulers.slurm.controller import SlurmError, own_job
from .._schedulers.slurm.requeueing import ask_for_requeue, seconds_left
from .._watch import notes
from .._watch import progress as counters
from . import signals, task


@dataclass
class _Attempt:
    progressed: bool = False
    # Dicts, as sets with an order.
    before: dict[Callable[[], object], None] = field(default_factory=dict)
    after: dict[Callable[[], object], None] = field(default_factory=dict)


_attempt = per_process(_Attempt())


def note_progress() -> None:
    """Record that this attempt has saved work that the next one will not repeat."""
    _attempt.progressed = True
    counters.put(has_saved=True)
    task.note_progress()


def before_requeue(fn: Callable[[], object]) -> None:
    """Have `requeue` call `fn` first, on every rank. If it raises, nothing is requeued."""
    _attempt.before[fn] = None


def after_requeue(fn: Callable[[], object]) -> None:
    """Have `requeue` call `fn` on rank 0 once Slurm has agreed. By then Slurm is ending this attempt."""
    _attempt.after[fn] = None


def seconds_to_time_limit() -> float | None:
    """Just after a stop signal: the time that is left, if that signal can have been the time limit's warning."""
    return seconds_left(own_job(os.environ))


def requeue(*, progress: SupportsFloat | None = None) -> NoReturn:
    """Wait for saves, ask Slurm to run this job again, and exit with status 75. Every rank must call it.

    Rank 0 asks only if the job is running or has hit its time limit, this attempt has made progress, and the job
    was requeued fewer than `NODEWISE_MAX_REQUEUES` (100) times. Otherwise it says why not, and the status is still
    75. A failed save is raised on all ranks instead.

    Progress is a committed checkpoint, a recorded result of `map`, or a `progress` that is higher than the last
    attempt's, such as the step of another library's checkpoint.
    """
    if inside_once():
        raise NodewiseError(
            "requeue() was called inside once() or first(), where the other ranks cannot join it. "
            "Call it afterwards, on every rank."
        )
    number = None if progress is None else _finite(progress)
    signals.install()
    with counters.paused:
        for wait in list(_attempt.before):
            wait()
    if text(os.environ, "NODEWISE_TASK"):  # the caller of the map requeues the job
        if number is not None:
            note_progress()
        sys.exit(UNFINISHED)
    # Slurm answers a requeue by ending the job, so from here on any rank may be killed at any moment.
    signals.ignore()
    for stream in sys.stdout, sys.stderr:
        with swallow(AttributeError, OSError, ValueError):
            stream.flush()
    ranks, status = session.current(), UNFINISHED
    votes = ranks.exchange("requeue", (_attempt.progressed, number))
    counters.finish("unfinished")
    if ranks.rank == 0:
        numbers = [number for _, number in votes if number is not None]
        status = _ask(bool(numbers and _has_grown(max(numbers))) or any(saved for saved, _ in votes))
    # Launchers end all ranks when one exits with an error, so none leaves before rank 0 has asked.
    with swallow(RankLost):
        status = ranks.exchange("requeued", status)[0]
    sys.exit(status)


def _finite(progress: Any) -> float:
    with swallow(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(progress, str | bytes | bool) and math.isfinite(progress):
            return float(progress)
    raise unusable(
        "progress", progress, "a number that grows as the job goes on, such as the step that was saved"
    )


def _has_grown(number: float) -> bool:
    """Whether it is above what earlier attempts gave. Where that is unknown, above zero will do."""
    best = 0.0
    with swallow(ValueError):
        best = float(notes.find(notes.PROGRESS) or 0) if requeues() else 0
    notes.leave(notes.PROGRESS, repr(max(best, number)))
    return number > best


def _ask(progressed: bool) -> int:
    """Returns the status to exit with."""
    if (job := own_job(os.environ)) is None:
        warn("Stopping unfinished, and not requeueing: this is not a Slurm job. Run it again to carry on.")
        return UNFINISHED
    try:
        for action in _attempt.after if ask_for_requeue(job, progressed) else ():
            action()
    except (SlurmError, BadValue) as error:
        if progressed and os.environ.get("NODEWISE_RUN_BATCH") == os.environ.get("SLURM_JOB_ID"):
            # The note is for launchers that hide a status, and the status for containers that hide the folder.
            warn(f"Stopping unfinished. The batch script will ask for the requeue, because {error}")
            notes.leave(notes.REQUEUE)
            return REQUEUE_WANTED
        why = error if progressed else "this attempt made no progress."
        warn(f"Stopping unfinished, and not requeueing: {why}")
    return UNFINISHED
