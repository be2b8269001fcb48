"""Outlives the job's first node, and has the job requeued. Nothing else would then end it.

The scheduler only takes a lost node away, even the one that runs the job's script. So each other node keeps an idle
connection, its lifeline, to a listener there. A sentinel acts only once the scheduler has lost that node too, so one
that is itself cut off does not end a healthy job. `turn` is always the node's place in its step, from 0.
"""

import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from .._base import sockets
from .._base.debug import debug, note_swallowed, swallow
from .._base.errors import NodewiseError
from .._base.processes import STOP_SIGNALS, python_running
from .._base.sockets import Answer
from .._base.waiting import polling
from .._schedulers import current
from .._schedulers.errors import SchedulerError, SchedulerMissing
from .._schedulers.jobs import OwnJob
from . import hosts, requeue
from .background import in_background
from .decision import Cause

Place = tuple[str, int]

# Sentinels begin to ask the scheduler in groups, so that a large job does not flood it.
_GROUP = 4  # nodes
_BETWEEN_GROUPS = 30.0  # seconds
_CUT_OFF = 45.0  # With no answer from the scheduler for this many seconds, it is this node that is cut off.
_SCHEDULER_TRIES_FOR = 14.0  # seconds, before it says that a node does not answer


class Silence:
    """Whether the listener's node has stopped answering. This is known long before it counts as lost.

    Output should wait meanwhile, because Slurm could never deliver it to a lost node. Its step would try for so long
    that Slurm takes it for unkillable, and drains this healthy node.

    A forked sentinel shares it with the process that it watches for.
    """

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 1)

    def __bool__(self) -> bool:
        return bool(self._shared[0])

    def follow(self, lifeline: socket.socket) -> None:
        """It ends when the lifeline is closed, and the last answer then stands."""
        with swallow(OSError):
            for _ in polling(pause=0.25):
                self._shared[0] = sockets.unanswered_probes(lifeline) >= 2  # One may be on its way.

    def end(self) -> None:
        self._shared[0] = False


def watch(
    places: Sequence[Place],
    turn: int,
    *,
    is_wanted: Callable[[], bool] = lambda: True,
    silence: Silence | None = None,
) -> bool:
    """Block for as long as the listener at `places` is there. True if this node is to end its work."""
    while is_wanted():
        try:
            lifeline = sockets.reach(places)
            host, port = lifeline.getpeername()[:2]
        except ConnectionRefusedError:
            return False
        except OSError as error:
            note_swallowed(error)
            return _after_no_contact([host for host, _ in places], turn)
        if not is_lost(lifeline, (host, port), turn, silence):
            return False
        if not _outlive((host, port), turn):
            return True
    return False


def is_lost(lifeline: socket.socket, place: Place, turn: int, silence: Silence | None = None) -> bool:
    """Wait until the listener that a lifeline leads to is gone. True if its node was lost, False if it has ended."""
    while True:
        with lifeline:
            if silence is not None:
                in_background("nodewise-silence", partial(silence.follow, lifeline))
            if is_lost_with(lifeline, turn):
                return True
        try:
            lifeline = sockets.reach([place])  # Something between us may have closed the connection.
        except ConnectionRefusedError:
            return False
        except OSError:
            return True
        time.sleep(0.2)  # It may close this one at once, too.


def is_lost_with(lifeline: socket.socket, turn: int) -> bool:
    """`sockets.is_lost_with`. One node has the scheduler try the first meanwhile, so the two waits overlap."""
    job = requeue.batch_job()
    if job and turn == 1:
        in_background("nodewise-probe", lambda: _hasten(job, lifeline))
    return sockets.is_lost_with(lifeline)


def _hasten(job: OwnJob, lifeline: socket.socket) -> None:
    """It ends when the lifeline is closed. Probes are a second apart."""
    enough = max(2, sockets.lost_after() - _SCHEDULER_TRIES_FOR)
    was_silent = False
    with swallow(OSError):
        for _ in polling(pause=0.25):
            is_silent = sockets.unanswered_probes(lifeline) >= enough
            if is_silent and not was_silent:
                with swallow(NodewiseError):
                    found = requeue.still_running(job)
                    if found:
                        current.queue().has_lost(job.id, found.host)
            was_silent = is_silent


def see_to_job(turn: int, is_back: Callable[[], bool]) -> None:
    """Wait until the scheduler has lost the first node too, and have the job requeued or cancelled.

    It gives up when the node is back, when this node cannot reach the scheduler, and after a quarter of an hour.
    """
    job = requeue.batch_job()
    if job is None:
        return
    group, turn_in_group = divmod(max(0, turn - 1), _GROUP)  # Turn 0 is the lost node's own.
    if group and any(is_back() for _ in polling(group * _BETWEEN_GROUPS, 5)):
        return
    answered_at = time.monotonic()
    for _ in polling(requeue.LONGEST_WATCH, 0.25, 15):
        try:
            if is_back():
                return
            found = requeue.still_running(job)
            # Later questions may fail for the lost node's sake, which does not mean that this one is cut off.
            answered_at = time.monotonic()
            if found is None or _is_seen_to(job, found.host, turn_in_group):
                return
        except NodewiseError as error:
            note_swallowed(error)
            may_answer_later = isinstance(error, SchedulerError) and not isinstance(error, SchedulerMissing)
            if not may_answer_later or time.monotonic() - answered_at > _CUT_OFF:
                return


def start(places: Sequence[Place], turn: int, silence: Silence) -> None:
    """Have a process of its own `watch` for this one, and kill this one if its work is to end.

    This is for an agent, which must have one thread and can block on its output. The process is not left as the
    agent's child, because the agent ends all its descendants after each attempt.
    """
    ward = os.getpid()
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            _guard(ward, places, turn, silence)
    finally:
        os._exit(0)


def become(place: Place, turn: int) -> NoReturn:
    """Turn this process, which has lost the listener's node, into a sentinel.

    As a new program it holds nothing open, so its reapers end what it has started. It stays a task of its step, so
    the scheduler does not end it.
    """
    host, port = place
    os.execv(sys.executable, [*python_running("_recovery.sentinel", "main"), host, str(port), str(turn)])


def main() -> None:
    """The program that `become` runs."""
    import psutil

    host, port, turn = sys.argv[1:]
    psutil.wait_procs(psutil.Process().children(), timeout=10)  # They would stay as zombies.
    _outlive((host, int(port)), int(turn))
    sys.exit(os.EX_TEMPFAIL)  # Where hosts can rejoin, this one then does.


def stand_by() -> None:
    """The program of a sentinel beside a container, inside which the scheduler may be out of reach."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    listener = sockets.Endpoint.parse(sys.argv[1].encode())
    assert listener
    watch(listener.places(), current.node_number())


def _guard(pid: int, places: Sequence[Place], turn: int, silence: Silence) -> None:
    import psutil

    os.setsid()
    for fd in range(3):  # A step lasts as long as anything holds its streams.
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    ward = psutil.Process(pid)
    if watch(places, turn, is_wanted=ward.is_running, silence=silence):
        ward.send_signal(signal.SIGKILL)  # Its reaper ends the ranks.
    else:
        silence.end()
        # If it is stopped, it would never see its input end, and ssh kills nothing.
        ward.send_signal(signal.SIGCONT)


def _outlive(place: Place, turn: int) -> bool:
    """See to the job after the listener's node was lost. Returns whether the listener is back."""

    def is_back(timeout: float = 1.0) -> bool:
        # A refusal will not do. The node may have rebooted, and then the job's script is gone all the same.
        return sockets.probe(*place, timeout) is Answer.ACCEPTED

    debug(f"the sentinel has lost {place[0]}")
    see_to_job(turn, is_back)
    return is_back(2)


def _after_no_contact(names: list[str], turn: int) -> bool:
    """One of the two nodes was lost as this one started, or a firewall guards the listener's port.

    A firewall is no reason to end a healthy job. So the work ends only if this node cannot reach the scheduler either.
    """

    def is_back() -> bool:
        return any(hosts.answer_of(name) is not Answer.SILENT for name in names)

    see_to_job(turn, is_back)
    return not is_back() and _is_cut_off()


def _is_seen_to(job: OwnJob, first_node: str, turn: int) -> bool:
    """Ask the scheduler once. False if there may still be something to do for this node."""
    queue = current.queue()
    here = current.node_name()
    if here == first_node or here not in queue.hosts(job.id):
        return True
    if not queue.has_lost(job.id, first_node):
        return False
    outcome = requeue.request(Cause.FIRST_NODE_LOST, lost=[first_node], turn=turn)
    return outcome is not requeue.RequeueOutcome.UNANSWERED


def _is_cut_off() -> bool:
    """Whether this is a batch job that cannot reach its scheduler."""
    job = requeue.batch_job()
    if job is None:
        return False
    try:
        with swallow(SchedulerMissing):
            current.queue().describe(job.id)
    except SchedulerError:
        return True
    return False
