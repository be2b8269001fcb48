"""One signed, ordered stream of messages between two ranks."""

import hmac
import socket
import struct
from collections import deque

from . import net

_HEADER = struct.Struct("!Q32s")


class Forged(ConnectionError):
    """A message was not signed with this job's key."""


class Link:
    """Signs what it sends and verifies what it receives, before anything reads it.

    Works on a blocking socket (`ask`, `receive`) and then on a non-blocking one (`flush`, `read`).
    """

    def __init__(self, sock: socket.socket, key: bytes, *, accepted: bool) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        net.keep_alive(sock)
        self.sock = sock
        # Keepalive pauses while sent data awaits its answer, so a second, idle connection does the watching.
        self.lifeline: socket.socket | None = None
        self.rank, self.host = -1, ""  # of the peer
        self.ranks: set[int] = set()  # all that are reached through a child
        self.outbox: deque[memoryview] = deque()
        self._inbox = bytearray()
        self._sending, self._receiving = _Signer(key, accepted), _Signer(key, not accepted)

    def send(self, body: bytes) -> None:
        header = _HEADER.pack(len(body), self._sending.sign(body))
        self.outbox.extend(map(memoryview, [header + body] if len(body) < 65536 else [header, body]))
        self.flush()

    def flush(self) -> None:
        try:
            while self.outbox:
                rest = self.outbox[0][self.sock.send(self.outbox[0]) :]
                if rest:
                    self.outbox[0] = rest
                else:
                    self.outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:
            # The peer is gone, but its last words may still be unread. Reading will find the end.
            self.outbox.clear()

    def read(self) -> list[bytearray]:
        """The messages that are now whole. Raises OSError at the end of the stream."""
        self._fill(1 << 17)
        return list(iter(self._take, None))

    def receive(self) -> bytearray:
        """Wait for one small message, and read nothing beyond it."""
        while (body := self._take()) is None:
            size = _HEADER.unpack_from(self._inbox)[0] if len(self._inbox) >= _HEADER.size else 0
            if size > 65536:
                raise Forged
            self._fill(_HEADER.size + size - len(self._inbox))
        return body

    def close(self) -> None:
        self.sock.close()
        if self.lifeline:
            self.lifeline.close()

    def _fill(self, most: int) -> None:
        data = self.sock.recv(most)
        if not data:
            raise ConnectionResetError
        self._inbox += data

    def _take(self) -> bytearray | None:
        if len(self._inbox) < _HEADER.size:
            return None
        size, signature = _HEADER.unpack_from(self._inbox)
        end = _HEADER.size + size
        if len(self._inbox) < end:
            return None
        body = self._inbox[_HEADER.size : end]
        del self._inbox[:end]
        if not hmac.compare_digest(signature, self._receiving.sign(body)):
            raise Forged
        return body


class _Signer:
    """Signatures cover the direction and the count, so that no message can be replayed or reflected."""

    def __init__(self, key: bytes, direction: bool) -> None:
        self._start = hmac.new(key, bytes([direction]), "sha256")
        self._count = 0

    def sign(self, body: bytes | bytearray) -> bytes:
        self._count += 1
        mac = self._start.copy()
        mac.update(self._count.to_bytes(8))
        mac.update(body)
        return mac.digest()
