"""A real all-reduce, in the group that `nw.init` would give a script."""

import statistics
import time
from dataclasses import dataclass

from .._base.errors import NodewiseError
from .._devices import accelerators
from .._training.init import init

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


def measure(patience: float) -> Timing:
    """Collective. The tensor grows only while that is quick, so a slow network gives a figure too."""
    import torch
    import torch.distributed as dist

    # NCCL answers a timeout by ending the process, so the caller's own limit must come first.
    job = init(group_timeout=min(10 * patience + 60, 1e8), watchdog=None)
    accelerator = accelerators.of_type(job.device.type)
    largest = _LARGEST_ON_CPU if job.device.type == "cpu" else _LARGEST_ON_GPU
    expected = sum(rank % 8 + 1 for rank in range(job.world_size))

    def timed(size: int, repeats: int) -> float:
        times = []
        for _ in range(repeats):
            tensor = torch.full((size // 4,), job.rank % 8 + 1.0, device=job.device)
            accelerator.synchronize()
            start = time.perf_counter()
            dist.all_reduce(tensor)
            accelerator.synchronize()
            times.append(time.perf_counter() - start)
            wrong = tensor[tensor != expected]
            if wrong.numel():
                raise NodewiseError(f"it gave {wrong[0].item()}, and the sum is {expected}")
        slowest = torch.tensor(statistics.median(times), device=job.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # so that all ranks decide alike
        return float(slowest)

    latency = timed(4, 15)
    size = 1 << 18
    seconds = timed(size, 3)
    while seconds < _LONG_ENOUGH and size < largest:
        size *= 4
        seconds = timed(size, 3)
    return Timing(job.backend, latency, size, seconds, size / seconds)
