"""Lets one process say that it is building something, and lets the others wait until it ends or dies.

A claim is a file that names a listening port. Waiters sit in that port's backlogs, so the builder's kernel
vouches for it with no help from its threads. It is locked too, for waiters in another network, such as a container's.
A claim only saves work: two builders would still be correct.
"""

import json
import os
import secrets
import select
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._base import sockets
from .._base.debug import swallow
from .._base.files import exists
from .._base.presence import Presence, is_present
from .._base.sockets import Endpoint
from .._base.text import warn
from .._base.waiting import Notices, polling

_LARGEST_CLAIM = _LARGEST_OUTCOME = 1 << 20


def last_claim(folder: Path, dead: set[str]) -> tuple[Path, Endpoint | None]:
    """The first claim that is not known to be dead, or the place where it would go.

    A dead claim is never removed. Its successor has a name made from it, so only one process can take over.
    """
    place = folder / "claim"
    while (entry := _read(place)) and entry.token in dead:
        place = folder / f"claim-after-{entry.token}"
    return place, entry


def _read(place: Path) -> Endpoint | None:
    for _ in polling(sockets.lost_after(), 0.02):
        if not exists(place):
            return None
        with swallow(FileNotFoundError, PermissionError), open(place, "rb") as file:
            if (entry := Endpoint.parse(file.read(_LARGEST_CLAIM))) and entry.token.isalnum():
                return entry
    # Its maker died before it had written it. Every reader must give it the same token.
    return Endpoint([], 0, f"{len(place.name)}{place.name[-32:]}".replace("-", ""))


class Claim:
    """This process's own claim. Raises FileExistsError if another process was quicker."""

    def __init__(self, place: Path) -> None:
        self.place, self.token = place, secrets.token_hex(16)
        self._listeners = sockets.listen_widely()
        try:
            entry = json.dumps(
                Endpoint(sockets.whereabouts(), self._listeners[0].getsockname()[1], self.token)
            )
            with open(place, "xb", buffering=0) as file:
                with swallow(OSError):  # whoever may write here must be able to wait for us
                    place.chmod(place.stat().st_mode | (place.parent.stat().st_mode & 0o022) << 1)
                self._presence = Presence(place)
                try:
                    file.write(entry.encode())
                except OSError:
                    self._presence.end()
                    os.unlink(place)
                    raise
        except BaseException:
            for listener in self._listeners:
                listener.close()
            raise

    def unlock(self) -> None:
        """Call this before the claim's file is removed. NFS would keep an open file, and so its folder."""
        self._presence.end()

    def release(self, outcome: dict[str, Any]) -> None:
        """Tell the waiters. The outcome is JSON, because they may belong to another user's job."""
        message = json.dumps({**outcome, "token": self.token}).encode()
        for listener in self._listeners:
            with swallow(OSError):
                listener.setblocking(False)
                while True:
                    with listener.accept()[0] as waiter, swallow(OSError):
                        waiter.settimeout(1)
                        if waiter.recv(64).strip() == self.token.encode():
                            waiter.sendall(message)
            listener.close()


def wait_for(place: Path, entry: Endpoint, what: Path, is_over: Callable[[], bool]) -> dict[str, Any]:
    """The builder's outcome, or `{"dead": certain}`, or nothing if the caller should look again."""
    outcome = _listen_to(entry, what, is_over)
    # A refusal may come from another container or machine of the builder's name. Silence is not doubted in this
    # way, because a lock can outlast a node that has lost its power.
    if not (outcome.get("dead") and is_present(place)):
        return outcome
    notices = Notices()
    for waited in polling(pause=0.05, longest=1):
        if is_over() or not is_present(place):
            break
        if notices.is_due(waited):
            warn(f"has waited {waited:.0f} s for a process on {entry.names[0]} to build {what}.")
    return {}


def _listen_to(entry: Endpoint, what: Path, is_over: Callable[[], bool]) -> dict[str, Any]:
    def check() -> None:
        if is_over():
            raise InterruptedError

    try:
        sock = sockets.reach([(host, entry.port) for host in sockets.routes(entry.names)], check)
    except InterruptedError:
        return {}
    except OSError as error:
        return {"dead": isinstance(error, ConnectionRefusedError)}
    start, notices, data = time.monotonic(), Notices(), b""
    with sock:
        try:
            sockets.keep_alive(sock, idle_only=True)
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
                elif notices.is_due(waited := time.monotonic() - start):
                    warn(f"has waited {waited:.0f} s for a process on {entry.names[0]} to build {what}.")
        except OSError as error:
            return {"dead": isinstance(error, ConnectionError)}
    with swallow(ValueError, AttributeError):
        if (outcome := json.loads(data)).get("token") == entry.token:
            return dict(outcome)
    return {"dead": True}
