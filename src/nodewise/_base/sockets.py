"""Sockets whose silence the kernel watches, and that forked children do not keep open.

Everywhere, a node is lost when its kernel has not answered for `lost_after()`. That is noticed within `RECOVERY`.
"""

import enum
import ipaddress
import json
import math
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .debug import note_swallowed, swallow
from .variables import seconds, text
from .waiting import polling

LOOPBACK = "127.0.0.1"
# After a cut has ended, ARP and the next probe take this many seconds to show it.
RECOVERY = 2.5
_SHORTEST_TRY = 0.5  # seconds, which is enough for a round trip to another continent

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Answer(enum.IntEnum):
    """What a host does when it is asked for a connection. A higher value is a better sign of life."""

    SILENT = 0  # The host is off or cut off, or a firewall drops the request.
    REFUSED = 1  # Its kernel lives, and nothing listens on that port.
    ACCEPTED = 2  # Its kernel lives, and so does the listener, though that may be stopped or busy.


class Endpoint(NamedTuple):
    """Where a process listens. The token tells it from a later process on that port."""

    names: list[str]  # its `whereabouts()`
    port: int
    token: str

    @classmethod
    def parse(cls, data: bytes) -> "Endpoint | None":
        """From JSON. None if that is half written or damaged."""
        with swallow(ValueError, TypeError):
            names, port, token = json.loads(data)
            if names and isinstance(names, list) and isinstance(port, int) and 0 < port < 65536:
                return cls([str(name) for name in names], port, str(token))
        return None

    def places(self) -> list[tuple[str, int]]:
        """The addresses to try from this machine, for `reach`."""
        return [(host, self.port) for host in routes(self.names)]


def host_name() -> str:
    return text(os.environ, "NODEWISE_HOST") or socket.gethostname()


def connect_timeout() -> float:
    return seconds("NODEWISE_CONNECT_TIMEOUT", 600)


def lost_after() -> float:
    """How long a node may be silent before it counts as lost."""
    return seconds("NODEWISE_LOST_AFTER", 20)


def keep_alive(sock: socket.socket, *, idle_only: bool = False) -> None:
    """Make an idle connection fail once its peer's node has been silent for `lost_after()`.

    The peer's kernel answers the probes, so a process that is busy, stopped or holds the GIL stays alive.
    Probes pause while sent data awaits its answer. `idle_only` bounds that wait too. It is for connections that
    carry only a greeting: on others it would also fail a peer that is merely slow to read.
    """
    silence = lost_after()
    interval = min(math.ceil(silence / 120), 32767)  # Linux allows 127 probes, at most this far apart
    idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE")  # noqa: B009
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, idle, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, min(math.ceil(silence / interval) + 1, 127))
    if idle_only and hasattr(socket, "TCP_USER_TIMEOUT"):
        limit = min(math.ceil(1000 * (silence + 2 * interval)), 2**31 - 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)


def is_lost_with(lifeline: socket.socket) -> bool:
    """Wait until an idle connection ends. True if its node was lost, and False if either end closed it."""
    try:
        lifeline.settimeout(None)
        keep_alive(lifeline, idle_only=True)
        while lifeline.recv(4096):
            pass
    except OSError as error:
        return not isinstance(error, ConnectionError) and lifeline.fileno() >= 0
    return False


def unanswered_probes(lifeline: socket.socket) -> int:
    """How many keepalive probes in a row are still without an answer. Only Linux tells."""
    if not hasattr(socket, "TCP_INFO"):
        return 0
    return lifeline.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)[3]


def private(sock: socket.socket) -> socket.socket:
    """Close this socket in forked children, where it would hide our death from its peer."""
    _private.add(sock)
    return sock


def listen(port: int = 0, *, local: bool, reuse_port: bool = False) -> socket.socket:
    """Listen on loopback if `local`, else on every address."""
    both = not local and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    address = (LOOPBACK if local else "", port)
    sock = socket.create_server(
        address, family=family, dualstack_ipv6=both, backlog=65535, reuse_port=reuse_port
    )
    return private(sock)


def listen_widely() -> list[socket.socket]:
    """Listeners on one port of every address, whose backlogs together hold thousands of callers.

    One backlog holds only `somaxconn`, which is 128 on older systems. Linux deals callers out among them.
    """
    first = listen(local=False)
    listeners = [first]
    with swallow(OSError), open("/proc/sys/net/core/somaxconn") as limit:
        # Set only now, because with it the first could have been given a port that another process has.
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        for _ in range(min(63, 16384 // max(1, int(limit.read())))):
            listeners.append(listen(first.getsockname()[1], local=False, reuse_port=True))
    return listeners


def connect(host: str, port: int, timeout: float) -> socket.socket:
    return private(socket.create_connection((host, port), timeout))


def probe(host: str, port: int, timeout: float = 2.0) -> Answer:
    """Ask a host for one connection, and close it again. A name that leads nowhere counts as silent."""
    try:
        connect(host, port, timeout).close()
    except ConnectionRefusedError:
        return Answer.REFUSED
    except (OSError, UnicodeError) as error:
        note_swallowed(error)
        return Answer.SILENT
    return Answer.ACCEPTED


def reach(places: Sequence[tuple[str, int]], check: Callable[[], object] = lambda: None) -> socket.socket:
    """Connect to the first of one listener's addresses that answers. `check` may raise to end the wait.

    Raises ConnectionRefusedError if nothing listens there, and another OSError once its node counts as lost.
    """
    problem: OSError = TimeoutError("it has no address")
    if not places:
        raise problem
    for waited in polling(lost_after() + RECOVERY, 0.2):
        # The addresses share a round's time, or a node that has many would be given up much later.
        timeout = max((1 + min(waited, 1)) / len(places), _SHORTEST_TRY)
        for index, (host, port) in enumerate(places):
            check()
            try:
                return connect(host, port, timeout)
            except (OSError, UnicodeError) as error:
                if isinstance(problem, ConnectionRefusedError):
                    continue
                # One of its other addresses may be ours as well, as a container bridge's is. A refusal from
                # that address says nothing about the other machine.
                if index > 0 and host in interfaces():
                    continue
                problem = error if isinstance(error, OSError) else OSError(str(error))
        if isinstance(problem, ConnectionRefusedError):
            break
    raise problem


def plain(address: str) -> str:
    """An IPv4 address without the prefix that a dual-stack socket gives it."""
    return address.removeprefix("::ffff:")


def is_loopback(host: str) -> bool:
    with swallow(ValueError):
        return ipaddress.ip_address(plain(host)).is_loopback
    return host == "localhost"


def interfaces() -> dict[str, str]:
    """This machine's addresses, each with the name of its interface."""
    import psutil

    return {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    }


def whereabouts() -> list[str]:
    """This machine's name and then its addresses, for a process that may be on another machine."""
    addresses = map(ipaddress.ip_address, interfaces())
    return [socket.gethostname(), *(str(ip) for ip in addresses if not (ip.is_loopback or ip.is_link_local))]


def routes(names: list[str]) -> list[str]:
    """Where to try to reach the machine whose `whereabouts()` these are."""
    if names and names[0] == socket.gethostname():
        return [LOOPBACK, *names[1:]]
    return names


def _close_in_child() -> None:
    for sock in list(_private):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)
