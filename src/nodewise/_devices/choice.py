"""Which device each rank takes, and which backend can join them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._base.errors import BadValue, NodeFault
from .._base.exit_hooks import per_process
from .._base.sockets import host_name
from .._base.text import counted, error_line, name_ranks, warn
from .._base.variables import shown
from .._placement.detect import detect
from . import accelerators
from .accelerators import MPS
from .gpus import BINDING_ADVICE, GPU_VARIABLES
from .protocol import Accelerator, RankDevice

# What users may ask for. "cuda" and "nccl" stand for the machine's GPUs and their backend, whoever made them.
DEVICES = "auto", "cpu", "cuda", "mps"
BACKENDS = "auto", "gloo", "nccl"


class _Obstacle(NamedTuple):
    """Why the ranks cannot use the GPUs' own backend."""

    reason: str
    is_surprising: bool


@dataclass
class _Selection:
    device: str | None = None  # what `select_device` chose for this process


_selection = per_process(_Selection())
_ON_CPUS = 'To train on CPUs, call nw.init(device="cpu").'


def _lists() -> str:
    return ", ".join(shown(os.environ, name) for name in GPU_VARIABLES if name in os.environ)


def choose_device(wanted: str, local_rank: int, gpus: int) -> str:
    if wanted == "cuda" and not gpus:
        lists = _lists()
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


def select_device(wanted: str, local_rank: int, *, keep_current: bool, is_in_job: bool = False) -> RankDevice:
    """Make this rank's device the current one. With `keep_current`, a GPU that the script chose stays.

    Raises a `NodeFault` if this rank was given a GPU that torch cannot use.
    """
    device = _find_device(wanted, local_rank, keep_current, is_in_job)
    try:
        selected = accelerators.of_type(device.partition(":")[0]).select(device)
    except RuntimeError as error:
        raise NodeFault(
            f"torch cannot open {device} on {host_name()} ({error_line(error)}). Check that GPU with "
            f"`nodewise doctor`, or leave the node out. {_ON_CPUS}"
        ) from error
    _selection.device = device
    return selected


def own_device() -> str:
    """This rank's device. Before `nw.init`, it is the one that that would choose, and it is not selected."""
    if _selection.device:
        return _selection.device
    gpu = accelerators.gpu()
    return _scripts_choice(gpu) or choose_device("auto", detect().local_rank or 0, gpu.count())


def _scripts_choice(gpu: Accelerator) -> str | None:
    """Device 0 is current by default, so only another one shows that the script has chosen."""
    if gpu.is_in_use() and gpu.current() != 0:
        return f"{gpu.name}:{gpu.current()}"
    return None


def _find_device(wanted: str, local_rank: int, keep_current: bool, is_in_job: bool) -> str:
    if wanted == "cpu":
        return "cpu"
    if wanted == "mps":
        if not MPS.count():
            raise BadValue('device="mps", but torch sees no Apple GPU here. Use device="auto".')
        return "mps"
    gpu = accelerators.gpu()
    chosen = _scripts_choice(gpu) if keep_current else None
    if chosen:
        return chosen
    if not gpu.is_in_use() and gpu.is_built():
        _take_own_slice(gpu, local_rank)
    usable = gpu.count()
    if local_rank >= usable:
        _check_missing_gpu(gpu, local_rank, usable, is_in_job)
    return choose_device(wanted, local_rank, usable)


def _check_missing_gpu(gpu: Accelerator, local_rank: int, usable: int, is_in_job: bool) -> None:
    """torch has no GPU of its own for this rank. That is a fault unless the rank was given none of its own."""
    held = gpu.visible(os.environ)
    is_sliced = bool(gpu.rank_variables(held, local_rank))  # A process can use only one slice.
    if not held or local_rank % len(held) < usable or (is_sliced and usable):
        return
    lists = _lists()
    if not (is_in_job or lists or gpu.is_built()):
        # Nobody gave these GPUs to the script. They are only in the machine, whose owner installed this torch.
        if local_rank == 0:
            warn(
                f"this torch is built for CPUs only, so the machine's {counted(len(held), 'GPU')} will be idle."
            )
        return
    if gpu.is_built():
        remedy = "Check the driver and the GPUs with `nodewise doctor`, or leave the node out."
    else:
        remedy = "Install a CUDA or ROCm build of torch, or ask for no GPUs."
    source = f" ({lists})" if lists else ""
    raise NodeFault(
        f"This job has {counted(len(held), 'GPU')} on {host_name()}{source}, but torch can use "
        f"{usable or 'none'}. {remedy} {_ON_CPUS}"
    )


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
