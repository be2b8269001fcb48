"""Whether a rank that makes no progress is at work all the same: on the CPU, on a device or on a disk.

A process that hangs is never quite still, because its libraries' threads poll and beat. So some use of each kind is
free, and only what goes beyond that is an effort.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._base.debug import swallow
from . import stalls
from .progress import Sample

_FREE_CPU = 0.02  # of one core
_FREE_BYTES = 2048.0  # a second
_LEAST_CPU = 0.05  # seconds. The kernel counts in hundredths.
_LOOKS = 8  # within the limit
_PAUSES = 0.25, 30.0  # the least and the most seconds between two looks
# These stand for work on other machines, which cannot be seen from here.
_REMOTE_STARTERS = {"srun", "sbatch", "salloc", "ssh", "mpirun", "mpiexec"}


class Usage(NamedTuple):
    """What a rank and all that it has started have used so far."""

    cpu: float = 0  # seconds
    moved: float = 0  # bytes, read and written
    moved_by_script: float = 0  # those of the rank's main thread
    has_remote_work: bool = False


@dataclass
class Efforts:
    """Counts one rank's efforts. Pure."""

    limit: float  # the seconds without any that make a hang
    count: int = 0
    _last: Usage | None = None
    _cpu: float = 0  # how far each use is above what is free
    _moved: float = 0
    _own_bytes: int = 0

    def discount(self, size: int) -> None:
        """We have had the rank write so many bytes."""
        self._own_bytes += size

    def update(self, usage: Usage, sample: Sample, seconds: float) -> None:
        usage = usage._replace(cpu=usage.cpu - sample.sampler_cpu)
        last = self._last or usage
        self._last = usage
        is_waiting = stalls.is_waiting(sample)
        # A host spins while NCCL connects, and while its device waits for the other ranks.
        cpu = 0 if is_waiting and (sample.runs_ahead or sample.is_joining) else usage.cpu - last.cpu
        self._cpu = max(0, self._cpu + cpu - _FREE_CPU * seconds)
        self._moved = max(0, self._moved + usage.moved - last.moved - _FREE_BYTES * seconds)
        # The script's own reads and writes count however small they are, as a line of output does.
        is_in_script = not (is_waiting or sample.saves or sample.has_finished)
        has_written = is_in_script and usage.moved_by_script - last.moved_by_script > self._own_bytes
        self._own_bytes = 0
        if (
            self._cpu >= max(_LEAST_CPU, _FREE_CPU * self.limit / 2)
            or self._moved >= _FREE_BYTES * self.limit / 2
            or has_written
            or usage.has_remote_work
            or (sample.is_device_late and not sample.is_silent)
        ):
            self.count += 1
            self._cpu = self._moved = 0


class Meter:
    """Says when a node's ranks are to be measured, since that takes a look at all its processes."""

    def __init__(self, limit: float) -> None:
        self._pause = min(max(_PAUSES[0], limit / _LOOKS), _PAUSES[1])
        self._measured_at = time.monotonic()

    def take_turn(self) -> float:
        """The seconds since the last measurement if another is due, or else 0."""
        passed = time.monotonic() - self._measured_at
        if passed < self._pause:
            return 0
        self._measured_at += passed
        return passed


def measure(pids: Mapping[int, int]) -> dict[int, Usage]:
    """Both are by rank."""
    import psutil

    children = defaultdict(list)
    everyone = {}
    for process in psutil.process_iter():
        with swallow(psutil.Error):
            children[process.ppid()].append(process)
            everyone[process.pid] = process
    usages = {}
    for rank, pid in pids.items():
        family = [everyone[pid]] if pid in everyone else []
        for process in family:  # It grows on the way.
            family += children.pop(process.pid, [])
        usages[rank] = _usage_of(family)._replace(moved_by_script=_bytes_in(f"/proc/{pid}/task/{pid}/io"))
    return usages


def _usage_of(family: list[Any]) -> Usage:
    import psutil

    cpu = moved = 0.0
    has_remote_work = False
    for process in family:
        with swallow(psutil.Error):
            times = process.cpu_times()
            cpu += times.user + times.system + times.children_user + times.children_system
            moved += _bytes_in(f"/proc/{process.pid}/io")
            has_remote_work |= process.name() in _REMOTE_STARTERS
    return Usage(cpu, moved, has_remote_work=has_remote_work)


def _bytes_in(path: str) -> int:
    """The first two counts are of calls, on any filesystem. The third has the pages of mapped files too."""
    if not os.path.exists(path):
        return 0
    with swallow(OSError), open(path) as file:
        return sum(map(int, re.findall(r"^(?:rchar|wchar|read_bytes): (\d+)", file.read(), re.MULTILINE)))
    return 0
