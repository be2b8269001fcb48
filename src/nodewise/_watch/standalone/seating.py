"""Which ranks share a monitor, and where they find it.

A monitor must be able to signal its ranks, and they must reach its socket. So it serves one machine, or one container
where ranks have their own. The lowest of its ranks starts it.
"""

import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from ..._base import sockets
from ..._base.debug import swallow

# Older kernels let no more callers wait for a listener. It also keeps a monitor within the usual limit on open files.
MOST_RANKS = 128

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid and gid


class Applicant(NamedTuple):
    """What each rank says of itself."""

    room: str  # Ranks with the same can share a monitor. It is empty for one that can share none.
    address: bytes  # of the socket that its monitor would listen on
    head: tuple[str, int] | None = None  # from rank 0: where the head would listen for other monitors


class Seat(NamedTuple):
    """What each rank is told."""

    first_rank: int  # that starts this rank's monitor
    address: bytes
    monitor: int  # its number among the job's, from 0
    monitors: int
    head: tuple[str, int] | None


ALONE = Seat(first_rank=0, address=b"", monitor=0, monitors=1, head=None)


def assign(applicants: list[Applicant | None]) -> list[Seat | None]:
    """A seat for each rank. If one cannot be watched then none is, because the others would be blamed for it."""
    willing = [one for one in applicants if one is not None]
    if len(willing) < len(applicants):
        return [None] * len(applicants)
    groups: list[list[int]] = []
    latest: dict[str, list[int]] = {}  # the group that is being filled, for each room
    for rank, applicant in enumerate(willing):
        group = latest.get(applicant.room)
        if group is None or not applicant.room or len(group) == MOST_RANKS:
            group = latest[applicant.room] = []
            groups.append(group)
        group.append(rank)
    seats: list[Seat | None] = [None] * len(applicants)
    for number, group in enumerate(groups):
        seat = Seat(group[0], willing[group[0]].address, number, len(groups), willing[0].head)
        for rank in group:
            seats[rank] = seat
    return seats


def own_room() -> str:
    """Empty where there is no /proc. Such systems have no abstract sockets either."""
    with swallow(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net", "user")]
        return " ".join([socket.gethostname(), boot, *spaces, str(os.geteuid())])
    return ""


def listen_for_ranks() -> socket.socket:
    """An abstract socket, which needs no file and cannot be reached from the network."""
    listener = sockets.private(socket.socket(socket.AF_UNIX))
    try:
        listener.bind("")  # The kernel chooses a name.
        listener.listen(MOST_RANKS)
    except OSError:
        listener.close()
        raise
    return listener


def check_peer(sock: socket.socket) -> None:
    """Any user may connect to an abstract socket, or take a free name. So both ends ask the kernel who is there."""
    answer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _pid, uid, _gid = _CREDENTIALS.unpack(answer)
    if uid != os.geteuid():
        raise PermissionError("another user is at the other end of the monitor's socket")
