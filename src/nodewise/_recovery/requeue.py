"""The one place that asks the scheduler for a requeue, and that hands the request to the batch script if it cannot."""

import enum
import os
import time
from collections.abc import Callable, Sequence

from .._base.debug import debug, swallow
from .._base.errors import NodewiseError
from .._base.exit_hooks import REQUEUE_WANTED, UNFINISHED
from .._base.sockets import Answer
from .._base.text import listed, warn
from .._base.waiting import Notices, polling
from .._jobs import record
from .._jobs.requeue_limit import max_requeues
from .._schedulers import current
from .._schedulers.errors import SchedulerError, SchedulerMissing
from .._schedulers.jobs import OwnJob, QueuedJob
from . import hosts, notes
from .decision import Action, Cause, Decision, Ending, QueueStanding, calls_for_requeue, decide, is_still_ours

LONGEST_WATCH = 900.0  # seconds; three times what Slurm takes by default to give a node up

_TURN = 2.0  # seconds between one survivor's chance and the next's
_LONGEST_WARNING = 3600  # A signal with more seconds left than this is no warning of the time limit.
_LAST_TURN = 5  # All later survivors share this one, so that none holds up the job's end for long.


class RequeueOutcome(enum.Enum):
    REQUEUED = enum.auto()  # The scheduler has agreed, and is about to end this process.
    LEFT_TO_SCRIPT = enum.auto()  # The batch script will ask, once its command has failed.
    REFUSED = enum.auto()  # The job is not to be requeued by us.
    UNANSWERED = enum.auto()  # The scheduler could not be asked, or the request failed. Another try may work.

    @property
    def status(self) -> int:
        """What a process that has stopped unfinished exits with."""
        return REQUEUE_WANTED if self is RequeueOutcome.LEFT_TO_SCRIPT else UNFINISHED


def request(
    cause: Cause,
    *,
    progressed: bool = True,
    lost: Sequence[str] = (),
    turn: int = 0,
    is_script: bool = False,
) -> RequeueOutcome:
    """Have this job run again if `decide` says so, and tell the user why if it does not. Never raises.

    The survivors of `lost` nodes pass different `turn`s, from 0 up, so that only one asks. One that is itself cut
    off cannot reach the scheduler. `is_script` is for the batch script, which has nobody to leave the request to.
    """
    ending = Ending(cause, has_progressed=progressed, lost=tuple(lost))
    if not calls_for_requeue(ending):
        return RequeueOutcome.REFUSED
    job = batch_job() if lost else current.own_job()
    if job is None:
        if cause is Cause.UNFINISHED:
            warn(
                "Stopping unfinished, and not requeueing: this is not a Slurm job. Run it again to carry on."
            )
        return RequeueOutcome.REFUSED
    try:
        if lost:
            _wait_until_given_up(job, ending)
        time.sleep(_TURN * min(turn, _LAST_TURN))
        outcome = _carry_out(job, ending)
    except NodewiseError as error:
        outcome = _after_error(job, ending, error, is_script)
    debug(f"a requeue of job {job.id} after {cause.name}: {outcome.name}")
    return outcome


def batch_job() -> OwnJob | None:
    """This process's job, if it is of the kind that can be requeued."""
    job = current.own_job()
    if job and job.is_batch:
        return job
    return None


def seconds_left() -> int | None:
    """Until the job's time limit, if that is near enough for a stop signal to have been its warning."""
    job = current.own_job()
    if job is None:
        return None
    with swallow(SchedulerError):
        left = current.queue().time_left(job.id)
        if left is not None and left <= _LONGEST_WARNING:
            return left
    return None


def still_running(job: OwnJob) -> QueuedJob | None:
    """What the queue says of the job, unless it is ending or another survivor has had it requeued."""
    found = _look_up(job)
    if is_still_ours(found, job.restarts):
        return found
    return None


def job_goes_on(is_interrupted: Callable[[], bool]) -> bool:
    """For a node that may be cut off: wait until the scheduler answers, and say whether the job is still ours."""
    job = batch_job()
    if job is None:
        return True
    notices = Notices(0)
    for waited in polling(pause=1, longest=15):
        try:
            return still_running(job) is not None
        except SchedulerError as error:
            if is_interrupted():
                break
            if notices.is_due(waited):
                name = current.queue().name
                warn(f"This node may be the one that is cut off, so the restart waits for {name}: {error}")
    return False


def _look_up(job: OwnJob) -> QueuedJob:
    parts = current.queue().describe(job.id)
    return parts[0] if parts else QueuedJob()


def _wait_until_given_up(job: OwnJob, ending: Ending) -> None:
    """Some jobs would be held for good if they were requeued while they still have a lost node.

    Waiting costs them nothing, because no requeued job starts sooner. But if the script's node is the lost one, only
    a sentinel can wait. The scheduler then kills a plain step, and nobody would be left to ask.
    """
    queue = current.queue()
    if not queue.requeue_must_wait(job.id):
        return
    notices = Notices(0)
    for waited in polling(LONGEST_WATCH, 1, 5):
        found = still_running(job)
        if found is None:
            return
        if found.host in ending.lost and ending.cause is not Cause.FIRST_NODE_LOST:
            return
        held = [host for host in queue.hosts(job.id) if host in ending.lost]
        silent = [host for host in held if hosts.answer_of(host) is Answer.SILENT]
        if not silent:
            return
        # The 15 s put some time between the first notices, which come each time the wait has doubled.
        if notices.is_due(waited + 15):
            warn(f"Job {job.id} will be requeued once {queue.name} has given up {listed(silent)}.")


def _carry_out(job: OwnJob, ending: Ending) -> RequeueOutcome:
    found = _look_up(job)
    decision = decide(ending, standing=QueueStanding(found, job.restarts, max_requeues(os.environ)))
    if decision.action is Action.LEAVE:
        return RequeueOutcome.REFUSED
    if ending.lost:
        loss = record.event("lost", f"{_losses(job, ending)}.", host=ending.lost[0])
        record.note_loss(record.own_folder(), loss)
    for line in _explain(job, ending, decision):
        if found.host in ending.lost:
            _write_to_log(found, line)
        else:
            warn(line)
    if decision.action is Action.REQUEUE:
        current.queue().requeue(job.id)
        return RequeueOutcome.REQUEUED
    if decision.action is Action.CANCEL:
        current.queue().cancel(job.id)
    return RequeueOutcome.REFUSED


def _losses(job: OwnJob, ending: Ending) -> str:
    return f"Job {job.id} has lost {listed(ending.lost)}"


def _explain(job: OwnJob, ending: Ending, decision: Decision) -> list[str]:
    scheduler = current.queue().name
    if not ending.lost:
        if decision.action is Action.REQUEUE:
            return [f"Stopping unfinished, and asking {scheduler} to requeue job {job.id}."]
        return [f"Stopping unfinished, and not requeueing job {job.id}: {decision.why_no_requeue}"]
    if decision.action is Action.REQUEUE:
        return [f"{_losses(job, ending)}, so asking {scheduler} to requeue it."]
    lines = [f"{_losses(job, ending)}, and is not requeued: {decision.why_no_requeue}"]
    if decision.action is Action.CANCEL:
        lines.append(
            f"Cancelling job {job.id}, whose script ran on that node, so that it does not hold the others idle."
        )
    return lines


def _write_to_log(found: QueuedJob, line: str) -> None:
    """For when the script's node is lost, because our own output goes through that node."""
    with swallow(OSError), open(found.stderr or found.stdout, "a") as log:
        log.write(f"nodewise: {line}\n")


def _after_error(job: OwnJob, ending: Ending, error: NodewiseError, is_script: bool) -> RequeueOutcome:
    decision = decide(ending)
    if decision.action is not Action.REQUEUE:
        warn(f"Stopping unfinished, and not requeueing: {decision.why_no_requeue}")
        return RequeueOutcome.REFUSED
    facts = _losses(job, ending) if ending.lost else "Stopping unfinished"
    if not is_script and _script_can_ask(job, ending, error):
        warn(f"{facts}. The batch script will ask for the requeue, because {error}")
        # The note is for launchers that hide a status, and the status is for containers that hide the folder.
        notes.leave(notes.REQUEUE, " ".join(ending.lost))
        return RequeueOutcome.LEFT_TO_SCRIPT
    if is_script:
        warn(f"The batch script cannot see to a requeue of job {job.id}: {error}")
    elif ending.lost:
        warn(f"{facts}, and cannot be requeued from here: {error}")
    else:
        warn(f"{facts}, and not requeueing: {error}")
    if isinstance(error, SchedulerError):
        return RequeueOutcome.UNANSWERED
    return RequeueOutcome.REFUSED


def _script_can_ask(job: OwnJob, ending: Ending, error: NodewiseError) -> bool:
    if os.environ.get("NODEWISE_RUN_BATCH") != job.number or ending.cause is Cause.FIRST_NODE_LOST:
        return False
    # A node that has lost others, and gets no answer from the scheduler, may be the one that is cut off. It can
    # still write, and its note would requeue a job that has gone on without it.
    return not ending.lost or isinstance(error, SchedulerMissing)
