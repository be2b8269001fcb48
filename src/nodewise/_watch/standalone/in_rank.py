"""A rank's side: joins its monitor, starts it if it is the first, and says and does what the monitor cannot."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from ..._base import exit_hooks, sockets
from ..._base.debug import is_debugging, swallow
from ..._base.files import memory_file
from ..._base.processes import python_running
from ..._base.text import printable, warn
from ..._jobs import record
from ..._placement.placement import Placement
from .. import board, limits, progress
from . import messages, seating
from .messages import GREETING, LinkLoop, MessageLink, MonitorMessage, MonitorPlan
from .seating import Applicant, Seat

# All are seconds.
_TICK = 0.25
_TIME_FOR_THE_RECORD = 10.0
_TIME_FOR_ALL_TO_HEAR = 0.5
# With no record to keep and no limit, a monitor has nothing to say for half a minute. It then waits this long
# before it loads, so that a short script pays next to nothing.
_IDLE_START = 3.0
_LATEST_START = 60.0  # for the monitor of a job of one, which otherwise waits for the first step

# The shell ends at once, so the monitor is no child that the script might wait for. Signals that are meant for the
# job reach all its processes, and the monitor inherits that it ignores them.
_DETACHED = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2; \"$@\" &", "nodewise-monitor"]


class Listeners:
    """What a rank opens before it knows whether it is to start a monitor, so that none need wait for another."""

    def __init__(self) -> None:
        self.for_ranks: socket.socket | None = None
        self.for_monitors: socket.socket | None = None

    def open(self, rank: int, address: str) -> Applicant:
        """`address` is this rank's, as the others can reach it."""
        applicant = Applicant(seating.own_room(), b"")
        if applicant.room:
            self.for_ranks = seating.listen_for_ranks()
            applicant = applicant._replace(address=self.for_ranks.getsockname())
        if rank == 0:
            self.for_monitors = sockets.listen(local=sockets.is_loopback(address))
            applicant = applicant._replace(head=(address, self.for_monitors.getsockname()[1]))
        return applicant

    def close(self) -> None:
        for listener in self.for_ranks, self.for_monitors:
            if listener:
                listener.close()


def plan_for(
    seat: Seat, listeners: Listeners, hosts: Sequence[str], key: bytes, placement: Placement
) -> MonitorPlan:
    for_monitors = listeners.for_monitors if seat.monitors > 1 else None
    return MonitorPlan(
        hosts=[printable(host) for host in hosts],
        key=key,
        monitor=seat.monitor,
        monitors=seat.monitors,
        head=seat.head,
        limit=_limit(),
        restart_count=placement.restart_count or 0,
        are_ranks_a_step=placement.launcher == "slurm",
        began=time.time(),
        for_ranks=listeners.for_ranks.fileno() if listeners.for_ranks else None,
        for_monitors=for_monitors.fileno() if for_monitors else None,
    )


def _limit() -> float | None:
    """A prompt, a notebook or a terminal is idle whenever its user is, so the default is not for those."""
    limit = limits.stall_limit()
    has_user = hasattr(sys, "ps1") or "ipykernel" in sys.modules or os.isatty(0)
    return math.inf if limit is None and has_user else limit


def warn_unwatched(why: object) -> None:
    warn(f"hangs in this job go unnoticed, because its monitor on {sockets.host_name()} {why}")


class WatchedProcess:
    """This process, as a rank that a monitor watches. The constructor raises OSError if it cannot be."""

    def __init__(
        self, rank: int, seat: Seat, plan: MonitorPlan, *, is_recorded: bool, is_finished: Callable[[], bool]
    ) -> None:
        """`is_recorded` says that the job has a record. `is_finished()` says that no more progress is due."""
        self._plan = plan
        self._is_recorded = is_recorded
        self._keeps_record = is_recorded and rank == 0
        self._is_first = rank == seat.first_rank
        self._is_finished = is_finished
        self._has_warned = False
        self._record_closed = threading.Event()
        self._monitors_end: socket.socket | None = (
            None  # of the first rank's connection, until the monitor starts
        )
        self._lock = threading.RLock()
        self._link = self._connect(rank, seat)
        self._loop = LinkLoop()
        self._loop.serve(self._link, self._obey, self._lose_monitor)
        if rank == 0:
            progress.listen(self._pass_on)
        exit_hooks.at_exit(progress.finish)
        exit_hooks.at_exit(lambda: self._close_record(None), last=True)
        threading.Thread(target=self._run, name="nodewise-watched", daemon=True).start()

    def start_monitor(self) -> None:
        """Only the first rank does, and only once."""
        with self._lock:
            monitors_end, self._monitors_end = self._monitors_end, None
        if monitors_end is None:
            return
        is_urgent = self._is_recorded or limits.is_set(self._plan.limit)
        with monitors_end:
            try:
                _spawn(self._plan, monitors_end, 0 if is_urgent else _IDLE_START)
            except OSError as error:
                self._has_warned = True
                warn_unwatched(f"cannot start: {error}")

    def fail(self, cause: record.Event, *, sees_to_requeue: bool) -> None:
        """This rank is ending for that cause."""
        progress.finish()
        self._link.send(messages.RankFailed(sees_to_requeue))
        self._close_record(cause)

    def _connect(self, rank: int, seat: Seat) -> MessageLink:
        with contextlib.ExitStack() as unless_done:
            if self._is_first:
                sock, self._monitors_end = map(sockets.private, socket.socketpair())
                unless_done.enter_context(sock)
                unless_done.enter_context(self._monitors_end)
            else:
                sock = unless_done.enter_context(sockets.private(socket.socket(socket.AF_UNIX)))
                sock.connect(seat.address)
                seating.check_peer(sock)
            own_board = board.create()
            board.adopt(own_board)
            socket.send_fds(sock, [GREETING.pack(rank, os.getpid())], [own_board])
            unless_done.pop_all()
        return MessageLink.local(sock, is_upper_end=False)

    def _pass_on(self, what: str, step: int) -> None:
        # A job of one may be a script that only starts others. So its monitor starts once there is something to
        # judge or to record.
        if what == progress.STEPPED or self._keeps_record:
            self.start_monitor()
        if self._keeps_record:
            self._link.send(messages.RankNews(what, step))

    def _close_record(self, cause: record.Event | None) -> None:
        if self._keeps_record and not self._record_closed.is_set():
            self.start_monitor()
            self._link.send(messages.CloseRecord(cause))
            self._record_closed.wait(_TIME_FOR_THE_RECORD)
            self._record_closed.set()

    def _run(self) -> None:
        start_by = time.monotonic() + min(_LATEST_START, limits.idle_limit(self._plan.limit) / 2)
        while not self._link.is_closed:
            self._loop.step(_TICK)
            own = progress.own()
            if time.monotonic() > start_by and own.pauses == own.saves + own.announced:
                self.start_monitor()
            if self._is_finished():
                progress.finish()

    def _obey(self, order: MonitorMessage) -> None:
        match order:
            case messages.SayForUs(text=text):
                warn(text)
                self._link.send(messages.RankHasSaid())
            case messages.RecordClosed():
                self._record_closed.set()
            case messages.EndRanks(status):
                _exit_with_the_others(status)

    def _lose_monitor(self) -> None:
        if self._is_first and not self._has_warned:
            warn_unwatched("has ended. NODEWISE_DEBUG=1 shows its errors.")
        self._record_closed.set()


def _spawn(plan: MonitorPlan, monitors_end: socket.socket, delay: float) -> None:
    """The monitor inherits its own sockets and nothing else, so it keeps none of the rank's streams open."""
    with open(memory_file(), "wb") as plan_file:
        plan_file.write(msgspec.msgpack.encode(plan))
        plan_file.flush()
        own = [monitors_end.fileno(), plan_file.fileno()]
        listeners = [fd for fd in (plan.for_ranks, plan.for_monitors) if fd is not None]
        subprocess.run(
            [*_DETACHED, *python_running("_watch.standalone.entry", "main"), *map(str, own), str(delay)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=None if is_debugging() else subprocess.DEVNULL,
            pass_fds=own + listeners,
            start_new_session=True,
        )


def _exit_with_the_others(status: int) -> None:
    """The ranks cannot exit at the same instant. Each would blame the first to go, and so bury the report."""
    with swallow(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    time.sleep(_TIME_FOR_ALL_TO_HEAR)
    exit_hooks.exit_now(status)
