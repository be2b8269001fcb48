"""A monitor's process: reads its ranks for the head, carries out the head's orders, and is the node's sentinel.

It ends when its last rank has.
"""

import functools
import math
import os
import select
import signal
import socket
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass, field

import msgspec

from ..._base import sockets
from ..._base.connection import Connection, authenticate, read_banner
from ..._base.debug import debug, note_swallowed, swallow
from ..._base.own_process import allow_open_files
from ..._base.text import printable
from ..._recovery import sentinel
from ..node_monitor import NodeMonitor, NodeReport
from . import messages, seating
from .messages import GREETING, LinkLoop, MessageLink, MonitorMessage, MonitorPlan

_TIME_TO_SAY = 1.0  # seconds, for a rank that is asked to say something. It may hold the GIL.
_TIME_TO_EXIT = 2.0  # seconds. A rank that is stopped or holds the GIL is then killed.
_TIME_FOR_THE_RECORD = 10.0  # seconds, for the head to finish after the last rank
_TRIES = 5  # to prove the key to the head, which drops slow callers when many come at once


@dataclass
class _OwnRank:
    pid: int
    link: MessageLink
    unsaid: deque[str] = field(default_factory=deque)  # what it has been asked to say
    say_by: float = math.inf

    def say(self, order: messages.SayForUs) -> None:
        self.unsaid.append(order.text)
        self.say_by = min(self.say_by, time.monotonic() + _TIME_TO_SAY)
        self.link.send(order)

    def has_said(self) -> None:
        if self.unsaid:
            self.unsaid.popleft()
        if not self.unsaid:
            self.say_by = math.inf

    def speak_for_it(self) -> None:
        """Open its standard error anew, which fails for a socket or another user's pipe."""
        text = "".join(f"nodewise: {message}\n" for message in self.unsaid)
        self.unsaid.clear()
        self.say_by = math.inf
        with swallow(OSError):
            stream = os.open(
                f"/proc/{self.pid}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
            )
            try:
                os.write(stream, printable(text, keep="\n\t").encode(errors="replace"))
            finally:
                os.close(stream)


class _RankHasEnded(Exception):
    """The first rank has ended while its monitor was still looking for the head."""


def run(first_rank: int, plan_file: int) -> None:
    """Both are descriptors: of the socket to the rank that started this process, and of the `MonitorPlan`."""
    with open(plan_file, "rb") as file:
        file.seek(0)
        plan = msgspec.msgpack.decode(file.read(), type=MonitorPlan)
    # Each rank has a socket and a board here, and the head has two sockets for each other monitor.
    allow_open_files(2 * seating.MOST_RANKS + 2 * plan.monitors + 256)
    _Monitor(plan, socket.socket(fileno=first_rank)).run()


class _Monitor:
    def __init__(self, plan: MonitorPlan, first_rank: socket.socket) -> None:
        self._plan = plan
        self._first_rank = first_rank
        self._loop = LinkLoop()
        self._node = NodeMonitor(len(plan.hosts), plan.limit)
        self._arriving: set[socket.socket] = set()  # have connected, and have yet to greet
        self._ranks: dict[int, _OwnRank] = {}
        self._head: MessageLink | None = None
        self._kill_at = math.inf
        self._rank_sees_to_requeue = threading.Event()

    def run(self) -> None:
        head_thread = None
        if self._plan.monitor == 0:
            head_thread = self._start_head()
        else:
            self._join_head()
        self._expect_greeting(self._first_rank)
        if self._plan.for_ranks is not None:
            listener = socket.socket(fileno=self._plan.for_ranks)
            self._loop.watch(listener, functools.partial(self._accept, listener))
        while self._arriving or self._ranks:
            self._loop.step(self._node.pause)
            report = self._node.report()
            if report:
                self._tell_head(messages.RanksSeen(report))
            now = time.monotonic()
            for own in self._ranks.values():
                if now >= own.say_by:
                    own.speak_for_it()
            if now >= self._kill_at:
                self._kill_ranks()
        if head_thread and self._head:
            self._head.sock.close()
            head_thread.join(_TIME_FOR_THE_RECORD)

    # The head.

    def _start_head(self) -> threading.Thread:
        """It has a thread of its own, because it may wait for the disk or the scheduler."""
        from .head import Head

        lower, upper = socket.socketpair()
        head = Head(self._plan, MessageLink.local(upper, is_upper_end=True))

        def run_head() -> None:
            try:
                head.run()
            except Exception:
                traceback.print_exc()
                os._exit(1)  # From this the first rank learns that nothing watches the job.

        thread = threading.Thread(target=run_head, name="nodewise-head", daemon=True)
        thread.start()
        self._obey(MessageLink.local(lower, is_upper_end=False))
        return thread

    def _join_head(self) -> None:
        try:
            connection = self._connect()
            # Keepalive pauses while sent data awaits its answer, so a second, idle connection does the watching.
            lifeline = self._connect().sock
        except (ConnectionError, _RankHasEnded) as error:
            note_swallowed(error)  # The job is ending.
            return
        except OSError as error:
            note_swallowed(error)
            lifeline = None
        else:
            self._obey(MessageLink(connection))
        threading.Thread(
            target=self._stand_guard, args=[lifeline], name="nodewise-sentinel", daemon=True
        ).start()

    def _connect(self) -> Connection:
        assert self._plan.head
        service = self._plan.service
        for _ in range(_TRIES):
            sock = sockets.reach([self._plan.head], self._check_first_rank)
            sock.settimeout(0.25)  # The head may still be starting, so this only says how often to check.
            sockets.keep_alive(sock)
            with swallow(ConnectionResetError, BrokenPipeError):
                challenge = read_banner(sock, service, self._check_first_rank)
                if challenge:
                    return authenticate(sock, service, challenge, self._check_first_rank)
            sock.close()
        raise ConnectionRefusedError

    def _check_first_rank(self) -> None:
        poll = select.poll()
        poll.register(self._first_rank, select.POLLHUP)
        if poll.poll(0):
            raise _RankHasEnded

    def _stand_guard(self, lifeline: socket.socket | None) -> None:
        """Ranks that fail for a lost node ask for the requeue themselves. This is for those that hang or go on."""
        if lifeline is None or sentinel.is_lost_with(lifeline, self._plan.monitor):
            debug("the monitor has lost touch with rank 0's node")
            sentinel.see_to_job(self._plan.monitor, self._rank_sees_to_requeue.is_set)

    def _obey(self, head: MessageLink) -> None:
        self._head = head
        self._loop.serve(head, self._carry_out, on_end=lambda: None)

    def _tell_head(self, message: MonitorMessage) -> None:
        if self._head:
            self._head.send(message)

    def _carry_out(self, order: MonitorMessage) -> None:
        match order:
            case messages.StacksWanted():
                self._node.ask_for_stacks()
            case messages.SayForUs(rank) if rank in self._ranks:
                self._ranks[rank].say(order)
            case messages.RecordClosed() if 0 in self._ranks:
                self._ranks[0].link.send(order)
            case messages.EndRanks():
                self._kill_at = time.monotonic() + _TIME_TO_EXIT
                for own in self._ranks.values():
                    own.link.send(order)

    def _kill_ranks(self) -> None:
        self._kill_at = math.inf
        for rank, own in self._ranks.items():
            debug(f"killing rank {rank}, which has not ended as it was told to")
            with swallow(ProcessLookupError):
                os.kill(own.pid, signal.SIGKILL)

    # The ranks.

    def _accept(self, listener: socket.socket) -> None:
        sock, _ = listener.accept()
        try:
            seating.check_peer(sock)
        except OSError as error:
            note_swallowed(error)
            sock.close()
        else:
            self._expect_greeting(sock)

    def _expect_greeting(self, sock: socket.socket) -> None:
        self._arriving.add(sock)
        self._loop.watch(sock, functools.partial(self._admit, sock))

    def _admit(self, sock: socket.socket) -> None:
        self._arriving.remove(sock)
        self._loop.unwatch(sock)
        greeting, boards, _, _ = socket.recv_fds(sock, GREETING.size, 1)
        if len(greeting) != GREETING.size or not boards:
            sock.close()
            return
        rank, pid = GREETING.unpack(greeting)
        link = MessageLink.local(sock, is_upper_end=True)
        self._ranks[rank] = _OwnRank(pid, link)
        self._node.add(rank, pid, boards[0])
        self._loop.serve(
            link, functools.partial(self._hear, rank), on_end=functools.partial(self._see_off, rank)
        )

    def _hear(self, rank: int, message: MonitorMessage) -> None:
        if isinstance(message, messages.RankHasSaid):
            self._ranks[rank].has_said()
            return
        if isinstance(message, messages.RankFailed) and message.sees_to_requeue:
            self._rank_sees_to_requeue.set()
        if isinstance(message, messages.CloseRecord):  # The record is to have the latest counters.
            self._tell_head(messages.RanksSeen(NodeReport(self._node.samples())))
        self._tell_head(message)

    def _see_off(self, rank: int) -> None:
        del self._ranks[rank]
        self._tell_head(messages.RankGone(rank, self._node.remove(rank)))
