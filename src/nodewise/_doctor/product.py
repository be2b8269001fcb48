"""A small product of matrices on each GPU, which shows one that is wrong or slow."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._devices import accelerators
from .._devices.protocol import Accelerator
from . import probe

if TYPE_CHECKING:
    import torch

_SIDE = 4096
_SIDE_ON_CPU = 256  # for a stand-in, whose tensors the host multiplies
_LEAST_REPEATS = 5
_LEAST_SECONDS = 0.3  # An idle GPU needs a moment to raise its clock.


@dataclass
class Product:
    device: str
    model: str = ""
    seconds: float | None = None
    problem: str | None = None


def share_of_gpus(count: int, local_rank: int, ranks_on_node: int) -> list[int]:
    """The indices that one rank checks: its own, and its part of those that have no rank."""
    return list(range(local_rank, count, ranks_on_node)) or [local_rank % count]


def measure(local_rank: int, ranks_on_node: int, patience: float) -> list[Product]:
    """For a rank that has a GPU."""
    gpu = accelerators.gpu()
    products = []
    for index in share_of_gpus(gpu.count(), local_rank, ranks_on_node):
        device = f"{gpu.name}:{index}"
        outcome = probe.attempt(lambda: _multiply(gpu, device), patience)  # noqa: B023
        if isinstance(outcome, str):
            products.append(Product(device, problem=f"failed: {outcome}"))
            break  # The fault may stick to this process, and the next GPU would be blamed for it.
        products.append(outcome)
    return products


def _multiply(gpu: Accelerator, device: str) -> Product:
    import torch

    side = _SIDE_ON_CPU if gpu.copy_in(torch.zeros(1), device).is_cpu else _SIDE
    # With small whole numbers, every sum is exact in any order, and under TF32 too.
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(-2, 3, (2, side, side), generator=generator, dtype=torch.float32)
    factors = gpu.copy_in(left, device), gpu.copy_in(right, device)
    gpu.synchronize()
    first = torch.mm(*factors)
    is_right = _is_product(first.cpu(), left, right)
    times: list[float] = []
    deadline = time.monotonic() + _LEAST_SECONDS
    while len(times) < _LEAST_REPEATS or time.monotonic() < deadline:
        start = time.perf_counter()
        result = torch.mm(*factors)
        gpu.synchronize()
        times.append(time.perf_counter() - start)
        is_right = is_right and torch.equal(result, first)
    return Product(device, gpu.model(device), min(times), None if is_right else "gave wrong numbers")


def _is_product(result: "torch.Tensor", left: "torch.Tensor", right: "torch.Tensor") -> bool:
    """Freivalds' check: both sides are multiplied by a vector, which costs the host next to nothing."""
    import torch

    vector = torch.arange(1, len(right) + 1, dtype=torch.float64)
    return torch.equal(result.double() @ vector, left.double() @ (right.double() @ vector))
