"""Copies data files between filesystems, over connections of their own and a megabyte at a time.

A rank listens only while it has files to give. Each planned copy has a ticket, derived from the job's key
and good for one use, and the bytes are signed with a second secret that never travels.
"""

import contextlib
import errno
import hmac
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .._control import net
from .._errors import warn
from . import disk, plan
from .manifest import Damaged, Entry
from .team import StorageError, Team

_SECRET_BYTES = 32
_MAX_STRANGERS = 128  # connections that have shown no ticket yet
_POLL = 0.5
_CONNECT_TRY = 4.0

Held = list[dict[str, Entry]]  # for each rank, the files that it vouches for on its filesystem


class Pass(NamedTuple):
    ticket: bytes
    signing_key: bytes


def pass_for(key: bytes, nonce: bytes, pull: plan.Pull) -> Pass:
    secret = hmac.digest(key, b"checkpoint %b %d %b" % (nonce, pull.rank, pull.file.encode()), "sha512")
    return Pass(secret[:_SECRET_BYTES], secret[_SECRET_BYTES:])


def spread(team: Team, home: Path, held: Held, needed: Sequence[Collection[str]], copies: int) -> Held:
    """Collective: make the copies that `plan.transfers` asks for, and return who then holds what."""
    rounds = plan.transfers(team.leaders, held, needed, copies)
    if not rounds:
        return held
    pulls, entries = [pull for pulls in rounds for pull in pulls], plan.originals(held)
    session, doing = team.session, f"copy {home.name} between nodes"
    with contextlib.ExitStack() as stack:

        def offer() -> tuple[str, int, bytes] | None:
            nonce, local = secrets.token_bytes(16), net.is_loopback(session.address)
            files = {pass_for(session.key, nonce, p): home / p.file for p in pulls if p.source == team.rank}
            if not files:
                return None
            server = stack.enter_context(contextlib.closing(Server(files, local=local)))
            return net.LOOPBACK if local else session.address, server.port, nonce

        def take(pulls: list[plan.Pull]) -> None:
            for pull in (pull for pull in pulls if pull.rank == team.rank):
                address, port, nonce = offers[pull.source]
                entry, secret = entries[pull.file], pass_for(session.key, nonce, pull)
                source = f"{pull.file} from rank {pull.source} on {session.hosts[pull.source]}"
                disk.begin(home)
                with contextlib.closing(
                    fetch((address, port), secret, entry.size, source, session.check)
                ) as data:
                    disk.write(home / pull.file, data, entry)

        offers = team.step(doing, offer)
        try:
            for each in rounds:
                team.step(doing, partial(take, each))
        except StorageError:
            team.step(doing, lambda: None)  # if the stream broke because its sender died, raise that instead
            raise
    held = [{file: entry for file, entry in files.items() if entry == entries[file]} for files in held]
    for pull in pulls:
        held[pull.rank][pull.file] = entries[pull.file]
    return held


def fetch(
    place: tuple[str, int], secret: Pass, size: int, source: str, check: Callable[[], None]
) -> Generator[memoryview, None, None]:
    """A file's bytes. It ends without an error only if the peer signed them. `check` raises if a rank is lost."""
    signature, buffer = hmac.new(secret.signing_key, digestmod="sha256"), memoryview(bytearray(disk.PIECE))

    def receive(count: int) -> memoryview:
        rest = buffer[:count]
        while rest:
            check()
            try:
                received = sock.recv_into(rest)
            except TimeoutError as error:
                if error.errno:  # the kernel gave the peer up; our own time limit has no number
                    raise
                continue
            if not received:
                raise ConnectionResetError(errno.ECONNRESET, "it ended the stream early")
            rest = rest[received:]
        return buffer[:count]

    try:
        with _connect(place, check) as sock:
            net.keep_alive(sock)
            sock.sendall(secret.ticket)
            sock.settimeout(_POLL)
            for start in range(0, size, len(buffer)):
                piece = receive(min(size - start, len(buffer)))
                signature.update(piece)
                yield piece
            if not hmac.compare_digest(receive(signature.digest_size), signature.digest()):
                raise Damaged(f"Refused {source}: it is not signed with this job's key.")
    except OSError as error:
        raise StorageError(
            error.errno or errno.ETIMEDOUT,
            f"Cannot fetch {source} ({place[0]}, port {place[1]}): {error.strerror or error}. Look in that "
            "rank's log. If the nodes may not connect to each other, keep checkpoints on shared storage.",
        ) from error


def _connect(place: tuple[str, int], check: Callable[[], None]) -> socket.socket:
    """Outlasts a cut that is too short to count as a loss. One try would not: ARP gives up after 3 s."""
    deadline = time.monotonic() + net.lost_after() + _CONNECT_TRY
    while True:
        check()
        try:
            return net.connect(*place, _CONNECT_TRY)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL)


class Server:
    """Sends each file once, to whoever shows its ticket. A stranger gets no byte and holds no thread."""

    def __init__(self, files: Mapping[Pass, Path], *, local: bool) -> None:
        self._files = {secret.ticket: (secret.signing_key, path) for secret, path in files.items()}
        self._listener = net.listen(local=local)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._stop, self._stopped = map(net.private, socket.socketpair())
        self._strangers: dict[socket.socket, bytes] = {}  # oldest first, with what each has sent
        self._senders: list[tuple[socket.socket, threading.Thread]] = []
        self._selector = selectors.PollSelector()
        self._thread = threading.Thread(target=self._run, name="nodewise-peers", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.close()
        self._thread.join()
        for sock, thread in self._senders:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _run(self) -> None:
        with self._listener, self._stopped, self._selector:
            self._selector.register(self._listener, selectors.EVENT_READ)
            self._selector.register(self._stopped, selectors.EVENT_READ)
            try:
                while self._stopped not in (ready := [key.fileobj for key, _ in self._selector.select()]):
                    for sock in [sock for sock in self._strangers if sock in ready]:
                        self._hear(sock)
                    if self._listener in ready:
                        self._accept()
            finally:
                for sock in self._strangers:
                    sock.close()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            sock = net.private(self._listener.accept()[0])
            sock.setblocking(False)
            self._strangers[sock] = b""
            self._selector.register(sock, selectors.EVENT_READ)
        if len(self._strangers) > _MAX_STRANGERS:
            self._release(next(iter(self._strangers))).close()

    def _hear(self, sock: socket.socket) -> None:
        try:
            data = sock.recv(_SECRET_BYTES - len(self._strangers[sock]))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        ticket = self._strangers[sock] = self._strangers[sock] + data
        if offer := self._files.pop(ticket, None):
            thread = threading.Thread(target=_send, args=(self._release(sock), *offer), daemon=True)
            thread.start()
            self._senders.append((sock, thread))
        elif not data or len(ticket) == _SECRET_BYTES:
            self._release(sock).close()

    def _release(self, sock: socket.socket) -> socket.socket:
        del self._strangers[sock]
        self._selector.unregister(sock)
        return sock


def _send(sock: socket.socket, signing_key: bytes, path: Path) -> None:
    signature = hmac.new(signing_key, digestmod="sha256")
    try:
        with sock, disk.open_listed(path) as file:
            sock.setblocking(True)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for piece in disk.pieces_of(file):
                signature.update(piece)
                sock.sendall(piece)
            sock.sendall(signature.digest())
    except ConnectionError:
        pass  # the rank that asked has failed, and says why
    except OSError as error:
        warn(f"Cannot send {path} to another node: {error}")
