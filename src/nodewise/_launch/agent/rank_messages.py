"""What a rank tells the launcher. Each message is a line on a pipe, which its agent passes on unread."""

import json
import threading

import msgspec

from ..._base.debug import swallow

_sending = threading.RLock()  # A save is reported from a background thread.


class _RankMessage(msgspec.Struct, tag=True):
    pass


class Joining(_RankMessage):
    """It is making its first collective call."""


class Milestone(_RankMessage):
    """From rank 0: what `progress.listen` has heard, such as a save."""

    what: str
    step: int


class Logged(_RankMessage):
    """From rank 0: all that it has given to `nw.log`, if it cannot write that to the job's record itself."""

    curves: bytes


class Returned(_RankMessage):
    value: str  # of the function of nw.spawn


class Raised(_RankMessage):
    """It is ending with an exception, or with `sys.exit` and an error."""

    trace: str
    is_victim: bool  # The error only follows from another rank's.
    error: str | None = None  # the exception, for nw.spawn
    is_nodes_fault: bool = False
    counters: str = ""  # what the script's loops had come to
    is_divergence: bool = False
    why_final: str | None = None  # A restart cannot help.


class Importing(_RankMessage):
    module: str
    is_safe: bool  # It could have been imported before the script began.


class WantsLine(_RankMessage):
    """Its debugger waits for a line of input."""


class LeftDebugger(_RankMessage):
    """Its program runs on, if only to the next line."""


FromRank = Joining | Milestone | Logged | Returned | Raised | Importing | WantsLine | LeftDebugger


def send(pipe: int, message: FromRank) -> None:
    # msgspec's own JSON would refuse the lone surrogates that stand for odd bytes in a traceback.
    line = json.dumps(msgspec.to_builtins(message)).encode()
    with _sending, open(pipe, "wb", closefd=False) as file:
        file.write(b"\n" + line + b"\n")  # The first newline ends a message that was cut short.


class MessageReader:
    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[FromRank]:
        """The messages that are now whole."""
        self._rest += data
        if b"\n" not in data:  # Do not search a large result again for each piece of it.
            return []
        *lines, self._rest = self._rest.split(b"\n")
        messages: list[FromRank] = []
        for line in filter(None, lines):
            with swallow(ValueError, msgspec.ValidationError):
                messages.append(msgspec.convert(json.loads(line), FromRank))
        return messages
