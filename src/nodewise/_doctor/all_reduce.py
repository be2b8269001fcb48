"""Real all-reduces, in the group that `nw.init` would give a script, and between neighbouring nodes."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._devices import accelerators
from .._training.init import Job, init

_LARGEST_ON_CPU = 16 << 20  # bytes
_LARGEST_ON_GPU = 256 << 20
_LONG_ENOUGH = 0.1  # seconds


@dataclass
class Timing:
    backend: str
    latency_seconds: float  # for one number
    bytes: int
    seconds: float
    bytes_per_second: float
    network: str | None = None  # the one that NCCL took


class Outcome(NamedTuple):
    timing: Timing
    wrong: str | None  # a wrong sum that this rank got


class Pair(NamedTuple):
    """One rank's view of an all-reduce over two nodes."""

    nodes: tuple[int, int]
    size: int  # in ranks
    seconds: float
    is_wrong: bool


class _Sums:
    """A wrong sum is only noted, because a rank that left would keep the others waiting."""

    def __init__(self, job: Job, members: Sequence[int], group: Any = None) -> None:
        self.wrong: str | None = None
        self._job = job
        self._group = group
        self._expected = sum(rank % 8 + 1 for rank in members)
        self._accelerator = accelerators.of_type(job.device.type)

    def times(self, size: int, repeats: int) -> list[float]:
        import torch

        times = []
        for _ in range(repeats):
            tensor = torch.full((size // 4,), self._job.rank % 8 + 1.0, device=self._job.device)
            self._accelerator.synchronize()
            start = time.perf_counter()
            torch.distributed.all_reduce(tensor, group=self._group)
            self._accelerator.synchronize()
            times.append(time.perf_counter() - start)
            wrong = tensor[tensor != self._expected]
            if wrong.numel():
                self.wrong = f"it gave {wrong[0].item()}, and the sum is {self._expected}"
        return times


def measure(device: str, patience: float) -> Outcome:
    """Collective. The tensor grows only while that is quick, so a slow network gives a figure too."""
    import torch
    import torch.distributed as dist

    job = _join(device, patience)
    largest = _LARGEST_ON_CPU if job.device.type == "cpu" else _LARGEST_ON_GPU
    sums = _Sums(job, range(job.world_size))

    def timed(size: int, repeats: int) -> float:
        slowest = torch.tensor(statistics.median(sums.times(size, repeats)), device=job.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # so that all ranks decide alike
        return float(slowest)

    latency = timed(4, 15)
    size = 1 << 18
    seconds = timed(size, 3)
    while seconds < _LONG_ENOUGH and size < largest:
        size *= 4
        seconds = timed(size, 3)
    return Outcome(Timing(job.backend, latency, size, seconds, size / seconds), sums.wrong)


def measure_pairs(nodes: Sequence[int], size: int, patience: float) -> list[Pair]:
    """Collective, after `measure`. Each node is paired with both its neighbours in a ring. `nodes` is by rank."""
    import torch.distributed as dist

    job = _join("auto", patience)
    ranks_on: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks_on.setdefault(node, []).append(rank)
    ring = list(ranks_on)
    neighbours = list(zip(ring, ring[1:] + ring[:1], strict=True))
    own = []
    # In this order, half of the pairs work at the same time. Every rank must make every group.
    for first, second in neighbours[::2] + neighbours[1::2]:
        members = sorted(ranks_on[first] + ranks_on[second])
        group = dist.new_group(members)
        if job.rank in members:
            own.append(((first, second), members, group))
    pairs = []
    for both, members, group in own:
        sums = _Sums(job, members, group)
        seconds = min(sums.times(size, 5))  # The first also connects them, and waits for the late one.
        pairs.append(Pair(both, len(members), seconds, sums.wrong is not None))
    return pairs


def _join(device: str, patience: float) -> Job:
    # NCCL answers a timeout by ending the process, so the caller's own limit must come first.
    return init(device=device, group_timeout=min(10 * patience + 60, 1e8), watchdog=None)
