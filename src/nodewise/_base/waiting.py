"""Waits that poll, back off or say whom they wait for, and silence that is counted fairly."""

import math
import time
from collections.abc import Iterator

FIRST_NOTICE = 30.0  # seconds, until a wait says whom it is for


def polling(limit: float = math.inf, pause: float = 0.05, longest: float = 0.0) -> Iterator[float]:
    """Yields the seconds waited: at once, after each pause, and a last time when `limit` has passed.

    With `longest`, the pause grows with the wait up to that.
    """
    start = time.monotonic()
    waited = 0.0
    yield waited
    while waited < limit:
        grown = min(pause + waited / 20, longest)
        time.sleep(min(max(pause, grown), limit - waited))
        waited = time.monotonic() - start
        yield waited


class Notices:
    """When a long wait should speak: after `first` seconds, and then each time the wait has doubled."""

    def __init__(self, first: float = FIRST_NOTICE) -> None:
        self._next = first

    def is_due(self, waited: float) -> bool:
        if waited < self._next:
            return False
        self._next = 2 * waited
        return True


class AwakeClock:
    """Counts only the time in which its reader ran, so that one that was stopped or blocked blames nobody.

    Read it at least every `tick` seconds. A longer gap counts as two ticks.
    """

    def __init__(self, tick: float) -> None:
        self._tick = tick
        self._read_at = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        before = self._read_at
        self._read_at = time.monotonic()
        self._now += min(self._read_at - before, 2 * self._tick)
        return self._now


class BackOff:
    """Pauses between tries that fail: `first` seconds, then twice as long each time, up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._pause = 0.0
        self._due_at = -math.inf

    def fail(self) -> float:
        """Note a failure. Returns the seconds until the next try is due."""
        self._pause = min(max(self._first, 2 * self._pause), self._longest)
        self._due_at = time.monotonic() + self._pause
        return self._pause

    def reset(self) -> None:
        """Note a success. The next try is due at once, and the next failure is a first one."""
        self._pause = 0.0
        self._due_at = -math.inf

    def seconds_left(self) -> float:
        return max(0.0, self._due_at - time.monotonic())

    def is_due(self) -> bool:
        return self.seconds_left() == 0
