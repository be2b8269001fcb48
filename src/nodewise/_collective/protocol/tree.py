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
from ..._base.debug import swallow
from ..._base.pickling import in_parts
from ..._base.remote_errors import RemoteError
from .rounds import Arrival, Combine, Key, Notes, RoundResult, Rounds

_BATCH_FOR = 0.1  # how long arrivals wait at a relay for the rest of its subtree
_FAREWELL = 5.0  # how long a closing rank waits for its neighbours to take its last words


class JobFailure(NamedTuple):
    """What ended the job. `rank` is None if no one rank is to blame."""

    message: str
    rank: int | None = None
    host: str | None = None
    is_node_lost: bool = False


class Neighbour:
    """A rank's parent or child in the tree."""

    def __init__(self, connection: Connection, rank: int, host: str) -> None:
        self.connection, self.sock, self.rank, self.host = connection, connection.sock, rank, host
        # Keepalive pauses while sent data awaits its answer, so a second, idle connection does the watching.
        self.lifeline: socket.socket | None = None
        self.ranks = {rank}  # all that are reached through a child


class Tree:
    def __init__(self, rank: int, size: int, host: str, parent: Neighbour | None) -> None:
        self.rank, self.host, self.parent = rank, host, parent
        self.failure: JobFailure | None = None
        self.failed = threading.Event()
        self.finished = False  # whether this rank has said so
        self.told: set[int | None] = set()  # the ranks that RankLost has named in the main thread lately
        # For each NCCL group, a rank that has ended and the number of collectives that it made there.
        self.ended: dict[Hashable, tuple[int, int]] = {}
        self.notes: SimpleQueue[Any] = SimpleQueue()  # from `note_up` and `note_down`
        self.attached: deque[Any] = deque(maxlen=1000)  # to go along with the next round on the main channel
        self.read_attached: Callable[[Notes], object] = lambda notes: None
        self.latest: dict[str, tuple[int, bool]] = {}  # per channel: this rank's round, and whether it waits
        self.idle = threading.Event()  # nobody needs this process any more
        self._rounds = None if parent else Rounds(size, lambda notes: self.read_attached(notes))
        self.bells: dict[str, Callable[[int], object]] = {}  # what `ring` calls; it must not block
        self._rung: dict[str, int] = {}
        self._children: dict[int, Neighbour] = {}
        self._members = {rank}  # of this subtree
        self._left: set[int] = set()
        self._batches: dict[Key, list[Arrival]] = {}
        self._counts: dict[str, tuple[int, int]] = {}  # per channel: the latest round, and arrivals at it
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
            self._send(child, "fail", self.failure)

    def attach_lifeline(self, rank: int, sock: socket.socket) -> None:
        if child := self._children.get(rank):
            child.lifeline = sock
            self._watch(sock, child)
        else:
            sock.close()

    def arrive(self, key: Key, arrivals: list[Arrival], combine: Combine | None = None) -> None:
        if self._rounds:
            self._announce(self._rounds.arrive(key, arrivals, time.monotonic(), combine))
            return
        self._batches.setdefault(key, []).extend(arrivals)
        number, count = self._counts.get(key[0], (-1, 0))
        if key[1] >= number:
            count = len(arrivals) + (count if key[1] == number else 0)
            self._counts[key[0]] = key[1], count
        if count >= len(self._members):
            self._send_up()

    def cancel(self, key: Key, kind: str, detail: Any) -> None:
        if self._rounds:
            self._announce(self._rounds.cancel(key, kind, detail))
        else:
            self._send_up("cancel", key, kind, detail)

    def leave(self, ranks: dict[int, str], but_for_threads: bool = False) -> None:
        self._left.update([] if but_for_threads else ranks)
        if self._rounds:
            self._announce(self._rounds.leave(ranks, but_for_threads))
        else:
            self._send_up("leave", ranks, but_for_threads)
        if len(self._left) >= len(self._members):
            self.idle.set()

    def end(self, counts: dict[Hashable, tuple[int, int]]) -> None:
        """Tell all ranks. Only the first to end in each group counts."""
        if news := {group: count for group, count in counts.items() if group not in self.ended}:
            self.ended = self.ended | news
            for link in set(self._links.values()):
                self._send(link, "end", news)

    def note_up(self, note: Any) -> None:
        """Tell the root something, outside any round."""
        if self.parent:
            self._send(self.parent, "note_up", note)
        else:
            self.notes.put(note)

    def note_down(self, note: Any) -> None:
        """Tell this rank's subtree something, outside any round."""
        self.notes.put(note)
        for child in self._children.values():
            self._send(child, "note_down", note)

    def ring(self, bell: str, number: int) -> None:
        """Call all ranks to a meeting, outside any round. Each hears a number once, however many ranks ring it."""
        if number <= self._rung.get(bell, 0):
            return
        self._rung[bell] = number
        for link in set(self._links.values()):
            self._send(link, "ring", bell, number)
        if bell in self.bells:
            self.bells[bell](number)

    def fail(self, failure: JobFailure) -> None:
        """Only the first failure counts: later ones are its victims."""
        if self.failure:
            return
        for link in set(self._links.values()):
            self._send(link, "fail", failure)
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
        for fd, events in self._poll.poll(1000 * (_BATCH_FOR if self._batches or self._close_by else 1)):
            if fd == self._woken.fileno():
                self._woken.recv(4096)
                while self._work:
                    action, arguments = self._work.popleft()
                    action(*arguments)
            elif link := self._links.get(fd):
                self._serve(link, fd, events)
        if (now := time.monotonic()) >= self._next_tick:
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
            self._lose(link, silent=not isinstance(error, ConnectionError))
        for body in bodies:
            self._handle(link, *pickle.loads(body))

    def _handle(self, link: Neighbour, kind: str, *fields: Any) -> None:
        if kind == "arrive" and fields[0][0] == "start":  # this is how a rank learns its subtree
            link.ranks |= {arrival[0] for arrival in fields[1]}
            self._members |= link.ranks
        if kind == "result":
            self._announce([RoundResult(*fields)])
        else:
            getattr(self, kind)(*fields)  # one of the methods for `post`

    def _announce(self, results: list[RoundResult]) -> None:
        for key, kind, detail in results:
            if kind == "broken":
                kind, detail = "raised", RemoteError.of(detail, self.rank, self.host)
            alike = [] if kind == "ok" else in_parts(("result", key, kind, detail))
            for child in self._children.values():
                # A large value that many ranks share is in memory only once, and is sent to each child once.
                parts = alike or in_parts(("result", key, kind, {rank: detail[rank] for rank in child.ranks}))
                self._post(child, parts)
            if self.rank not in self._left:
                self.inbox(key[0]).put(RoundResult(key, kind, detail[self.rank] if kind == "ok" else detail))

    def _send_up(self, *message: Any) -> None:
        assert self.parent
        for key in sorted(self._batches):
            self._send(self.parent, "arrive", key, self._batches.pop(key))
        if message:
            self._send(self.parent, *message)

    def _send(self, link: Neighbour, *message: Any) -> None:
        self._post(link, in_parts(message))

    def _post(self, link: Neighbour, parts: list[memoryview]) -> None:
        if link.sock.fileno() in self._links:
            link.connection.post(*parts)
            if link.connection.outbox:
                self._after_writing(link)

    def _after_writing(self, link: Neighbour) -> None:
        self._poll.modify(link.sock, select.POLLIN | (select.POLLOUT if link.connection.outbox else 0))
        if self._close_by and not link.connection.outbox:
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
        if self._close_by or self._left >= (self._members if link is self.parent else link.ranks):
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
