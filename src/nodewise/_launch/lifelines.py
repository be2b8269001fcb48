"""A node as the launcher knows it, and the idle connection by which it learns that the node is lost."""

import contextlib
import enum
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .._base import sockets
from .._base.debug import swallow
from .agent import protocol
from .channel import AgentChannel
from .result import Fate


class Lifeline(enum.Enum):
    """The state of the idle connection to an agent. Its node's kernel answers that, whatever the agent does."""

    OPEN = enum.auto()  # or not yet made
    CLOSED = enum.auto()  # The agent has ended.
    LOST = enum.auto()


@dataclass(eq=False)
class Node:
    number: int  # its agent's, in messages
    name: str
    channel: AgentChannel
    heard_at: float
    has_spoken: bool = False
    facts: protocol.Ready | None = None
    lifeline: Lifeline = Lifeline.OPEN
    fate: Fate = Fate.LIVING


class Lifelines(contextlib.ExitStack):
    """Keeps each node's `lifeline` up to date, from a thread for each."""

    def __init__(self, named: Mapping[str, Node]) -> None:
        """`named` is a live view of the nodes that have agents."""
        super().__init__()
        self._named = named
        self._reached: dict[str, tuple[str, int]] = {}  # where each node's latest lifeline led

    def expect(self, node: Node) -> None:
        """The node is getting a new agent."""
        if node.name in self._reached:
            _start_thread(self._watch_start, node, self._reached[node.name])

    def connect(self, node: Node, place: sockets.Endpoint) -> None:
        """Its agent has said where it listens."""
        _start_thread(self._watch, node, place)

    def _watch(self, node: Node, place: sockets.Endpoint) -> None:
        with swallow(OSError):  # Behind a firewall, only its agent's silence can tell.
            lifeline = sockets.reach(place.places())
            self._reached[node.name] = lifeline.getpeername()[:2]
            is_lost = sockets.is_lost_with(self.enter_context(lifeline))
            node.lifeline = Lifeline.LOST if is_lost else Lifeline.CLOSED

    def _watch_start(self, node: Node, place: tuple[str, int]) -> None:
        """Until a node's new agent is reached, its kernel shows that it lives by refusing the last agent's port."""
        limit = sockets.lost_after() + sockets.RECOVERY
        silent_since = time.monotonic()
        while (
            self._named.get(node.name) is node
            and node.fate is Fate.LIVING
            and self._reached[node.name] == place
        ):
            if time.monotonic() - silent_since > limit:
                if not node.facts:
                    node.lifeline = Lifeline.LOST
                return
            if sockets.probe(*place) is sockets.Answer.SILENT:
                time.sleep(0.2)
            else:
                time.sleep(1)
                silent_since = time.monotonic()


def allowed_silence(node: Node, in_a_hurry: bool) -> tuple[float, str]:
    """For an agent whose node may still answer: the seconds, and the variable that sets them."""
    if in_a_hurry:
        return sockets.lost_after() + 1, "NODEWISE_LOST_AFTER"
    if not node.facts:
        return sockets.connect_timeout(), "NODEWISE_CONNECT_TIMEOUT"
    # After a short cut, silence is no fault. TCP's retries double their interval, so the agent's messages can take
    # as long again to flow.
    return 2 * (sockets.lost_after() + 1), "NODEWISE_LOST_AFTER"


def _start_thread(watch: Callable[..., None], *args: object) -> None:
    threading.Thread(target=watch, args=args, name="nodewise-lifeline", daemon=True).start()
