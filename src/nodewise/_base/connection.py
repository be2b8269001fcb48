"""Signed connections: the one handshake, and ordered streams of messages.

The listener speaks first, with a digest of its name, so a caller tells nothing to a stranger on the port. Both
sides then prove that they hold the secret, before anything else is read.
"""

import errno
import functools
import hashlib
import hmac
import math
import os
import secrets
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from . import sockets
from .debug import note_swallowed, swallow
from .errors import shortage
from .text import warn

T = TypeVar("T")
Check = Callable[[], object] | None  # called during a wait, which it may end by raising

_HEADER = struct.Struct("!Q32s")  # a message's size and signature
_MORE = 1 << 63  # added to the size of each piece of a long message but the last
_PIECE = 1 << 20
_MAGIC = b"nodewise control 2\n"
_NONCE = _DIGEST = 16  # bytes
_PROOF = 32
_NO_JOB = bytes(_DIGEST)
_MOST_OPEN = 64  # connections, which bounds a listener's open files when all ranks come at once
_TIME_TO_PROVE = 2.0  # after this, a connection with no proof is dropped if the listener is full


class Forged(ConnectionError):
    """A message was not signed with this job's key."""


class Service(NamedTuple):
    """What a listener answers to."""

    name: str
    secret: bytes
    job: str = ""  # if both sides know their job's id, it must be the same

    def banner(self) -> bytes:
        return _MAGIC + _digest(self.name) + _digest(self.job)

    def key(self, nonces: bytes) -> bytes:
        return hmac.digest(self.secret + b" " + os.fsencode(self.name), nonces, "sha256")


def _digest(text: str) -> bytes:
    if not text:
        return _NO_JOB
    return hashlib.sha256(b"label " + os.fsencode(text)).digest()[:_DIGEST]


def _proof(key: bytes, side: bytes) -> bytes:
    return hmac.digest(key, b"proof of the " + side, "sha256")


def read_banner(sock: socket.socket, service: Service, check: Check = None) -> bytes | None:
    """The listener's challenge, if it is this service's."""
    expected = _MAGIC + _digest(service.name)
    if _read(sock, len(expected), check) != expected:
        return None
    job = _read(sock, _DIGEST, check)
    challenge = bytes(_read(sock, _NONCE, check))
    if service.job and job not in (_NO_JOB, _digest(service.job)):
        return None
    return challenge


def authenticate(
    sock: socket.socket, service: Service, challenge: bytes, check: Check = None
) -> "Connection":
    """Raises `Forged` if the secrets differ."""
    nonce = secrets.token_bytes(_NONCE)
    key = service.key(challenge + nonce)
    sock.sendall(nonce + _proof(key, b"caller"))
    if not hmac.compare_digest(_read(sock, _PROOF, check), _proof(key, b"listener")):
        raise Forged
    return Connection(sock, key, accepted=False)


def _read(sock: socket.socket, size: int, check: Check = None) -> bytearray:
    """With `check`, the socket's timeout ends nothing. It only says how often to call that, which may raise."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if check:
            check()
        try:
            count = sock.recv_into(rest)
        except TimeoutError as error:
            if error.errno or not check:  # only the kernel's own verdict has a number
                raise
            continue
        if not count:
            raise ConnectionResetError(errno.ECONNRESET, "it ended the stream early")
        rest = rest[count:]
    return data


class Server:
    """Calls `serve`, in a thread, for each caller that proves the secret. `serve` returns True to keep the socket.

    `on_shortage` is told, once, if callers must wait because this process has no file or thread left.
    `on_refusal` is told the address of each caller that has another secret.
    """

    def __init__(
        self,
        listener: socket.socket,
        service: Service,
        serve: Callable[["Connection"], bool],
        on_shortage: Callable[[str], object] = lambda problem: warn(f"this process {problem}"),
        on_refusal: Callable[[str], object] = lambda address: None,
    ) -> None:
        self._listener = listener
        self._service = service
        self._serve = serve
        self._on_shortage: Callable[[str], object] | None = on_shortage
        self._on_refusal = on_refusal
        self._open: dict[socket.socket, float] = {}  # with the time by which each must have proved the secret
        self._places = threading.Semaphore(_MOST_OPEN)
        self._closed = False
        threading.Thread(target=self._accept, name="nodewise-server", daemon=True).start()

    def close(self, *, hang_up: bool = False) -> None:
        """Take no more callers. With `hang_up`, also end those that are being served."""
        self._closed = True
        _shut(self._listener)  # wakes the thread
        self._listener.close()
        for sock, deadline in list(self._open.items()):
            if hang_up or deadline < math.inf:
                _shut(sock)

    def _accept(self) -> None:
        while not self._closed:
            if not self._places.acquire(timeout=0.05):
                self._drop_silent()
                continue
            sock = self._patiently(lambda: sockets.private(self._listener.accept()[0]))
            if sock:
                self._patiently(functools.partial(self._begin, sock))
            else:
                self._places.release()

    def _begin(self, sock: socket.socket) -> None:
        self._open[sock] = time.monotonic() + _TIME_TO_PROVE
        try:
            threading.Thread(target=self._attend, args=[sock], daemon=True).start()
        except RuntimeError:
            del self._open[sock]
            raise

    def _patiently(self, action: Callable[[], T]) -> T | None:
        """Outlasts a lack of files or threads, which the connections that are open may well end."""
        while not self._closed:
            are_others_open = bool(self._open)
            try:
                return action()
            except (OSError, RuntimeError) as error:
                note_swallowed(error)
                problem = shortage(error)
                if not problem:
                    break  # The caller has gone, or the interpreter is ending.
                if not are_others_open and self._on_shortage:
                    self._on_shortage(problem)
                    self._on_shortage = None
                self._drop_silent()
                time.sleep(0.05)
        return None

    def _drop_silent(self) -> None:
        """Silent strangers must not keep the job's ranks out."""
        for sock, deadline in list(self._open.items()):
            if deadline < time.monotonic():
                _shut(sock)

    def _attend(self, sock: socket.socket) -> None:
        kept = False
        service = self._service
        challenge = secrets.token_bytes(_NONCE)
        try:
            with swallow(OSError):
                sock.sendall(service.banner() + challenge)
                key = service.key(challenge + _read(sock, _NONCE))
                if not hmac.compare_digest(_read(sock, _PROOF), _proof(key, b"caller")):
                    self._on_refusal(sockets.plain(sock.getpeername()[0]))
                    sock.sendall(bytes(_PROOF))  # From this it learns only that the secrets differ.
                    return
                self._open[sock] = math.inf
                sock.sendall(_proof(key, b"listener"))
                kept = self._serve(Connection(sock, key, accepted=True))
        finally:
            del self._open[sock]
            self._places.release()
            if not kept:
                sock.close()


def _shut(sock: socket.socket) -> None:
    with swallow(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Connection:
    """Signs what it sends and verifies what it receives, before anything reads it.

    `send` and `receive` are for a blocking socket. `post`, `flush` and `read` are for a non-blocking one.
    """

    def __init__(self, sock: socket.socket, key: bytes, *, accepted: bool) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets.keep_alive(sock)
        self.sock = sock
        self.outbox: deque[memoryview] = deque()  # what is signed and not yet sent
        self._unsigned: deque[tuple[memoryview, int]] = deque()
        self._inbox = bytearray()  # what is received and not yet verified
        self._message = bytearray()  # the verified pieces of a long message
        self._sending = _Signer(key, accepted)
        self._receiving = _Signer(key, not accepted)

    def send(self, body: bytes | memoryview) -> None:
        for part in self._framed(body):
            self.sock.sendall(part)

    def receive(self, most: int = 65536, check: Check = None) -> bytearray:
        """Wait for one message of at most this size, and read nothing beyond it."""
        size, signature = _HEADER.unpack(_read(self.sock, _HEADER.size, check))
        if size > most:
            raise Forged
        return self._verified(_read(self.sock, size, check), signature, 0)

    def post(self, *parts: bytes | memoryview) -> None:
        """Queue one message. Large parts are not copied, so any number of connections can share them."""
        pieces = [memoryview(part)[at : at + _PIECE] for part in parts for at in range(0, len(part), _PIECE)]
        self._unsigned.extend((piece, _MORE) for piece in pieces[:-1])
        self._unsigned.append((pieces[-1], 0))
        self.flush()

    def flush(self) -> None:
        """Send for a moment, so that other connections get their turn. `outbox` is empty once all has gone."""
        sent = 0
        try:
            while self.outbox or self._unsigned:
                if not self.outbox:
                    self.outbox.extend(map(memoryview, self._framed(*self._unsigned.popleft())))
                if sent >= _PIECE:
                    return
                count = self.sock.send(self.outbox[0])
                sent += count
                rest = self.outbox.popleft()[count:]
                if rest:
                    self.outbox.appendleft(rest)
        except BlockingIOError:
            return  # The socket is full, so the rest waits for the next call.
        except OSError as error:
            note_swallowed(error)
            # The peer is gone, but its last words may still be unread. Reading will find the end.
            self.outbox.clear()
            self._unsigned.clear()

    def read(self) -> list[bytearray]:
        """The messages that are now whole. Raises OSError at the end of the stream."""
        data = self.sock.recv(1 << 17)
        if not data:
            raise ConnectionResetError
        self._inbox += data
        messages = []
        while len(self._inbox) >= _HEADER.size:
            size, signature = _HEADER.unpack_from(self._inbox)
            end = _HEADER.size + size % _MORE
            if len(self._inbox) < end:
                break
            self._message += self._verified(self._inbox[_HEADER.size : end], signature, size & _MORE)
            del self._inbox[:end]
            if size < _MORE:
                messages.append(self._message)
                self._message = bytearray()
        return messages

    def _framed(self, body: bytes | memoryview, more: int = 0) -> list[bytes | memoryview]:
        header = _HEADER.pack(len(body) + more, self._sending.sign(body, more))
        if len(body) < 65536:  # Copying it costs less than a second packet.
            return [header + body]
        return [header, body]

    def _verified(self, body: bytearray, signature: bytes, more: int) -> bytearray:
        if not hmac.compare_digest(signature, self._receiving.sign(body, more)):
            raise Forged
        return body


class _Signer:
    """Signatures cover the direction and the count, so that no message can be replayed or reflected."""

    def __init__(self, key: bytes, direction: bool) -> None:
        self._start = hmac.new(key, bytes([direction]), "sha256")
        self._count = 0

    def sign(self, body: bytes | bytearray | memoryview, more: int) -> bytes:
        self._count += 1
        mac = self._start.copy()
        mac.update((self._count + more).to_bytes(8))
        mac.update(body)
        return mac.digest()
