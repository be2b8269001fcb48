"""Waits for a driver to take back the GPU memory of ranks that have died.

It can do so seconds after their processes have ended, and a new rank that comes sooner runs out of memory.
"""

import time
from collections.abc import Sequence

from ..._devices import accelerators

LONGEST_WAIT = 30.0  # seconds
_SLACK = 128 << 20  # bytes for each GPU. A rank's context alone takes more.


class GpuMemory:
    def __init__(self, gpus: Sequence[str]) -> None:
        """Make it before the first ranks start. What is in use then belongs to others, and is never waited for."""
        self._gpus = gpus
        self._at_first = accelerators.gpu().memory_in_use(gpus) if gpus else None
        self._deadline: float | None = None

    def begin_wait(self) -> None:
        self._deadline = time.monotonic() + LONGEST_WAIT

    def look(self) -> int | None:
        """Call this often. When a wait is over, it returns the bytes that are still held, once."""
        if self._deadline is None:
            return None
        held = self._held()
        if held and time.monotonic() < self._deadline:
            return None
        self._deadline = None
        return held

    def _held(self) -> int:
        if self._at_first is None:
            return 0
        in_use = accelerators.gpu().memory_in_use(self._gpus)
        if in_use is None or in_use <= self._at_first + _SLACK * len(self._gpus):
            return 0
        return in_use - self._at_first
