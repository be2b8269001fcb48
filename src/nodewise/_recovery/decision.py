"""How an attempt or a job ends: by a restart, a spare, a requeue or a stop. Pure.

Every caller gives `decide` what it knows. A launcher knows what it has in reserve, and does not wait for the
scheduler before a restart. `requeue.request` has no ranks to restart, and knows the job's standing in the queue.
"""

import enum
import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._base.processes import signal_name
from .._base.text import counted
from .._schedulers.jobs import JobPhase, QueuedJob
from .spares import NodeLayout, rearrange

LAST_SECONDS = 10.0  # With no more than this left, the time has run out.
MOST_REPEATS = 3  # of one error at one step

_WARNING_BY_SIGTERM = 600.0  # SIGTERM with more seconds left than this is somebody's wish to end the job.


class Cause(enum.Enum):
    """The first cause of an attempt's end."""

    UNFINISHED = enum.auto()  # The work has stopped in good order, and asks to be run again.
    NOT_STARTED = enum.auto()  # A node could not start its ranks, as when the script is missing there.
    RANK_FAILED = enum.auto()  # A rank raised, was killed or stalled.
    HUNG_AT_WARNING = enum.auto()  # The job had saved, was warned of its time limit, and could not stop.
    TIME_UP = enum.auto()  # The time limit is here, and the job is still at work or hangs.
    NODE_FAILED = enum.auto()  # A node answers, but the process that watched its ranks has ended.
    NODE_LOST = enum.auto()
    FIRST_NODE_LOST = enum.auto()  # That node runs the job's script, so nothing is left to end the job.


class Action(enum.Enum):
    RESTART = enum.auto()  # on the nodes that are left
    SWAP = enum.auto()  # a restart in which spares take the places of other nodes
    REQUEUE = enum.auto()
    STOP = enum.auto()
    CANCEL = enum.auto()  # a stop that only the scheduler can bring about
    LEAVE = enum.auto()  # The job is ending or has been requeued, so it is not ours to touch or to speak for.


@dataclass(frozen=True)
class Ending:
    """How an attempt has ended."""

    cause: Cause
    has_progressed: bool = True  # The job has saved something new since it left the queue.
    stop_signal: int | None = None  # If there was one, the time that is left is too short for a restart.
    lost: Sequence[str] = ()  # nodes that do not answer, whatever the first cause was
    broken: Sequence[str] = ()  # nodes that answer, and whose agents have ended
    blamed: str | None = None  # the node of the first cause
    seconds_left: float = math.inf  # until the time limit, if that is known
    repeats: int = 1  # how many attempts have ended with this error at this step
    why_final: str | None = None  # The ranks have shown that a restart cannot help.

    @property
    def is_out_of_time(self) -> bool:
        """Whether the time limit is here, or the job has been warned of it."""
        if self.cause is Cause.TIME_UP or self.seconds_left <= LAST_SECONDS:
            return True
        if self.stop_signal == signal.SIGTERM:
            return self.seconds_left <= _WARNING_BY_SIGTERM
        return self.stop_signal is not None


@dataclass(frozen=True)
class Reserves:
    """What a launcher has left to go on with, inside its allocation."""

    active: Sequence[str]  # the nodes of the attempt that has ended, by node rank
    spares: Sequence[str] = ()  # only those that are fit for use
    restarts: int = 0
    min_nodes: int | None = None  # Without it, the job does not shrink.
    blamed_before: str | None = None  # the node of the first cause of the attempt before that one


@dataclass(frozen=True)
class QueueStanding:
    """The job's standing in the queue."""

    job: QueuedJob
    requeues: int  # how often it had been requeued when the process that asks was started
    most_requeues: int


@dataclass(frozen=True)
class Decision:
    """The reasons are for the user. There is none for a way on that nobody would have expected."""

    action: Action
    layout: NodeLayout | None = None  # the nodes that a restart has, or would have had
    why_no_restart: str | None = None
    why_no_requeue: str | None = None

    @property
    def is_restart(self) -> bool:
        return self.action in (Action.RESTART, Action.SWAP)


def decide(
    ending: Ending, reserves: Reserves | None = None, standing: QueueStanding | None = None
) -> Decision:
    """What follows an attempt that did not finish. A restart is tried first, because it keeps the allocation.

    Without `reserves` there is no restart. Without `standing`, a requeue is subject to what the queue will say.
    """
    decision = Decision(Action.STOP)
    if reserves and ending.cause not in (Cause.UNFINISHED, Cause.NOT_STARTED, Cause.FIRST_NODE_LOST):
        decision = _consider_restart(ending, reserves)
    if decision.is_restart or not calls_for_requeue(ending):
        return decision
    if standing and _is_out_of_our_hands(ending, standing):
        return replace(decision, action=Action.LEAVE)
    reason = _why_no_requeue(ending, standing)
    if reason is None:
        return replace(decision, action=Action.REQUEUE)
    if ending.cause is Cause.FIRST_NODE_LOST:
        return replace(decision, action=Action.CANCEL, why_no_requeue=reason)
    return replace(decision, why_no_requeue=reason)


def calls_for_requeue(ending: Ending) -> bool:
    """Whether another run of the job could fare better. If not, there is nothing to ask the scheduler."""
    if ending.lost or ending.cause in (Cause.UNFINISHED, Cause.HUNG_AT_WARNING):
        return True
    return ending.is_out_of_time and ending.why_final is None


def is_still_ours(job: QueuedJob, requeues: int) -> bool:
    """False if the job is ending, or if another survivor of a loss has had it requeued."""
    return job.phase is JobPhase.RUNNING and job.restarts == requeues


def _is_out_of_our_hands(ending: Ending, standing: QueueStanding) -> bool:
    if ending.lost:
        return not is_still_ours(standing.job, standing.requeues)
    return standing.job.restarts > standing.requeues


def _consider_restart(ending: Ending, reserves: Reserves) -> Decision:
    doubtful = list(ending.broken)
    if ending.blamed is not None and ending.blamed == reserves.blamed_before:
        doubtful.append(ending.blamed)
    layout = rearrange(reserves.active, reserves.spares, ending.lost, doubtful)
    if reserves.restarts <= 0 and not _spares_mend_it(ending, reserves, layout):
        return Decision(Action.STOP, layout)
    reason = _why_no_restart(ending)
    if reason is None and layout.active:
        reason = _why_too_few(len(layout.active), reserves)
    if reason or not layout.active:
        return Decision(Action.STOP, layout, reason)
    return Decision(Action.SWAP if layout.replaced else Action.RESTART, layout)


def _why_no_restart(ending: Ending) -> str | None:
    if ending.why_final:
        return f"not restarting, because {ending.why_final}"
    if ending.stop_signal:
        return f"not restarting, because {signal_name(ending.stop_signal)} has asked the job to stop."
    if ending.is_out_of_time:
        return "not restarting, because the job's time has run out."
    # An error that comes with a lost node may only follow from that.
    if ending.repeats >= MOST_REPEATS and not ending.lost:
        return f"not restarting, because the same error has come at the same step {ending.repeats} times."
    return None


def _why_too_few(count: int, reserves: Reserves) -> str | None:
    nodes = counted(count, "node")
    if reserves.min_nodes is None and count < len(reserves.active):
        return f"not going on with {nodes}, because that would change the world size. --min-nodes allows it."
    if count < (reserves.min_nodes or 1):
        return f"not going on with {nodes}, because the least allowed is {reserves.min_nodes}."
    return None


def _spares_mend_it(ending: Ending, reserves: Reserves, layout: NodeLayout) -> bool:
    """A spare is there to be used, so taking over from a node that is gone needs no restart to be left."""
    if ending.cause not in (Cause.NODE_FAILED, Cause.NODE_LOST):
        return False
    gone = [name for name in reserves.active if name in ending.lost or name in ending.broken]
    return all(name in layout.replaced for name in gone)


def _why_no_requeue(ending: Ending, standing: QueueStanding | None) -> str | None:
    if standing:
        reason = _why_queue_forbids(standing.job)
        if reason:
            return reason
    # A lost node is no fault of the job's, so the next run may get further even if this one saved nothing.
    if not ending.has_progressed and not ending.lost:
        return (
            "this attempt made no progress (no new save by nw.Checkpoints, no result recorded by nw.map), so the "
            "next would make none either. Save with one of those, name the folder of your own checkpoints with "
            "`nodewise submit --checkpoints`, or submit it again with a longer --time."
        )
    if standing and standing.job.restarts >= standing.most_requeues:
        return (
            f"it has been requeued {standing.job.restarts} times, and the limit is {standing.most_requeues}. "
            "Submit it again to carry on, or raise NODEWISE_MAX_REQUEUES."
        )
    return None


def _why_queue_forbids(job: QueuedJob) -> str | None:
    # A request for a requeue would revive even a job that was cancelled.
    if job.phase is not JobPhase.RUNNING and not job.has_timed_out:
        if job.is_queued:
            return "Slurm has requeued it already."
        return f"it was cancelled or preempted (Slurm says {job.state})."
    if not job.is_batch:
        return "Slurm requeues only batch jobs. Run it again to carry on, or use `nodewise submit`."
    if not job.may_requeue:
        return "it was submitted without --requeue. Submit it again to carry on."
    return None
