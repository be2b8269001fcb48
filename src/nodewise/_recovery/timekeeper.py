"""Has a job that has saved requeued just before its time limit, whatever its ranks are doing.

The batch script of `nodewise submit` runs it as a process of its own. In any other batch job, it is a thread of the
process that watches the ranks, or of a map's caller.
"""

import functools
import math
import time

from .._base.debug import debug, note_swallowed, swallow
from .._schedulers.errors import SchedulerError, SchedulerMissing
from .._schedulers.jobs import OwnJob
from . import requeue, saves
from .background import in_background
from .decision import LAST_SECONDS, Cause

# All are seconds.
_LONGEST_SLEEP = 600.0  # The limit may be changed while the job runs.
_ASK_AGAIN = 5.0  # after the scheduler has failed to answer
_SHORT_JOB = 120.0  # Its warning comes so late that the ranks need more of the last seconds.
_LOOK_AGAIN = 1.0  # for a save, once the time has run out


def keep() -> None:
    """Return when the requeue has been seen to, or cannot be."""
    job = requeue.batch_job()
    if job is None:
        return
    while _await_time_limit(job):
        # The scheduler enforces a limit up to a minute late, and a save that ends in that time still counts.
        for _ in range(30):
            if saves.has_saved():
                requeue.request(Cause.TIME_UP, is_script=True)
                return
            time.sleep(_LOOK_AGAIN)


@functools.cache
def see_save() -> None:
    """For a process outside the ranks: note a save, and keep the time unless the batch script can. It never waits."""

    def note_and_keep() -> None:
        saves.note()
        job = requeue.batch_job()
        if job and not (requeue.has_our_script(job) and saves.is_noted()):
            keep()

    saves.remember()
    with swallow(RuntimeError):  # Python may be exiting, and then starts no thread.
        in_background("nodewise-timekeeper", note_and_keep)


def _await_time_limit(job: OwnJob) -> bool:
    """False if the scheduler cannot be asked from here."""
    lead = math.inf
    while True:
        try:
            left = requeue.seconds_to_limit(job)
        except SchedulerMissing:
            return False
        except SchedulerError as error:
            note_swallowed(error)
            time.sleep(_ASK_AGAIN)
            continue
        if lead == math.inf:
            lead = LAST_SECONDS if left > _SHORT_JOB else LAST_SECONDS / 2
        if left <= lead:
            return True
        debug(f"job {job.id} has {left:g} s left")
        time.sleep(min(_LONGEST_SLEEP, left - lead))
