"""What the launcher and an agent say to each other, over the agent's standard input and output.

They need no port for that. An agent's messages are cut into lines that survive a step's merging of many
agents' output into one stream.
"""

import json
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import msgspec

from ..._base.debug import swallow
from ..._base.sockets import Endpoint
from ..._watch.node_monitor import NodeReport

_MARK = b"\x1enodewise "
_PIECE = 900  # Slurm keeps a line whole only up to 1,024 bytes.

Stream = Literal["out", "err", "report"]  # The last carries a rank's own messages.


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class AgentOptions(_Message):
    first: int  # this agent's number; in a step, that of its first node
    launcher: Endpoint | None  # None on the launcher's own machine
    stdin: int | None  # a file descriptor, for rank 0
    preload: list[str]
    per_node: int | None
    pretend_node: int
    simulated: int
    may_restart: bool


class Setup(_Message):
    """The first order. It may be large, and later ones must not be: a step keeps them for a lost node."""

    command: list[str]
    env: dict[str, str]
    call: str | None  # for nw.spawn


class FindPort(_Message):
    agent: int


class Start(_Message):
    agents: list[int]  # by node rank
    counts: list[int]  # of ranks, on each of them
    env: dict[str, str]
    limit: float | None = None  # on a hang
    watches_imports: bool = False  # whether the ranks are to tell what `WarmUp` passes on


class WarmUp(_Message):
    """A rank has imported this module. If that was safe to do sooner, later attempts' ranks may start with it."""

    module: str
    is_safe: bool


class Signal(_Message):
    """To an agent: pass it on. From one: it has had it."""

    number: int
    ranks: list[int] | None = None


class WantStacks(_Message):
    """The ranks' stacks are to come with the next reports."""


class AwaitMemory(_Message):
    """Before a restart: answer when the last ranks' GPU memory is free, or when it is no use to wait any longer."""


class Typed(_Message):
    """A line for a rank's debugger."""

    rank: int
    line: bytes


class Dismiss(_Message):
    agent: int | None  # None for all


class Alive(_Message):
    report: NodeReport


class Hello(_Message):
    """An agent's first word. It comes before the preloading, in which a node can be lost too."""

    lifeline: Endpoint | None


class Ready(_Message):
    host: str
    count: int  # of ranks
    gpus: int  # that the job has there
    address: str


class Port(_Message):
    number: int  # for MASTER_PORT


class Wrote(_Message):
    rank: int
    stream: Stream
    data: bytes


class Exited(_Message):
    rank: int
    code: int


class Idle(_Message):
    """The attempt's ranks have ended, and all that they started."""


class MemoryBack(_Message):
    missing: int  # bytes


class Done(_Message):
    problem: str | None


ToAgent = Setup | FindPort | Start | WarmUp | Signal | WantStacks | AwaitMemory | Typed | Dismiss
FromAgent = Hello | Alive | Ready | Port | Wrote | Exited | Signal | Idle | MemoryBack | Done


class Said(NamedTuple):
    agent: int
    message: FromAgent


# msgspec's own JSON would refuse the lone surrogates that stand for odd bytes in paths and variables.
def dumps(message: _Message) -> bytes:
    return json.dumps(msgspec.to_builtins(message)).encode()


def loads(data: str | bytes | bytearray, kind: Any) -> Any:
    return msgspec.convert(json.loads(data), kind)


def encode(agent: int, message: FromAgent) -> bytes:
    """Each line has the mark, the agent's number, 1 if it ends the message or else 0, and a piece of that."""
    text = dumps(message)
    lines = []
    for start in range(0, len(text), _PIECE):
        end = start + _PIECE
        lines.append(b"%s%d %d %s\n" % (_MARK, agent, end >= len(text), text[start:end]))
    return b"".join(lines)


class Decoder:
    def __init__(self) -> None:
        self._rest = b""
        self._pieces: dict[int, list[bytes]] = defaultdict(list)

    def feed(self, data: bytes) -> list[Said | bytes]:
        """The messages that are now whole. What a site's prolog prints comes as bytes."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        messages: list[Said | bytes] = []
        for line in lines:
            stray, mark, ours = line.partition(_MARK)
            if stray:
                messages.append(stray + b"\n")
            if not mark:
                continue
            # The agent may have been killed while it wrote.
            with swallow(ValueError, msgspec.ValidationError):
                number, is_last, piece = ours.split(b" ", 2)
                agent = int(number)
                self._pieces[agent].append(piece)
                if is_last == b"1":
                    text = b"".join(self._pieces.pop(agent))
                    messages.append(Said(agent, loads(text, FromAgent)))
        return messages
