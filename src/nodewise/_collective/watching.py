"""Has a job's ranks watched when `nodewise run` has not started them, and tells their monitor how each one fails."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

from .._base import exit_hooks
from .._base.debug import note_swallowed
from .._base.errors import NodewiseError
from .._base.text import error_line
from .._base.variables import text
from .._jobs import record
from .._placement.placement import Placement
from .._recovery import requeue
from .._recovery.decision import Cause
from .._schedulers import current
from .._watch import progress
from .._watch.limits import is_set, stall_limit
from .._watch.standalone import seating
from .._watch.standalone.in_rank import Listeners, WatchedProcess, plan_for, warn_unwatched
from .._watch.standalone.seating import Seat
from .identity import is_multiprocessing_child
from .protocol.call import Call
from .protocol.messages import JobFailure
from .protocol.tree import Tree
from .startup.join import Roster


@dataclass
class _Watching:
    process: WatchedProcess | None = None


_watching = exit_hooks.per_process(_Watching())


def watch_alone(placement: Placement, roster: Roster) -> None:
    """A job of one has nobody to wait for it. So it is watched only if it has a limit, or a record to keep."""
    if not _needs_own_monitor():
        return
    limit = stall_limit()
    if is_multiprocessing_child():
        return
    if not is_set(limit) and current.own_job() is None:
        return
    process = _take_seat(placement, roster, seating.ALONE, Listeners(), is_finished=lambda: False)
    if process and progress.has_stepped():  # Otherwise its first step or its first news starts the monitor.
        process.start_monitor()
    exit_hooks.on_failure(lambda error: _fail(placement.rank, roster.hosts, error, None))


def watch_together(placement: Placement, roster: Roster, tree: Tree, timeout: float | None) -> None:
    """Collective. A job that cannot be watched runs all the same."""
    if text(os.environ, "NODEWISE_RUN_ID"):
        return
    with contextlib.closing(Listeners()) as listeners:
        applicant = None
        if _needs_own_monitor():
            stall_limit()  # A bad value is refused here, on every rank.
            try:
                applicant = listeners.open(placement.rank, roster.address)
            except OSError as error:
                warn_unwatched(f"cannot start: {error}")
        try:
            seat = Call(tree, roster.hosts, "start-up", "monitor", 0, timeout).round(
                applicant, seating.assign
            )
        except NodewiseError as error:
            note_swallowed(error)  # The call that the script is making meets the same trouble, and raises it.
            seat = None
        if seat:
            process = _take_seat(placement, roster, seat, listeners, is_finished=lambda: tree.finished)
            if process:
                process.start_monitor()
    if not text(os.environ, "NODEWISE_TASK"):
        exit_hooks.on_failure(lambda error: _fail(placement.rank, roster.hosts, error, tree.failure))


def _needs_own_monitor() -> bool:
    """An agent watches the ranks of `nodewise run`, and a pool watches the tasks of a map."""
    return _watching.process is None and not text(os.environ, "NODEWISE_RUN_ID", "NODEWISE_TASK")


def _take_seat(
    placement: Placement, roster: Roster, seat: Seat, listeners: Listeners, is_finished: Callable[[], bool]
) -> WatchedProcess | None:
    plan = plan_for(seat, listeners, roster.hosts, roster.key, placement)
    try:
        _watching.process = WatchedProcess(
            placement.rank,
            seat,
            plan,
            is_recorded=current.own_job() is not None,
            is_finished=lambda: is_finished() or not threading.main_thread().is_alive(),
        )
    except ConnectionError as error:
        note_swallowed(error)  # The first rank has ended already, or has said why it has no monitor.
    except OSError as error:
        warn_unwatched(f"cannot watch rank {placement.rank}: {error}")
    return _watching.process


def _fail(rank: int, hosts: list[str], error: BaseException, failure: JobFailure | None) -> None:
    """`failure` is what ended the job, if this rank only follows."""
    lost = failure.host if failure and failure.is_node_lost else None
    turn = _turn_to_requeue(rank, hosts, lost) if lost else None
    if _watching.process:
        culprit = rank if failure is None or failure.rank is None else failure.rank
        message = failure.message if failure else error_line(error)
        cause = record.event("lost" if lost else "error", message, culprit, hosts[culprit])
        _watching.process.fail(cause, sees_to_requeue=turn is not None)
    # The rank asks, and not its monitor, because the scheduler ends the step as soon as the ranks have ended.
    if lost and turn is not None:
        requeue.request(Cause.NODE_LOST, lost=[lost], turn=turn)


def _turn_to_requeue(rank: int, hosts: list[str], lost: str) -> int | None:
    """The first rank of each surviving node has a turn, unless torchrun is going to restart the ranks."""
    here = hosts[rank]
    is_elastic = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if is_elastic or here == lost or hosts.index(here) != rank:
        return None
    survivors = [host for host in dict.fromkeys(hosts) if host != lost]
    return survivors.index(here)
