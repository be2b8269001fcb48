"""Shares the launcher's input among the ranks that have stopped in the debugger, one rank at a time."""

import os
import select
import time
from collections.abc import Callable

from .._base.debug import note_swallowed
from .agent.debugging import END_OF_INPUT

# After `next`, a rank is usually back at once. If it is not, it may be waiting for one that is at a breakpoint too.
_KEEPS_ITS_TURN = 1.0  # seconds
_LONGEST_LINE = 4000  # bytes; a pipe takes that much at once


class Terminal:
    def __init__(self, answer: Callable[[int, bytes], None]) -> None:
        self._answer = answer
        self._waiting: list[int] = []  # the ranks that want a line, in the order in which they asked
        self._holder: int | None = None
        self._left_at: float | None = None  # when the holder has let its program run on
        self._typed = bytearray()

    @property
    def prompting(self) -> int | None:
        """The rank that gets the next line, if one waits for it."""
        return self._holder if self._holder in self._waiting else None

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def wants_line(self, rank: int) -> None:
        self._waiting.append(rank)
        if rank == self._holder:
            self._left_at = None

    def has_left(self, rank: int) -> None:
        self._waiting = [other for other in self._waiting if other != rank]
        if rank == self._holder and self._left_at is None:
            self._left_at = time.monotonic()

    def serve(self) -> None:
        """Pass on a line if one is wanted and has been typed. This never waits."""
        is_free = self._holder is None or (
            self._left_at and time.monotonic() > self._left_at + _KEEPS_ITS_TURN
        )
        if self._waiting and is_free:
            self._holder = self._waiting[0]
            self._left_at = None
            return  # Its prompt is shown first.
        rank = self.prompting
        line = None if rank is None else self._read_line()
        if rank is not None and line is not None:
            self._waiting.remove(rank)
            self._answer(rank, line)

    def _read_line(self) -> bytes | None:
        """Byte by byte, because what follows the line may be for rank 0's own `input()`."""
        while not self._typed.endswith(b"\n"):
            try:
                if not select.select([0], [], [], 0)[0]:
                    return None
                byte = os.read(0, 1)
            except OSError as error:
                note_swallowed(error)
                byte = b""
            if not byte and not self._typed:
                return END_OF_INPUT
            if len(self._typed) < _LONGEST_LINE or byte in (b"", b"\n"):
                self._typed += byte or b"\n"
        line = bytes(self._typed)
        self._typed.clear()
        return line
