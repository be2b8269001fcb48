"""The one place that asks the scheduler for a requeue, and that hands the request to the batch script if it cannot."""

import enum
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from .._base.debug import debug, note_swallowed, swallow
from .._base.errors import NodewiseError
from .._base.exit_hooks import REQUEUE_WANTED, UNFINISHED
from .._base.files import nearest_folder
from .._base.sockets import Answer
from .._base.text import listed, warn
from .._base.waiting import Notices, polling
from .._jobs import record
from .._jobs.requeue_limit import max_requeues
from .._schedulers import current
from .._schedulers.errors import SchedulerError, SchedulerMissing, SchedulerSilent
from .._schedulers.jobs import JobPhase, OwnJob, QueuedJob
from . import hosts, notes, saves
from .decision import Action, Cause, Decision, Ending, QueueStanding, calls_for_requeue, decide, is_still_ours

T = TypeVar("T")

LONGEST_WATCH = 900.0  # seconds; three times what Slurm takes by default to give a node up

# Seconds for which a scheduler that does not answer is asked again, by one that has others to leave it to.
_BRIEF_PATIENCE = 15.0
_TURN = 2.0  # seconds between one survivor's chance and the next's
_LONGEST_WARNING = 3600  # A signal with more seconds left than this is no warning of the time limit.
_RESUME_CHECK = 60.0  # A job that is suspended counts as having this many seconds left.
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
    return _request(Ending(cause, has_progressed=progressed, lost=tuple(lost)), turn, is_script)


def request_after(failure: Ending, *, is_script: bool = False) -> RequeueOutcome:
    """`request` for an attempt that has failed. This finds out whether the job has saved, and how much time is left."""
    job = batch_job()
    if job is None or _is_task():
        return RequeueOutcome.REFUSED
    ending = replace(failure, has_progressed=saves.has_saved())
    if ending.has_progressed and not calls_for_requeue(ending):
        with swallow(SchedulerError):
            left = _with_retries(lambda: seconds_to_limit(job), _patience(job, ending, is_script))
            ending = replace(ending, seconds_left=left)
    return _request(ending, 0, is_script)


def request_for_status_75(*, is_script: bool = False) -> RequeueOutcome:
    """That status asks for a requeue. A job whose saves cannot be seen is taken at its word that it has made some."""
    job = batch_job()
    # That script sees the status too.
    if job is None or _is_task() or (has_our_script(job) and not is_script):
        return RequeueOutcome.REFUSED
    has_progressed = saves.has_saved() or not _would_show_saves(job)
    return request(Cause.UNFINISHED, progressed=has_progressed, is_script=is_script)


def _is_task() -> bool:
    """The caller of a map speaks for the job, and not a launcher in one of its tasks."""
    return bool(os.environ.get("NODEWISE_TASK"))


def _would_show_saves(job: OwnJob) -> bool:
    """Where notes cannot be left, `nw.requeue` may have found that there was no progress, so no word is taken."""
    folder = record.own_folder()
    if os.environ.get(saves.FOLDER) or notes.find(notes.REFUSED) is not None or folder is None:
        return True
    if not os.access(nearest_folder(folder), os.W_OK):
        return True
    with swallow(NodewiseError):
        return any(one.resumed is not None for one in record.read(folder) if one.requeue == job.restarts)
    return True


def _request(ending: Ending, turn: int, is_script: bool) -> RequeueOutcome:
    if not calls_for_requeue(ending):
        return RequeueOutcome.REFUSED
    job = batch_job() if ending.lost else current.own_job()
    if job is None:
        if ending.cause is Cause.UNFINISHED:
            warn(
                "Stopping unfinished, and not requeueing: this is not a Slurm job. Run it again to carry on."
            )
        return RequeueOutcome.REFUSED
    patience = _patience(job, ending, is_script)
    try:
        if ending.lost:
            _with_retries(lambda: _wait_until_given_up(job, ending), patience)
        time.sleep(_TURN * min(turn, _LAST_TURN))
        outcome = _with_retries(_Request(job, ending, is_script).try_once, patience)
    except NodewiseError as error:
        outcome = _after_error(job, ending, error, is_script)
    debug(f"a requeue of job {job.id} after {ending.cause.name}: {outcome.name}")
    return outcome


def batch_job() -> OwnJob | None:
    """This process's job, if it is of the kind that can be requeued."""
    job = current.own_job()
    if job and job.is_batch:
        return job
    return None


def has_our_script(job: OwnJob) -> bool:
    """Whether the job runs the batch script of `nodewise submit`."""
    return os.environ.get("NODEWISE_RUN_BATCH") == job.number


def seconds_to_limit(job: OwnJob) -> float:
    """Zero once the job has timed out. Endless if it has no limit, or is ending for another reason."""
    left = current.queue().time_left(job.id)
    if left is not None:
        return left
    found = _look_up(job)
    if found.has_timed_out:
        return 0
    return _RESUME_CHECK if found.phase is JobPhase.PAUSED else math.inf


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


def _decision(job: OwnJob, ending: Ending, found: QueuedJob) -> Decision:
    return decide(ending, standing=QueueStanding(found, job.restarts, max_requeues(os.environ)))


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
        if found is None or _decision(job, ending, found).action is not Action.REQUEUE:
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


def _patience(job: OwnJob, ending: Ending, is_script: bool) -> float:
    """A survivor of a loss may be the one that is cut off, and must not hold its node for long."""
    if ending.lost or (has_our_script(job) and not is_script):
        return _BRIEF_PATIENCE
    return LONGEST_WATCH


def _with_retries(ask: Callable[[], T], patience: float) -> T:
    notices = Notices()
    for waited in polling(pause=1, longest=10):
        try:
            return ask()
        except SchedulerSilent as error:
            if waited >= patience:
                raise
            note_swallowed(error)
            if notices.is_due(waited):
                warn(f"The requeue has waited {waited:.0f} s for {current.queue().name}: {error}")
    raise AssertionError("an endless wait has ended")


class _Request:
    """Each try looks at the job anew, because it may have been cancelled since, or the last try may have worked."""

    def __init__(self, job: OwnJob, ending: Ending, is_script: bool) -> None:
        self._job = job
        self._ending = ending
        self._is_script = is_script
        self._has_asked = False

    def try_once(self) -> RequeueOutcome:
        job = self._job
        found = _look_up(job)
        decision = _decision(job, self._ending, found)
        if decision.action is Action.LEAVE:
            return RequeueOutcome.REQUEUED if self._has_asked else RequeueOutcome.REFUSED
        if not self._has_asked or decision.action is Action.STOP:
            self._announce(found, decision)
        if decision.action is Action.REQUEUE:
            self._has_asked = True
            self._requeue(found)
            return RequeueOutcome.REQUEUED
        if decision.action is Action.CANCEL:
            current.queue().cancel(job.id)
        notes.leave(notes.REFUSED, decision.why_no_requeue or "")
        return RequeueOutcome.REFUSED

    def _announce(self, found: QueuedJob, decision: Decision) -> None:
        ending = self._ending
        if ending.lost:
            loss = record.event("lost", f"{_losses(self._job, ending)}.", host=ending.lost[0])
            record.note_loss(record.own_folder(), loss)
        if (
            self._is_script
            and decision.why_no_requeue
            and decision.why_no_requeue == notes.find(notes.REFUSED)
        ):
            return
        for line in _explain(self._job, ending, decision):
            if found.host in ending.lost:
                _write_to_log(found, line)
            else:
                warn(line)

    def _requeue(self, found: QueuedJob) -> None:
        hosts.remember_to_avoid(self._ending.lost)
        unwanted = hosts.to_avoid()
        if unwanted and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The scheduler answers a requeue with this signal.
        current.queue().requeue(self._job.id, if_running=not found.has_timed_out)
        avoid_bad_nodes(self._job)


def avoid_bad_nodes(job: OwnJob) -> None:
    """Keep a job that has just been requeued off the nodes that broke it. It can be told so only once it waits."""
    unwanted = hosts.to_avoid()
    if unwanted:
        with swallow(NodewiseError):
            avoided = current.queue().avoid(job.id, unwanted, job.node_count)
            if avoided:
                warn(f"Job {job.id} will stay off {listed(avoided)}, where it has failed.")


def _losses(job: OwnJob, ending: Ending) -> str:
    return f"Job {job.id} has lost {listed(ending.lost)}"


def _explain(job: OwnJob, ending: Ending, decision: Decision) -> list[str]:
    scheduler = current.queue().name
    if not ending.lost:
        facts = "Stopping unfinished"
        if ending.cause not in (Cause.UNFINISHED, Cause.HUNG_AT_WARNING):
            facts += " at the time limit"
        if decision.action is Action.REQUEUE:
            return [f"{facts}, and asking {scheduler} to requeue job {job.id}."]
        return [f"{facts}, and not requeueing job {job.id}: {decision.why_no_requeue}"]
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
        notes.leave(notes.REFUSED, decision.why_no_requeue or "")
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
    if not has_our_script(job) or ending.cause is Cause.FIRST_NODE_LOST:
        return False
    # A node that has lost others, and gets no answer from the scheduler, may be the one that is cut off. It can
    # still write, and its note would requeue a job that has gone on without it.
    return not ending.lost or isinstance(error, SchedulerMissing)
