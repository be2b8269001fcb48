"""Ends an unfinished attempt, and asks for another where that is right."""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, SupportsFloat

from .._base.arguments import unusable
from .._base.debug import swallow
from .._base.errors import NodewiseError, RankLost
from .._base.exit_hooks import UNFINISHED, per_process
from .._base.variables import text
from .._collective import session
from .._collective.alone import inside_once
from .._jobs.record import requeues
from .._placement.detect import detect
from .._recovery import notes, saves, timekeeper
from .._recovery.decision import Cause
from .._recovery.requeue import RequeueOutcome, request, seconds_left
from .._watch import progress as counters
from . import signals, task

_TIME_TO_ASK = 20.0  # seconds that are kept for the request, or half of what is left


@dataclass
class _ThisAttempt:
    progressed: bool = False
    # These dicts serve as sets that keep their order.
    before: dict[Callable[[], object], None] = field(default_factory=dict)
    after: dict[Callable[[], object], None] = field(default_factory=dict)


_attempt = per_process(_ThisAttempt())


def note_progress() -> None:
    """Record that this attempt has saved work that the next one will not repeat."""
    is_first = not _attempt.progressed
    _attempt.progressed = True
    counters.put(has_saved=True)
    task.note_progress()
    if is_first and not text(os.environ, "NODEWISE_TASK"):
        _tell_the_job()


def _tell_the_job() -> None:
    """One rank on each node tells, since the batch script's node may share no folder with the others."""
    with swallow(NodewiseError):
        placement = detect()
        if not placement.local_rank:
            saves.note()
        if placement.launcher == "single":  # A map's caller has no launcher or monitor to keep its time.
            timekeeper.see_save()


def deadline_for_waits() -> float:
    """Collective. The value of `time.monotonic` at which a wait must give way to the requeue."""
    ranks = session.current()
    own = seconds_left() if ranks.rank == 0 else None
    left: float | None = ranks.exchange("the time that is left", own)[0]
    if left is None:
        return math.inf
    return time.monotonic() + max(left - _TIME_TO_ASK, left / 2)


def before_requeue(fn: Callable[[], object]) -> None:
    """Have `requeue` call `fn` first, on every rank. If it raises, nothing is requeued."""
    _attempt.before[fn] = None


def after_requeue(fn: Callable[[], object]) -> None:
    """Have `requeue` call `fn` on rank 0 after its request. The scheduler may be ending this attempt by then."""
    _attempt.after[fn] = None


def requeue(*, progress: SupportsFloat | None = None) -> NoReturn:
    """Wait for saves, ask Slurm to run this job again, and exit with status 75. Every rank must call it.

    Rank 0 asks only if the job is running or has hit its time limit, has made progress since it left the queue, and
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
    with counters.saving:
        for wait in list(_attempt.before):
            wait()
    if text(os.environ, "NODEWISE_TASK"):  # the caller of the map requeues the job
        if number is not None:
            note_progress()
        sys.exit(UNFINISHED)
    # A requeue ends the job, so from here on any rank may be killed at any moment.
    signals.ignore()
    for stream in sys.stdout, sys.stderr:
        with swallow(AttributeError, OSError, ValueError):
            stream.flush()
    ranks = session.current()
    votes = ranks.exchange("requeue", (_attempt.progressed, number))
    counters.finish("unfinished")
    status = UNFINISHED
    if ranks.rank == 0:
        status = _ask(_has_progressed(votes))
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


def _has_progressed(votes: list[tuple[bool, float | None]]) -> bool:
    """Each rank's vote says whether it has saved, and gives its `progress` argument."""
    numbers = [number for _, number in votes if number is not None]
    if numbers and _has_grown(max(numbers)):
        saves.note()
        return True
    return any(has_saved for has_saved, _ in votes) or saves.has_saved()


def _has_grown(number: float) -> bool:
    """Whether it is above what earlier attempts gave, and note it for later ones. Without a note, zero is the mark."""
    best = 0.0
    if requeues():
        with swallow(ValueError):
            best = float(notes.find(notes.PROGRESS) or 0)
    notes.leave(notes.PROGRESS, repr(max(best, number)))
    return number > best


def _ask(progressed: bool) -> int:
    """Returns the status to exit with."""
    outcome = request(Cause.UNFINISHED, progressed=progressed)
    # Our request is refused, or fails, if the timekeeper's has just come first.
    if outcome is not RequeueOutcome.LEFT_TO_SCRIPT:
        with swallow(NodewiseError):  # The requeue stands, whatever becomes of these.
            for action in _attempt.after:
                action()
    return outcome.status
