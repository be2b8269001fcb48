"""What ranks, monitors and the head say to each other, and the links that carry it. None of it is a pickle."""

import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable

import msgspec

from ..._base.connection import Connection, Service
from ..._base.debug import note_swallowed
from ..._jobs import record
from ..node_monitor import NodeReport

GREETING = struct.Struct("!II")  # A rank's first bytes are its rank and its pid. Its board comes with them.

_FLUSH_EVERY = 0.05  # seconds


class MonitorPlan(msgspec.Struct):
    """What a monitor is started with. It comes in a file in memory, because the key must be on no command line."""

    hosts: list[str]  # by rank
    key: bytes
    monitor: int  # Its number among the job's. The head is in the first.
    monitors: int
    head: tuple[str, int] | None
    limit: float | None
    restart_count: int
    are_ranks_a_step: bool  # The scheduler has started them, with no other launcher in between.
    began: float
    # The descriptors of the listeners that it inherits.
    for_ranks: int | None
    for_monitors: int | None

    @property
    def service(self) -> Service:
        return Service("monitor", self.key)


class _MonitorMessage(msgspec.Struct, tag=True, array_like=True):
    pass


# These go from a rank, through its monitor, to the head.


class RankNews(_MonitorMessage):
    """What rank 0's `progress.listen` has heard."""

    what: str
    step: int


class RankFailed(_MonitorMessage):
    sees_to_requeue: bool  # A node was lost, and this rank is about to ask for the requeue.


class CloseRecord(_MonitorMessage):
    """Rank 0 is ending. It waits for `RecordClosed`, because a scheduler kills the monitor with the last rank."""

    cause: record.Event | None


# This goes no further than the rank's monitor.


class RankHasSaid(_MonitorMessage):
    """The answer to `SayForUs`."""


# These go from a monitor to the head.


class RanksSeen(_MonitorMessage):
    report: NodeReport


class RankGone(_MonitorMessage):
    rank: int
    last: NodeReport


# These come from the head.


class StacksWanted(_MonitorMessage):
    pass


class SayForUs(_MonitorMessage):
    """A monitor keeps no stream of its ranks open. So it has a rank say this, by that rank's own logging."""

    rank: int
    text: str


class RecordClosed(_MonitorMessage):
    pass


class EndRanks(_MonitorMessage):
    status: int


MonitorMessage = (
    RankNews
    | RankFailed
    | CloseRecord
    | RankHasSaid
    | RanksSeen
    | RankGone
    | StacksWanted
    | SayForUs
    | RecordClosed
    | EndRanks
)

_decoder: msgspec.msgpack.Decoder[MonitorMessage] = msgspec.msgpack.Decoder(MonitorMessage)


class MessageLink:
    """One end of a connection. Any thread may `send`, which never waits and never fails."""

    def __init__(self, connection: Connection) -> None:
        connection.sock.setblocking(False)
        self.sock = connection.sock
        self._connection = connection
        self._lock = threading.RLock()

    @classmethod
    def local(cls, sock: socket.socket, *, is_upper_end: bool) -> "MessageLink":
        """Over a Unix socket. That needs no key, because the kernel has said who is at the other end."""
        return cls(Connection(sock, b"", accepted=is_upper_end))

    @property
    def is_closed(self) -> bool:
        return self.sock.fileno() < 0

    def send(self, message: MonitorMessage) -> None:
        with self._lock:
            self._connection.post(msgspec.msgpack.encode(message))

    def flush(self) -> None:
        with self._lock:
            self._connection.flush()

    def receive(self) -> list[MonitorMessage]:
        """The messages that are now whole. Raises OSError at the end of the stream."""
        try:
            return [_decoder.decode(body) for body in self._connection.read()]
        except BlockingIOError:
            return []


class LinkLoop:
    """Waits for any number of sockets, in the one thread that calls `step`."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._links: set[MessageLink] = set()
        self._flushed_at = 0.0

    def watch(self, sock: socket.socket, on_readable: Callable[[], object]) -> None:
        self._selector.register(sock, selectors.EVENT_READ, on_readable)

    def unwatch(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    def serve(
        self, link: MessageLink, on_message: Callable[[MonitorMessage], object], on_end: Callable[[], object]
    ) -> None:
        """Hand on the link's messages until it ends, and then close it."""

        def read() -> None:
            try:
                messages = link.receive()
            except OSError as error:
                note_swallowed(error)
                self.unwatch(link.sock)
                self._links.remove(link)
                link.sock.close()
                on_end()
                return
            for message in messages:
                on_message(message)

        self._links.add(link)
        self.watch(link.sock, read)

    def step(self, longest: float) -> None:
        for key, _ in self._selector.select(longest):
            key.data()
        now = time.monotonic()
        if now - self._flushed_at >= _FLUSH_EVERY:
            self._flushed_at = now
            for link in self._links:
                link.flush()
