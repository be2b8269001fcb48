"""Lets one process say that it is building something, and lets the others wait until it ends or dies.

A claim is a file that names a listening socket. Waiters sit in that socket's backlog, so the builder's kernel
vouches for it with no help from its threads. A claim only saves work: two builders would still be correct.
"""

import contextlib
import json
import os
import secrets
import select
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._control import judge, net
from .._control.boards import Entry, parse
from .._errors import warn
from .visibility import exists

_LARGEST_OUTCOME = 1 << 20


def last_claim(office: Path, dead: set[str]) -> tuple[Path, Entry | None]:
    """The first claim that is not known to be dead, or the place where it would go.

    A dead claim is never removed. Its successor has a name made from it, so only one process can take over.
    """
    place = office / "claim"
    while (entry := _read(place)) and entry.token in dead:
        place = office / f"claim-after-{entry.token}"
    return place, entry


def _read(place: Path) -> Entry | None:
    deadline = time.monotonic() + net.lost_after()
    while exists(place):
        with contextlib.suppress(FileNotFoundError):
            if (entries := parse(place.read_bytes())) and entries[0].token.isalnum():
                return entries[0]
        if time.monotonic() > deadline:  # its maker died before it had written it
            return Entry([], 0, f"{len(place.name)}{place.name[-32:]}".replace("-", ""))
        time.sleep(0.02)
    return None


class Claim:
    """This process's own claim. Raises FileExistsError if another process was quicker."""

    def __init__(self, place: Path) -> None:
        self.place, self.token = place, secrets.token_hex(16)
        self._listener = net.listen(local=False)
        try:
            entry = json.dumps(Entry(net.whereabouts(), self._listener.getsockname()[1], self.token))
            with open(place, "xb", buffering=0) as file:
                try:
                    file.write(entry.encode())
                except OSError:
                    os.unlink(place)
                    raise
        except BaseException:
            self._listener.close()
            raise

    def release(self, outcome: dict[str, Any]) -> None:
        """Tell the waiters. The outcome is JSON, because they may belong to another user's job."""
        message = json.dumps({**outcome, "token": self.token}).encode()
        with self._listener, contextlib.suppress(OSError):
            self._listener.setblocking(False)
            while True:
                with self._listener.accept()[0] as waiter, contextlib.suppress(OSError):
                    waiter.settimeout(1)
                    if waiter.recv(64).strip() == self.token.encode():
                        waiter.sendall(message)


def wait_for(entry: Entry, what: Path, is_over: Callable[[], bool]) -> dict[str, Any]:
    """The builder's outcome, or `{"dead": certain}`, or nothing if `is_over()` says that waiting is pointless."""
    sock, certain = _reach(entry, is_over)
    if sock is None:
        return {"dead": certain}
    start, patience, data = time.monotonic(), judge.FIRST_NOTICE, b""
    with sock:
        try:
            net.keep_alive(sock, idle_only=True)
            sock.sendall(entry.token.encode() + b"\n")
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            while len(data) < _LARGEST_OUTCOME:
                if poll.poll(2000):
                    if not (more := sock.recv(65536)):
                        break
                    data += more
                elif is_over() and not poll.poll(2000):
                    return {}
                elif (waited := time.monotonic() - start) > patience:
                    patience = 2 * waited
                    warn(f"has waited {waited:.0f} s for a process on {entry.names[0]} to build {what}.")
        except OSError as error:
            return {"dead": isinstance(error, ConnectionError)}
    with contextlib.suppress(ValueError, AttributeError):
        if (outcome := json.loads(data)).get("token") == entry.token:
            return dict(outcome)
    return {"dead": True}


def _reach(entry: Entry, is_over: Callable[[], bool]) -> tuple[socket.socket | None, bool]:
    """A connection to the builder; or none, and whether that is because nothing listens there."""
    deadline = time.monotonic() + net.lost_after()
    while entry.names:
        refused = False
        for index, host in enumerate(net.routes(entry.names)):
            try:
                return net.connect(host, entry.port, min(2, net.lost_after())), False
            except ConnectionRefusedError:
                # One of its addresses may be ours as well, as a container bridge's is.
                refused |= index == 0 or host not in net.interfaces()
            except (OSError, UnicodeError):
                pass
        if refused or time.monotonic() > deadline or is_over():
            return None, refused
        time.sleep(0.2)
    return None, False
