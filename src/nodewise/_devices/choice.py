"""Which device each rank takes, and which backend can join them."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._base.errors import BadValue
from .._base.text import name_ranks, warn
from .._base.variables import shown
from . import accelerators
from .accelerators import CPU, MPS
from .gpus import BINDING_ADVICE, GPU_VARIABLES
from .protocol import Accelerator, RankDevice

# What users may ask for. "cuda" and "nccl" stand for the machine's GPUs and their backend, whoever made them.
DEVICES = "auto", "cpu", "cuda", "mps"
BACKENDS = "auto", "gloo", "nccl"


class _Obstacle(NamedTuple):
    """Why the ranks cannot use the GPUs' own backend."""

    reason: str
    is_surprising: bool


def choose_device(wanted: str, local_rank: int, gpus: int) -> str:
    if wanted == "cuda" and not gpus:
        lists = ", ".join(shown(os.environ, name) for name in GPU_VARIABLES if name in os.environ)
        raise BadValue(
            f'device="cuda", but torch sees no GPU ({lists or "CUDA_VISIBLE_DEVICES is unset"}). Ask Slurm for '
            'GPUs, install a CUDA or ROCm build of torch, or use device="auto".'
        )
    if wanted == "cpu" or not gpus:
        return "cpu"
    # With --gpus-per-task each rank sees one GPU, which is device 0 whatever its local rank.
    return f"{accelerators.gpu().name}:{local_rank % gpus}"


def choose_backend(
    wanted: str, devices: Sequence[RankDevice], hosts: Sequence[str]
) -> tuple[str, str | None]:
    """The backend, and a warning if it is slower than the user may expect, or may fail."""
    if wanted == "gloo":
        return "gloo", None
    obstacle = _find_obstacle(devices, hosts)
    if obstacle is None:
        return accelerators.gpu().backend, _binding_warning(devices, hosts)
    reason = obstacle.reason
    if wanted == "nccl":
        raise BadValue(f'backend="nccl" needs a whole GPU for each rank, but {reason}. Use backend="auto".')
    if obstacle.is_surprising:
        return "gloo", f"{reason}, so the ranks use gloo, which is slower than NCCL. Run one rank per GPU."
    return "gloo", None


def _find_obstacle(devices: Sequence[RankDevice], hosts: Sequence[str]) -> _Obstacle | None:
    on_cpu = [rank for rank, own in enumerate(devices) if own.gpu is None]
    if on_cpu:
        others_have_gpus = len(on_cpu) < len(devices)
        return _Obstacle(f"there is no GPU for {name_ranks(on_cpu, hosts)}", is_surprising=others_have_gpus)
    users = Counter(own.gpu for own in devices)
    sharing = [rank for rank, own in enumerate(devices) if users[own.gpu] > 1]
    if sharing:
        return _Obstacle(f"{name_ranks(sharing, hosts)} share GPUs", is_surprising=True)
    sliced = [rank for rank, own in enumerate(devices) if own.is_slice]
    if sliced:
        return _Obstacle(f"there is only a MIG slice for {name_ranks(sliced, hosts)}", is_surprising=False)
    return None


def _binding_warning(devices: Sequence[RankDevice], hosts: Sequence[str]) -> str | None:
    ranks_on = Counter(hosts)
    bound = [rank for rank, host in enumerate(hosts) if ranks_on[host] > 1 and devices[rank].sees_one]
    if not bound:
        return None
    return f"{name_ranks(bound, hosts)} each see only their own GPU. {BINDING_ADVICE}"


def select_device(wanted: str, local_rank: int, *, keep_current: bool) -> RankDevice:
    """Make this rank's device the current one. With `keep_current`, a GPU that the script chose stays."""
    if wanted == "cpu":
        return CPU.select("cpu")
    if wanted == "mps":
        if not MPS.count():
            raise BadValue('device="mps", but torch sees no Apple GPU here. Use device="auto".')
        return MPS.select("mps")
    gpu = accelerators.gpu()
    was_in_use = gpu.is_in_use()
    if not was_in_use and gpu.is_built():
        _take_own_slice(gpu, local_rank)
    device = choose_device(wanted, local_rank, gpu.count())
    if device == "cpu":
        return CPU.select("cpu")
    # Device 0 is current by default, so only another one shows that the script has chosen.
    if was_in_use and keep_current and gpu.current() != 0:
        device = f"{gpu.name}:{gpu.current()}"
    return gpu.select(device)


def _take_own_slice(gpu: Accelerator, local_rank: int) -> None:
    variables = gpu.rank_variables(gpu.visible(os.environ), local_rank)
    if not variables:
        return
    if not gpu.driver_is_started():
        os.environ.update(variables)
    elif local_rank == 1:  # One warning for each node is enough.
        warn(
            "CUDA was started before nw.init(), as by torch.cuda.is_available(), so this node's ranks all use "
            "its first MIG slice. Call nw.init() first, or start the ranks with `nodewise run`."
        )


def torchs_own_choice(local_rank: int | None) -> str:
    """A device of the kind that torch prefers, for drop-ins whose originals take any kind. It is not selected."""
    import torch

    if not torch.accelerator.is_available():
        return "cpu"
    kind = torch.accelerator.current_accelerator()
    if local_rank is None:
        return str(kind)
    return f"{kind}:{local_rank % torch.accelerator.device_count()}"
