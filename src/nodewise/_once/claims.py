"""Lets one process say that it is building something, and lets the others wait until it ends or dies.

A claim is a file that names a listening port. Waiters sit in that port's backlogs, so the builder's kernel
vouches for it with no help from its threads. It is locked too, for waiters in another network, such as a container's.
A claim only saves work: two builders would still be correct.
"""

import enum
import json
import os
import secrets
import select
import socket
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._base import sockets
from .._base.debug import note_swallowed, swallow
from .._base.files import exists
from .._base.presence import Presence, is_present
from .._base.remote_errors import RemoteError
from .._base.sockets import Endpoint
from .._base.text import warn
from .._base.waiting import Notices, polling

_LARGEST_CLAIM = _LARGEST_OUTCOME = 1 << 20


class BuildOutcome(enum.Enum):
    """What a waiter learns of a builder that has not raised."""

    BUILT = enum.auto()
    LOOK_AGAIN = enum.auto()
    DEAD = enum.auto()  # Its kernel says so.
    SILENT = enum.auto()  # Its node does not answer, so it may yet be alive behind a firewall.


def last_claim(folder: Path, dead: set[str]) -> tuple[Path, Endpoint | None]:
    """The first claim that is not known to be dead, or the place where it would go.

    A dead claim is never removed. Its successor has a name made from it, so only one process can take over.
    """
    place = folder / "claim"
    entry = _read(place, dead)
    while entry and entry.token in dead:
        place = folder / f"claim-after-{entry.token}"
        entry = _read(place, dead)
    return place, entry


def _read(place: Path, dead: set[str]) -> Endpoint | None:
    # This stands for a claim whose maker died before it had written it. Every reader must give it the same token.
    unwritten = Endpoint([], 0, f"{len(place.name)}{place.name[-32:]}".replace("-", ""))
    for _ in polling(sockets.lost_after(), 0.02):
        if not exists(place):
            return None
        with swallow(FileNotFoundError, PermissionError), open(place, "rb") as file:
            entry = Endpoint.parse(file.read(_LARGEST_CLAIM))
            if entry and entry.token.isalnum():
                return entry
        if unwritten.token in dead:  # It has had its time already.
            break
    return unwritten


class BuildClaim:
    """This process's own claim. Raises FileExistsError if another process was quicker."""

    def __init__(self, place: Path) -> None:
        self.place = place
        self.token = secrets.token_hex(16)
        self._listeners = sockets.listen_widely()
        try:
            entry = json.dumps(
                Endpoint(sockets.whereabouts(), self._listeners[0].getsockname()[1], self.token)
            )
            with open(place, "xb", buffering=0) as file:
                with swallow(OSError):
                    _let_writers_read(place)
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

    def release(self, outcome: BuildOutcome | RemoteError) -> None:
        """Tell the waiters. The outcome goes as JSON, because they may belong to another user's job."""
        facts: dict[str, Any] = {"token": self.token}
        if isinstance(outcome, RemoteError):
            facts["error"] = outcome.as_json()
        elif outcome is BuildOutcome.BUILT:
            facts["built"] = True
        message = json.dumps(facts).encode()
        for listener in self._listeners:
            with swallow(OSError):  # The loop ends with this when no waiter is left.
                listener.setblocking(False)
                while True:
                    with listener.accept()[0] as waiter, swallow(OSError):
                        waiter.settimeout(1)
                        if waiter.recv(64).strip() == self.token.encode():
                            waiter.sendall(message)
            listener.close()


def _let_writers_read(file: Path) -> None:
    """Whoever may write in the claim's folder must be able to wait for us."""
    folder_mode = file.parent.stat().st_mode
    mode = file.stat().st_mode
    if folder_mode & stat.S_IWGRP:
        mode |= stat.S_IRGRP
    if folder_mode & stat.S_IWOTH:
        mode |= stat.S_IROTH
    file.chmod(mode)


def wait_for(
    place: Path, entry: Endpoint, what: Path, is_over: Callable[[], bool]
) -> BuildOutcome | RemoteError:
    """Wait until the builder of `what` ends or dies, or until `is_over()`."""
    outcome = _listen_to(entry, what, is_over)
    # A refusal may come from another container or machine of the builder's name. Silence is not doubted in this
    # way, because a lock can outlast a node that has lost its power.
    if outcome is not BuildOutcome.DEAD or not is_present(place):
        return outcome
    notices = Notices()
    for waited in polling(pause=0.05, longest=1):
        if is_over() or not is_present(place):
            break
        if notices.is_due(waited):
            _tell_of_wait(waited, entry, what)
    return BuildOutcome.LOOK_AGAIN


def _listen_to(entry: Endpoint, what: Path, is_over: Callable[[], bool]) -> BuildOutcome | RemoteError:
    def check() -> None:
        if is_over():
            raise InterruptedError

    try:
        sock = sockets.reach(entry.places(), check)
    except InterruptedError:
        return BuildOutcome.LOOK_AGAIN
    except OSError as error:
        note_swallowed(error)
        return BuildOutcome.DEAD if isinstance(error, ConnectionRefusedError) else BuildOutcome.SILENT
    try:
        with sock:
            data = _receive(sock, entry, what, is_over)
    except OSError as error:
        note_swallowed(error)
        return BuildOutcome.DEAD if isinstance(error, ConnectionError) else BuildOutcome.SILENT
    if data is None:
        return BuildOutcome.LOOK_AGAIN
    return _understand(data, entry.token)


def _receive(sock: socket.socket, entry: Endpoint, what: Path, is_over: Callable[[], bool]) -> bytes | None:
    """All that the builder says, or None once `is_over()`."""
    sockets.keep_alive(sock, idle_only=True)
    sock.sendall(entry.token.encode() + b"\n")
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    start = time.monotonic()
    notices = Notices()
    data = b""
    while len(data) < _LARGEST_OUTCOME:
        if poll.poll(2000):
            more = sock.recv(65536)
            if not more:
                break
            data += more
            continue
        # A builder removes its claim just before it speaks, so its words get a moment to arrive.
        if is_over() and not poll.poll(2000):
            return None
        waited = time.monotonic() - start
        if notices.is_due(waited):
            _tell_of_wait(waited, entry, what)
    return data


def _understand(data: bytes, token: str) -> BuildOutcome | RemoteError:
    facts = None
    with swallow(ValueError):
        facts = json.loads(data)
    if not isinstance(facts, dict) or facts.get("token") != token:  # A later process has the builder's port.
        return BuildOutcome.DEAD
    if "error" in facts:
        return RemoteError.from_json(facts["error"])
    return BuildOutcome.BUILT if "built" in facts else BuildOutcome.LOOK_AGAIN


def _tell_of_wait(waited: float, entry: Endpoint, what: Path) -> None:
    warn(f"has waited {waited:.0f} s for a process on {entry.names[0]} to build {what}.")
