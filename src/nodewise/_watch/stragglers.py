"""Where each rank's time goes, and which rank is steadily slow. Pure: no clock and no I/O."""

import itertools
import math
from collections import deque
from statistics import median_low
from typing import NamedTuple

from .progress import Sample
from .stalls import Samples, moves

# A straggler's own part is 1.5 times the median rank's over six intervals of at least five seconds. It is also 1.2
# times that in each interval, so that one long pause does not count.
_SLOWER = 1.5
_SLOWER_IN_EACH = 1.2
_INTERVAL = 5.0
_INTERVALS = 6
# The share of the time that it must cost. Where ranks mostly wait for the network, their own parts are small and noisy.
_LEAST_COST = 0.15


class TimeSplit(NamedTuple):
    data: float
    compute: float
    others: float
    paused: float
    unsplit: float  # computing or waiting for the others, where nothing has measured which


def split(sample: Sample, before: Sample) -> TimeSplit:
    """Where a rank's seconds went between two samples."""
    data = sample.data - before.data
    others = sample.others - before.others
    paused = sample.paused - before.paused
    # A device that works on while its host waits has lost no time.
    hidden_data = max(0, min(sample.hidden_data - before.hidden_data, data))
    hidden_others = max(0, min(sample.hidden_others - before.hidden_others, others))
    data -= hidden_data
    others -= hidden_others
    compute = sample.compute - before.compute + hidden_data + hidden_others
    if sample.timed_passes:
        in_torch = sample.gradient_seconds - before.gradient_seconds
    elif sample.runs_ahead:
        return TimeSplit(data, 0, others, paused, unsplit=compute)
    else:
        in_torch = sample.torch_seconds - before.torch_seconds
    in_torch = max(0, min(in_torch, compute))
    return TimeSplit(data, compute - in_torch, others + in_torch, paused, unsplit=0)


class Straggler(NamedTuple):
    rank: int
    ratio: float  # of its own part to the median rank's
    cause: str  # data or compute


class Stragglers:
    """Finds each rank that is steadily slow, once. Ranks step together, so that is the one that waits least."""

    def __init__(self) -> None:
        self._marks: deque[Samples] = deque(maxlen=_INTERVALS + 1)  # the ends of the intervals
        self._seconds = 0.0
        self._named: set[int] = set()

    def update(self, samples: Samples, seconds: float) -> list[Straggler]:
        self._seconds += seconds
        if self._marks and self._marks[-1].keys() != samples.keys():
            self._marks.clear()
        if self._marks and not self._is_interval_over(samples):
            return []
        self._seconds = 0
        self._marks.append(dict(samples))
        if len(self._marks) <= _INTERVALS or len(samples) < 2:
            return []
        slow = _slow(self._marks[0], samples, _SLOWER, _LEAST_COST)
        slow = {rank: one for rank, one in slow.items() if rank not in self._named}
        for before, after in itertools.pairwise(self._marks):
            if not slow:
                break
            steady = _slow(before, after, _SLOWER_IN_EACH, 0)
            slow = {rank: one for rank, one in slow.items() if rank in steady}
        self._named.update(slow)
        return list(slow.values())

    def _is_interval_over(self, samples: Samples) -> bool:
        """It lasts until every rank has moved on twice, so that it holds a whole step however long that is."""
        if self._seconds < _INTERVAL:
            return False
        start = self._marks[-1]
        return all(_has_moved_twice(sample, start[rank]) for rank, sample in samples.items())


def _has_moved_twice(sample: Sample, before: Sample) -> bool:
    if sample.timed_passes:  # A device's waits are added only after each pass.
        return sample.timed_passes >= before.timed_passes + 2
    return moves(sample) >= moves(before) + 2


def _slow(before: Samples, after: Samples, ratio: float, least_cost: float) -> dict[int, Straggler]:
    # These are shares of the time, because the ranks' samples are not taken at the same moment.
    shares = {}
    for rank in after:
        parts = split(after[rank], before[rank])
        total = sum(parts) or math.inf
        shares[rank] = TimeSplit(*(part / total for part in parts))
    slow: dict[int, Straggler] = {}
    if any(sample.runs_ahead for sample in after.values()):
        # A device can wait in collectives that nothing times. No rank computes for longer than the one that seems
        # to do so least, unless it is slow at that too. So that much is enough to judge the waits for data by.
        least = min(one.compute + one.unsplit for one in shares.values())
        slow |= _above_usual({rank: (one.data, least) for rank, one in shares.items()}, ratio, least_cost)
    if not any(one.unsplit for one in shares.values()):
        own = {rank: (one.data, one.compute) for rank, one in shares.items()}
        slow |= _above_usual(own, ratio, least_cost)
    return slow


def _above_usual(
    shares: dict[int, tuple[float, float]], ratio: float, least_cost: float
) -> dict[int, Straggler]:
    """`shares` has each rank's for data and for compute."""
    usual = median_low(data + compute for data, compute in shares.values())
    usual_data = median_low(data for data, _ in shares.values())
    usual_compute = median_low(compute for _, compute in shares.values())
    slow: dict[int, Straggler] = {}
    for rank, (data, compute) in shares.items():
        own = data + compute
        if own >= ratio * usual and own - usual > least_cost:
            cause = "data" if data - usual_data > compute - usual_compute else "compute"
            slow[rank] = Straggler(rank, own / max(usual, 0.01), cause)
    return slow
