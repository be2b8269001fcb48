"""The handshake by which a rank enters its job's tree.

The listener speaks first, with digests of the job's name, so a rank tells nothing to a stranger on the port.
Nothing is unpickled here, and both sides prove that they hold the key before anything else is read.
"""

import contextlib
import hashlib
import hmac
import json
import os
import secrets
import socket
import threading
from typing import Any

from .._errors import NodewiseError
from .._placement.variables import seconds
from . import net
from .link import Forged, Link
from .meeting import Meeting
from .tree import Failure, Tree

FAN_OUT = 32  # children per rank: two levels hold 1,057 ranks, with 66 sockets each at most

_MAGIC = b"nodewise control 1\n"
_NO_JOB = bytes(16)


def connect_timeout() -> float:
    return seconds("NODEWISE_CONNECT_TIMEOUT", 600)


def _digest(text: str) -> bytes:
    return hashlib.sha256(b"label " + os.fsencode(text)).digest()[:16] if text else _NO_JOB


def _key(name: str, nonces: bytes) -> bytes:
    return hmac.digest(os.fsencode(f"{os.environ.get('NODEWISE_SECRET', '')} {name}"), nonces, "sha256")


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


def knock(host: str, port: int, name: str, job: str, patience: float) -> tuple[socket.socket, bytes] | None:
    """A connection and its challenge, if a door of this job is there."""
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(net.connect(host, port, patience))
        if _read(sock, len(_MAGIC) + 16) != _MAGIC + _digest(name):
            return None
        their_job, challenge = _read(sock, 16), _read(sock, 16)
        if job and their_job not in (_NO_JOB, _digest(job)):
            return None
        stack.pop_all()
        return sock, challenge


def enter(
    sock: socket.socket, challenge: bytes, name: str, hello: dict[str, Any]
) -> tuple[Link, dict[str, Any]]:
    """Say hello on a connection from `knock`, and get the answer."""
    nonce = secrets.token_bytes(16)
    try:
        sock.settimeout(connect_timeout())
        link = Link(sock, _key(name, challenge + nonce), accepted=False)
        sock.sendall(nonce)
        link.send(json.dumps(hello).encode())
        answer = json.loads(link.receive())
    except BaseException as error:
        sock.close()
        if isinstance(error, Forged):
            raise NodewiseError(
                "This rank found its job, but NODEWISE_SECRET differs between them. Set it to the same value on "
                "every rank."
            ) from None
        raise
    if "refused" in answer:
        link.close()
        raise NodewiseError(answer["refused"])
    return link, answer


class Door:
    """Admits ranks until it is closed. The root's sends all but the first few on to earlier arrivals."""

    def __init__(self, listener: socket.socket, tree: Tree, meeting: Meeting, name: str, size: int) -> None:
        self._listener, self._tree, self._meeting, self._name, self._size = (
            listener,
            tree,
            meeting,
            name,
            size,
        )
        self._hosts = {tree.rank: tree.host}
        self._doors: list[tuple[str, int]] = []  # of those who came, in order
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(64)  # bounds the open files when all ranks come at once
        self._closed = False
        threading.Thread(target=self._accept, name="nodewise-door", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._listener.close()

    def _accept(self) -> None:
        while self._slots.acquire() and not self._closed:
            try:
                sock = net.private(self._listener.accept()[0])
                threading.Thread(target=self._greet, args=(sock,), daemon=True).start()
            except OSError:
                self._slots.release()
            except RuntimeError:  # the interpreter is ending
                return

    def _greet(self, sock: socket.socket) -> None:
        kept = False
        try:
            challenge = secrets.token_bytes(16)
            sock.settimeout(60)
            sock.sendall(_MAGIC + _digest(self._name) + _digest(self._meeting.job) + challenge)
            link = Link(sock, _key(self._name, challenge + _read(sock, 16)), accepted=True)
            try:
                kept = self._admit(link, json.loads(link.receive()))
            except Forged:
                link.send(b"{}")  # it cannot verify this, and so learns that the secrets differ
        except OSError:
            pass
        finally:
            self._slots.release()
            if not kept:
                sock.close()

    def _admit(self, link: Link, hello: dict[str, Any]) -> bool:
        tree, answer = self._tree, {"rank": self._tree.rank, "host": self._tree.host}
        if hello.get("lifeline"):
            net.keep_alive(link.sock, idle_only=True)
            link.send(b"{}")
            tree.post(tree.attach_lifeline, hello["rank"], link.sock)
            return True
        if tree.parent is None:
            answer.update(self._place(hello, net.plain(link.sock.getpeername()[0])))
        if "refused" in answer or "go" in answer:
            link.send(json.dumps(answer).encode())
            return False
        link.rank, link.host = hello["rank"], hello["host"]
        # One action, so that the answer precedes every message, and the child is known before its lifeline.
        tree.post(tree.adopt, link, json.dumps(answer).encode())
        return True

    def _place(self, hello: dict[str, Any], address: str) -> dict[str, Any]:
        rank, host, problem = hello["rank"], hello["host"], None
        with self._lock:
            if hello["size"] != self._size:
                problem = (
                    f"Rank {rank} on {host} has a world size of {hello['size']}, but rank {self._tree.rank} on "
                    f"{self._tree.host} has {self._size}. Set WORLD_SIZE alike on all ranks."
                )
            elif rank in self._hosts:
                problem = (
                    f"Two processes say that they are rank {rank}, on {self._hosts[rank]} and on {host}. Give each "
                    "rank its own RANK, and each job its own MASTER_PORT or NODEWISE_RENDEZVOUS. A rank's child "
                    "process must make no collective call."
                )
            if problem:
                self._tree.post(self._tree.fail, Failure(problem))
                return {"refused": problem}
            self._hosts[rank] = host
            self._doors.append((address, hello["port"]))
            parent = (len(self._doors) - 1) // FAN_OUT
            return {"go": self._doors[parent - 1]} if parent else {}
