"""One rank's place in the tree of connections: arrivals go up, results come down, failures go everywhere.

One thread owns all the sockets and state. Other threads only `post` work to it, so that an interrupt in
them can never leave half a message on the wire.
"""

import pickle
import select
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any, NamedTuple

from ..._base import sockets
from ..._base.connection import Connection
from ..._base.debug import debug, note_swallowed, swallow
from ..._base.pickling import in_parts
from ..._base.remote_errors import RemoteError
from .messages import (
    START,
    Arrival,
    Arrivals,
    BellRung,
    CancelRound,
    Completed,
    Departures,
    FinalCount,
    FinalCounts,
    JobFailure,
    RankLeft,
    RankRaised,
    RootRaised,
    RoundKey,
    RoundResult,
    TimeIsUp,
    TreeMessage,
)
from .rounds import Attachments, Combine, Rounds

_BATCH_FOR = 0.1  # how long arrivals wait at a relay for the rest of its subtree
_FAREWELL = 5.0  # how long a closing rank waits for its neighbours to take its last words


class Turn(NamedTuple):
    """This rank's latest round on a channel."""

    number: int
    is_waiting: bool


class _Attendance(NamedTuple):
    """A channel's latest round, and how many ranks of this subtree have come to it."""

    number: int
    ranks: int


class Neighbour:
    """A rank's parent or child in the tree."""

    def __init__(self, connection: Connection, rank: int, host: str) -> None:
        self.connection = connection
        self.sock = connection.sock
        self.rank = rank
        self.host = host
        # Keepalive pauses while sent data awaits its answer, so a second, idle connection does the watching.
        self.lifeline: socket.socket | None = None
        self.ranks = {rank}  # all that are reached through a child


class Tree:
    def __init__(self, rank: int, size: int, host: str, parent: Neighbour | None) -> None:
        self.rank = rank
        self.host = host
        self.parent = parent
        self.failure: JobFailure | None = None
        self.failed = threading.Event()
        self.finished = False  # whether this rank has said so
        self.told: set[int | None] = set()  # the ranks that RankLost has named in the main thread lately
        self.ended: dict[Hashable, FinalCount] = {}  # for each NCCL group, of the first rank that has ended
        self.attached: deque[Any] = deque(maxlen=1000)  # to go along with the next round on the main channel
        self.read_attached: Callable[[Attachments], object] = lambda attachments: None
        self.latest: dict[str, Turn] = {}  # by channel
        self.idle = threading.Event()  # nobody needs this process any more
        self._rounds: Rounds | None = None  # only at the root
        if parent is None:
            self._rounds = Rounds(size, lambda attachments: self.read_attached(attachments))
        self.bells: dict[str, Callable[[int], object]] = {}  # what `ring` calls; it must not block
        self._rung: dict[str, int] = {}
        self._children: dict[int, Neighbour] = {}
        self._members = {rank}  # of this subtree
        self._left: set[int] = set()
        self._batches: dict[RoundKey, list[Arrival]] = {}
        self._attendance: dict[str, _Attendance] = {}  # by channel
        self._inboxes: dict[str, SimpleQueue[RoundResult | None]] = {}
        self._work: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._wake, self._woken = map(sockets.private, socket.socketpair())
        self._poll = select.poll()
        self._poll.register(self._woken, select.POLLIN)
        self._links: dict[int, Neighbour] = {}  # by file descriptor, lifelines included
        self._next_tick = 0.0
        self._close_by: float | None = None
        if parent:
            self._watch(parent.sock, parent)
            self._watch(parent.lifeline, parent)
        self._thread = threading.Thread(target=self._run, name="nodewise-control", daemon=True)
        self._thread.start()

    # Any thread may call these.

    def post(self, action: Callable[..., None], *arguments: Any) -> None:
        self._work.append((action, arguments))
        with swallow(OSError):  # closed: the caller will find `failure` set
            self._wake.send(b"!")

    def inbox(self, channel: str) -> SimpleQueue[RoundResult | None]:
        """This rank's results, in order. None means: look at `failure`."""
        return self._inboxes.get(channel) or self._inboxes.setdefault(channel, SimpleQueue())

    def close(self) -> None:
        self.post(self._begin_closing)
        self._thread.join(_FAREWELL + 1)

    # To be given to `post`, which has the tree's thread run them.

    def adopt(self, child: Neighbour, welcome: bytes) -> None:
        child.connection.post(welcome)
        self._children[child.rank] = child
        self._members.add(child.rank)
        self._watch(child.sock, child)
        if self.failure:
            self._send(child, self.failure)

    def attach_lifeline(self, rank: int, sock: socket.socket) -> None:
        child = self._children.get(rank)
        if child:
            child.lifeline = sock
            self._watch(sock, child)
        else:
            sock.close()

    def arrive(self, key: RoundKey, arrivals: list[Arrival], combine: Combine | None = None) -> None:
        """A relay holds arrivals back until its whole subtree has come, or until its next tick."""
        if self._rounds:
            self._announce(self._rounds.arrive(key, arrivals, time.monotonic(), combine))
            return
        self._batches.setdefault(key, []).extend(arrivals)
        latest = self._attendance.get(key.channel, _Attendance(-1, 0))
        if key.number > latest.number:
            latest = _Attendance(key.number, len(arrivals))
        elif key.number == latest.number:
            latest = _Attendance(key.number, latest.ranks + len(arrivals))
        self._attendance[key.channel] = latest
        if latest.ranks >= len(self._members):
            self._send_up()

    def cancel(self, key: RoundKey, verdict: RankRaised | TimeIsUp | RankLeft) -> None:
        if self._rounds:
            self._announce(self._rounds.cancel(key, verdict))
        else:
            self._send_up(CancelRound(key, verdict))

    def leave(self, ranks: dict[int, str], but_for_threads: bool = False) -> None:
        if not but_for_threads:
            self._left.update(ranks)
        if self._rounds:
            self._announce(self._rounds.leave(ranks, but_for_threads))
        else:
            self._send_up(Departures(ranks, but_for_threads))
        if len(self._left) >= len(self._members):
            self.idle.set()

    def end(self, counts: dict[Hashable, FinalCount]) -> None:
        """Tell all ranks. Only the first to end in each group counts."""
        fresh = {group: count for group, count in counts.items() if group not in self.ended}
        if fresh:
            # The dict is replaced and not changed, because another thread reads it.
            self.ended = self.ended | fresh
            self._spread(FinalCounts(fresh))

    def ring(self, bell: str, number: int) -> None:
        """Call all ranks to a meeting, outside any round. Each hears a number once, however many ranks ring it."""
        if number <= self._rung.get(bell, 0):
            return
        self._rung[bell] = number
        self._spread(BellRung(bell, number))
        if bell in self.bells:
            self.bells[bell](number)

    def fail(self, failure: JobFailure) -> None:
        """Only the first failure counts: later ones are its victims."""
        if self.failure:
            return
        debug(f"the job has failed: rank={failure.rank}, host={failure.host}, lost={failure.is_node_lost}")
        self._spread(failure)
        self._stop_waiters(failure)
        self.failed.set()
        self.idle.set()

    # Only for the tree's thread.

    def _stop_waiters(self, failure: JobFailure) -> None:
        self.failure = self.failure or failure
        for inbox in list(self._inboxes.values()):
            inbox.put(None)

    def _run(self) -> None:
        try:
            while self._close_by is None or (self._links and time.monotonic() < self._close_by):
                self._step()
        except Exception:
            message = f"rank {self.rank} on {self.host} lost its connections:\n{traceback.format_exc()}"
            self.fail(JobFailure(message, self.rank, self.host))
        finally:
            self._stop_waiters(JobFailure("this rank has left the job"))
            for link in set(self._links.values()):
                self._unwatch(link.sock, link.lifeline)
            self._wake.close()
            self._woken.close()

    def _step(self) -> None:
        pause = _BATCH_FOR if self._batches or self._close_by else 1
        for fd, events in self._poll.poll(1000 * pause):
            if fd == self._woken.fileno():
                self._woken.recv(4096)
                while self._work:
                    action, arguments = self._work.popleft()
                    action(*arguments)
            elif fd in self._links:
                self._serve(self._links[fd], fd, events)
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + _BATCH_FOR
            if self._rounds:
                self._announce(self._rounds.notices(now))
            else:
                self._send_up()

    def _serve(self, link: Neighbour, fd: int, events: int) -> None:
        bodies = []
        try:
            if link.lifeline and fd == link.lifeline.fileno():
                # If it was closed, the other connection will end too, after the peer's last words.
                with swallow(ConnectionResetError):
                    link.lifeline.recv(1)
                self._unwatch(link.lifeline)
                return
            if events & select.POLLOUT:
                link.connection.flush()
                self._after_writing(link)
            if events & ~select.POLLOUT:
                bodies = link.connection.read()
        except BlockingIOError:
            return
        except OSError as error:
            note_swallowed(error)
            self._lose(link, silent=not isinstance(error, ConnectionError))
        for body in bodies:
            self._handle(link, pickle.loads(body))

    def _handle(self, link: Neighbour, message: TreeMessage) -> None:
        match message:
            case Arrivals(key, arrivals):
                if key.channel == START:  # This is how a rank learns its subtree.
                    link.ranks |= {arrival.rank for arrival in arrivals}
                    self._members |= link.ranks
                self.arrive(key, arrivals)
            case RoundResult():
                self._announce([message])
            case CancelRound(key, verdict):
                self.cancel(key, verdict)
            case Departures(ranks, but_for_threads):
                self.leave(ranks, but_for_threads)
            case JobFailure():
                self.fail(message)
            case FinalCounts(counts):
                self.end(counts)
            case BellRung(bell, number):
                self.ring(bell, number)

    def _announce(self, results: list[RoundResult]) -> None:
        for key, verdict in results:
            if isinstance(verdict, RootRaised):
                verdict = RankRaised(RemoteError.of(verdict.error, self.rank, self.host))
            if isinstance(verdict, Completed):
                # A large value that many ranks share is in memory only once, and is sent to each child once.
                for child in self._children.values():
                    theirs = {rank: verdict.values[rank] for rank in child.ranks}
                    self._send(child, RoundResult(key, Completed(theirs)))
                verdict = Completed({self.rank: verdict.values[self.rank]})
            else:
                parts = in_parts(RoundResult(key, verdict))
                for child in self._children.values():
                    self._post(child, parts)
            if self.rank not in self._left:
                self.inbox(key.channel).put(RoundResult(key, verdict))

    def _send_up(self, message: TreeMessage | None = None) -> None:
        """The arrivals that were held back go first, so that the root sees each rank's deeds in order."""
        assert self.parent
        for key in sorted(self._batches):
            self._send(self.parent, Arrivals(key, self._batches.pop(key)))
        if message is not None:
            self._send(self.parent, message)

    def _spread(self, message: TreeMessage) -> None:
        for link in set(self._links.values()):
            self._send(link, message)

    def _send(self, link: Neighbour, message: TreeMessage) -> None:
        self._post(link, in_parts(message))

    def _post(self, link: Neighbour, parts: list[memoryview]) -> None:
        if link.sock.fileno() in self._links:
            link.connection.post(*parts)
            if link.connection.outbox:
                self._after_writing(link)

    def _after_writing(self, link: Neighbour) -> None:
        if link.connection.outbox:
            self._poll.modify(link.sock, select.POLLIN | select.POLLOUT)
            return
        self._poll.modify(link.sock, select.POLLIN)
        if self._close_by:
            # Closing with unread input would reset the connection, and our last words could be lost.
            with swallow(OSError):
                link.sock.shutdown(socket.SHUT_WR)

    def _begin_closing(self) -> None:
        self._close_by = time.monotonic() + _FAREWELL
        for link in set(self._links.values()):
            self._after_writing(link)

    def _lose(self, link: Neighbour, *, silent: bool) -> None:
        self._unwatch(link.sock, link.lifeline)
        self._children.pop(link.rank, None)
        # A link is needed until the ranks below it have left. For the link to the parent, those are this subtree's.
        below = self._members if link is self.parent else link.ranks
        if self._close_by or below <= self._left:
            return
        how = "its process ended without a clean finish: look in its log for a kill, a crash or a lack of memory"
        if silent:
            how = f"its node has not answered for {sockets.lost_after():g} s (NODEWISE_LOST_AFTER)"
        self.fail(
            JobFailure(f"rank {link.rank} on {link.host} is gone: {how}.", link.rank, link.host, silent)
        )

    def _watch(self, sock: socket.socket | None, link: Neighbour) -> None:
        if sock:
            sock.setblocking(False)
            self._links[sock.fileno()] = link
            self._poll.register(sock, select.POLLIN)

    def _unwatch(self, *socks: socket.socket | None) -> None:
        for sock in filter(None, socks):
            if self._links.pop(sock.fileno(), None):
                self._poll.unregister(sock)
                sock.close()
