"""`breakpoint()` in a rank: pdb, with each line of its input fetched from the launcher's."""

import io
import os
import sys
from types import FrameType
from typing import Any

from ..._watch import progress
from .rank_messages import LeftDebugger, WantsLine, send


def install(channel: int, lines: int) -> None:
    """`channel` leads to the launcher, whose answers come on `lines`. A debugger that the user has chosen stays."""

    def hook(*, header: str | None = None, **_: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            _debug(sys._getframe(1), _LaunchersInput(channel, lines), header)

    os.set_inheritable(lines, False)
    if os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace"):
        sys.breakpointhook = hook


class _LaunchersInput(io.TextIOBase):
    def __init__(self, channel: int, lines: int) -> None:
        self.channel = channel
        self._lines = lines

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        sys.stdout.flush()
        send(self.channel, WantsLine())
        with open(self._lines, "rb", buffering=0, closefd=False) as file:
            line = file.readline()
        return "" if line == END_OF_INPUT else os.fsdecode(line)


END_OF_INPUT = b"\x04\n"  # The pipe stays open, for the next breakpoint.


def _debug(frame: FrameType, typed: _LaunchersInput, header: str | None) -> None:
    import pdb

    class RankDebugger(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            usual = sys.stdin
            sys.stdin = typed  # `interact` reads from it too.
            try:
                with progress.paused:
                    super().interaction(*args)
            finally:
                sys.stdin = usual
                send(typed.channel, LeftDebugger())

    debugger = RankDebugger(nosigint=True)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)
