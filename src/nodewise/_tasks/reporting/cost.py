"""What a map's runs have cost, and what to ask for next time."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..statistics import Statistics

_HOUR = 3600
_GIBIBYTE = 1 << 30
_MARGIN = 1.2
_LEAST_MEMORY = 64 << 20
_MOSTLY_BUSY = 0.7


class Peaks:
    """How many tasks had about which peak of memory."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, peak: int) -> None:
        self.counts[_rounded_up(peak)] += 1


def cost_of(runs: Sequence[Statistics]) -> dict[str, float | None]:
    """Over the same time as the busy share, so that is the share of the core-hours that were used."""
    cores = [run.offered(lambda pool: pool.cores) for run in runs]
    memory = [run.offered(lambda pool: pool.memory) for run in runs]
    cores_used = sum(min(run.core_seconds, offered) for run, offered in zip(runs, cores, strict=True))
    # An earlier release has not recorded what its pools had.
    memory_used = sum(min(run.memory_seconds, offered) for run, offered in zip(runs, memory, strict=True))
    return {
        "core_hours_used": cores_used / _HOUR,
        "core_hours_idle": (sum(cores) - cores_used) / _HOUR,
        "gib_hours_used": memory_used / _GIBIBYTE / _HOUR if any(memory) else None,
        "gib_hours_idle": (sum(memory) - memory_used) / _GIBIBYTE / _HOUR if any(memory) else None,
    }


def advice(runs: Sequence[tuple[Statistics, Peaks]], longest_task: float) -> dict[str, Any]:
    """A value is None where the runs give no reason for one."""
    counts = sum((peaks.counts for _, peaks in runs), Counter[int]())
    most = max(counts, default=0)
    usual = 0
    below = 0
    for usual in sorted(counts):
        below += counts[usual]
        if below >= 0.95 * counts.total():
            break
    if most < 2 * usual:  # They are alike enough for one size.
        usual = most
    busiest = max((run for run, _ in runs), key=lambda run: run.core_seconds)
    busy = busiest.share_busy()
    cores = math.ceil(busiest.most_cores() * busy) if busy and busy < _MOSTLY_BUSY else None
    return {
        "mem_per_task": _with_margin(usual) if most else None,
        "mem_for_the_largest": _with_margin(most) if most > usual else None,
        "minutes": math.ceil(_MARGIN * longest_task / 60) + 3 if longest_task >= 60 else None,
        "cores": cores if cores and cores < busiest.most_cores() else None,
    }


def _with_margin(peak: int) -> int:
    return _rounded_up(max(_LEAST_MEMORY, int(_MARGIN * peak)))


def _rounded_up(size: int) -> int:
    """To four binary digits, which is within an eighth."""
    shift = max(0, size.bit_length() - 4)
    return -(-size >> shift) << shift
