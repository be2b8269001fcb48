"""Lets ranks into the tree, and gives each its place there."""

import json
import socket
import threading
from typing import Any

from ..._base import sockets
from ..._base.connection import Connection, Server, Service
from ..._base.text import warn
from ..protocol.messages import JobFailure
from ..protocol.tree import Neighbour, Tree
from .secret import REMEDY

PROTOCOL = 3  # of the messages in the tree. A greeting that names none is of an earlier one.
FAN_OUT = 32  # children per rank: two levels hold 1,057 ranks, with 66 sockets each at most
# After a refusal, this many seconds pass before the start fails, so that ranks which come later learn why too.
_AFTER_A_REFUSAL = 10.0


class Admission:
    """Admits ranks until it is closed. The root's sends all but the first few on to earlier arrivals.

    `has_unique_name` says that no other job has the service's name. A caller with another secret is then one
    of this job's ranks, and waiting for it would leave the allocation idle.
    """

    def __init__(
        self, listener: socket.socket, tree: Tree, service: Service, size: int, *, has_unique_name: bool
    ) -> None:
        self._tree = tree
        self._size = size
        self._has_unique_name = has_unique_name
        self._hosts = {tree.rank: tree.host}
        self._relays: list[tuple[str, int]] = []  # where those who came listen, in order
        self._lock = threading.Lock()
        self._has_refused = False
        self._closed = threading.Event()
        self._server = Server(listener, service, self._admit, self._give_up, self._on_refusal)

    def close(self) -> None:
        self._closed.set()
        self._server.close()

    def _give_up(self, problem: str) -> None:
        tree = self._tree
        tree.post(
            tree.fail, JobFailure(f"The job cannot start, because rank {tree.rank} on {tree.host} {problem}")
        )

    def _on_refusal(self, address: str) -> None:
        with self._lock:
            if self._has_refused:
                return
            self._has_refused = True
        problem = f"refused a process at {address}, which has another secret. {REMEDY}"
        warn(f"rank {self._tree.rank} on {self._tree.host} {problem}")
        if self._has_unique_name:
            threading.Thread(target=self._give_up_unless_started, args=[problem], daemon=True).start()

    def _give_up_unless_started(self, problem: str) -> None:
        if not self._closed.wait(_AFTER_A_REFUSAL):
            self._give_up(problem)

    def _admit(self, connection: Connection) -> bool:
        tree = self._tree
        hello = json.loads(connection.receive())
        answer = {"rank": tree.rank, "host": tree.host, "protocol": PROTOCOL}
        if hello.get("lifeline"):
            sockets.keep_alive(connection.sock, idle_only=True)
            connection.send(b"{}")
            tree.post(tree.attach_lifeline, hello["rank"], connection.sock)
            return True
        if tree.parent is None:
            peer = connection.sock.getpeername()[0]
            own = connection.sock.getsockname()[0]
            # Others reach a rank on this node where they reached us, which may not be where it did.
            answer.update(self._place(hello, sockets.LOOPBACK if peer == own else sockets.plain(peer)))
        if "refused" in answer or "go" in answer:
            connection.send(json.dumps(answer).encode())
            return False
        # One action, so that the answer precedes every message, and the child is known before its lifeline.
        child = Neighbour(connection, hello["rank"], hello["host"])
        tree.post(tree.adopt, child, json.dumps(answer).encode())
        return True

    def _place(self, hello: dict[str, Any], address: str) -> dict[str, Any]:
        """What the root adds to its answer: a refusal, the relay to go to, or nothing for a child of its own."""
        with self._lock:
            problem = self._objection(hello)
            if problem:
                self._tree.post(self._tree.fail, JobFailure(problem))
                return {"refused": problem}
            self._hosts[hello["rank"]] = hello["host"]
            # The first FAN_OUT to come are the root's children, the next are the children of the first, and so on.
            batch = len(self._relays) // FAN_OUT
            self._relays.append((address, hello["port"]))
            if batch == 0:
                return {}
            return {"go": self._relays[batch - 1]}

    def _objection(self, hello: dict[str, Any]) -> str | None:
        rank = hello["rank"]
        host = hello["host"]
        if hello.get("protocol") != PROTOCOL:
            return other_version(rank, host)
        if hello["size"] != self._size:
            return (
                f"Rank {rank} on {host} has a world size of {hello['size']}, but rank {self._tree.rank} on "
                f"{self._tree.host} has {self._size}. Set WORLD_SIZE alike on all ranks."
            )
        if rank in self._hosts:
            return (
                f"Two processes say that they are rank {rank}, on {self._hosts[rank]} and on {host}. Give each "
                "rank its own RANK, and each job its own MASTER_PORT or NODEWISE_RENDEZVOUS. A rank's child "
                "process must make no collective call."
            )
        return None


def other_version(rank: int, host: str) -> str:
    return f"Rank {rank} on {host} runs another version of nodewise. Install the same one on all nodes."
