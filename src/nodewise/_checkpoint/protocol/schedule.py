"""Says when a save is due."""

import math
import time

from ..._collective.protocol.rounds import to_all
from ..._collective.session import Session
from ..._stopping.signals import next_stride

_SHARE = 0.0175  # of the run's time. The promise is 2%, and one save may take longer than the last.
_SHORTEST_IN_MEMORY, _SHORTEST_ON_DISK = 5.0, 60.0
_EXACT_WITHIN = 5.0  # seconds before a time that the user chose, from which the ranks compare at every call


def interval(cost: float, *, in_memory: bool) -> float:
    """The seconds between saves that take `cost` seconds each, the background write included."""
    return max(cost / _SHARE, _SHORTEST_IN_MEMORY if in_memory else _SHORTEST_ON_DISK)


class Schedule:
    """As in `should_stop`, the ranks of a quick loop compare their clocks only at every few calls."""

    def __init__(self) -> None:
        self.cost = 0.0  # of the last save; infinite until it has ended
        self.restart()

    def restart(self) -> None:
        self.since = time.monotonic()
        self._compared_at = -math.inf
        self._stride = 1  # calls between comparisons
        self._calls = 0  # since the last
        self._every: float | None = None  # as it was then

    def is_due(self, session: Session, every: float | None, *, in_memory: bool) -> bool:
        self._calls += 1
        if self._calls < self._stride and every == self._every:
            return False
        now = time.monotonic()
        period = interval(self.cost, in_memory=in_memory) if every is None else every
        left = self.since + period - now
        if not session.tree:
            return left <= 0
        pace = (now - self._compared_at) / self._calls
        # A time that the user gave has passed when any clock says so. The cost is that of the slowest rank.
        pick = max if every is None else min

        def compare(clocks: list[tuple[float, float]]) -> tuple[float, float]:
            return pick(left for left, _ in clocks), max(pace for _, pace in clocks)

        left, pace = session.exchange("Checkpoints.due", (left, pace), to_all(compare))
        is_near = left <= (0 if every is None else _EXACT_WITHIN)
        self._stride = 1 if is_near else next_stride(self._stride, pace)
        self._calls = 0
        self._compared_at = time.monotonic()
        self._every = every
        return bool(left <= 0)
