"""A `ClusterScheduler` for machines that are reached by ssh. It has no job of its own, so nothing is requeued."""

import os
import re
import socket
from collections.abc import Callable, Sequence

from ..._base import sockets
from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.variables import Env, number, text
from ..._placement.detect import may_spread
from ..jobs import OwnJob
from ..protocols import Allocation, Holdings, Queue
from . import node_files
from .allocation import NODE, NODE_NUMBER, SshAllocation, is_this_machine

MOST_HOSTS = 1024  # There is an ssh for each.
_SSH_PORT = 22


def is_here(env: Env) -> bool:
    """Whether ssh has started this process for us, or it is in a job that lists its hosts."""
    return bool(text(env, NODE) or node_files.source(env))


def check_hosts(hosts: Sequence[str]) -> None:
    if len(hosts) > MOST_HOSTS:
        raise BadValue(f"That is {len(hosts):,} hosts, and the limit over ssh is {MOST_HOSTS:,}. Use fewer.")
    for index, host in enumerate(hosts):
        # ssh's configuration may put the name into a shell command, as ProxyCommand's %h.
        if not re.fullmatch(r"[\w.:][\w.:@%+=/-]{0,254}", host):
            raise BadValue(
                f"{host[:80]!r} is no name of a host. Give a name, an address or user@name, and put any options of "
                "ssh in ~/.ssh/config."
            )
        if host in hosts[:index]:
            raise BadValue(
                f"{host} is named twice. Name each host once: -n, per_node= or workers_per_node= says how many "
                "processes it gets."
            )


class SshScheduler:
    def __init__(self, queue: Callable[[str], Queue]) -> None:
        """Jobs can be submitted from these machines as from any other, to `queue`."""
        self._queue = queue

    def own_job(self, env: Env) -> OwnJob | None:
        return None

    def allocation(self, env: Env) -> Allocation | None:
        if text(env, NODE) or not may_spread(env):
            return None
        slots = node_files.slots(env)
        check_hosts(list(slots))
        return SshAllocation(list(slots), list(slots.values()), is_a_job=True) if slots else None

    def queue(self, cluster: str) -> Queue:
        return self._queue(cluster)

    def given_hosts(self, env: Env) -> list[str]:
        with swallow(BadValue):  # Only the job's first host may have the file.
            return list(node_files.slots(env))
        return []

    def node_name(self, env: Env) -> str | None:
        return text(env, NODE) or next(filter(is_this_machine, self.given_hosts(env)), None)

    def node_number(self, env: Env) -> int:
        return number(env, NODE_NUMBER) or 0

    def address(self, host: str) -> str:
        """Our own name may be an alias that only the caller's ssh knows."""
        return _own_address() if host == text(os.environ, NODE) else host

    def daemon_port(self) -> int:
        return _SSH_PORT

    def tasks_behind(self, program: str, env: Env) -> list[int] | None:
        return None

    def unused_tasks(self, env: Env) -> str | None:
        hosts = [] if text(env, NODE, "NODEWISE_TASK", "NODEWISE_LAUNCHER") else self.given_hosts(env)
        if len(hosts) <= 1:
            return None
        return (
            f"this job has {len(hosts)} nodes, but this script runs as one process, so the other {len(hosts) - 1} "
            "are unused. Start it with `nodewise run` to use them."
        )

    def holdings(self, env: Env) -> Holdings:
        with swallow(BadValue):
            return Holdings(node_files.slots(env), [], False)
        return Holdings({}, [], False)

    def held_gpus(self, env: Env) -> dict[str, int]:
        return {}

    def withholds_gpus(self, env: Env) -> bool:
        return False


def _own_address() -> str:
    """The one that ssh came in by, unless that was a tunnel. Debian gives a machine's own name a loopback address."""
    candidates = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    candidates += sockets.whereabouts()[1:]
    others = [address for address in candidates if not sockets.is_loopback(address)]
    if others and others[0] not in os.environ.get("SSH_CONNECTION", "").split():
        with swallow(OSError):
            named = socket.gethostbyname(socket.gethostname())
            if named in others:
                return named
    return others[0] if others else sockets.LOOPBACK
