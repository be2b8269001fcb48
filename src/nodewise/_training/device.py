"""Which device each rank takes, and which backend can join them."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.text import name_ranks, warn
from .._base.variables import shown
from .._placement.gpus import BINDING_ADVICE, GPU_VARIABLES, slice_variables, visible_gpus

DEVICES = "auto", "cpu", "cuda", "mps"
BACKENDS = "auto", "gloo", "nccl"


class RankDevice(NamedTuple):
    """One rank's device."""

    device: str
    gpu: str | None = None  # the same for all ranks on one GPU, whatever index they know it by
    is_slice: bool = False
    sees_one: bool = False  # whether its GPU is the only one that it sees


def choose_device(wanted: str, local_rank: int, gpus: int) -> str:
    if wanted == "cuda" and not gpus:
        lists = ", ".join(shown(os.environ, name) for name in GPU_VARIABLES if name in os.environ)
        raise BadValue(
            f'device="cuda", but torch sees no GPU ({lists or "CUDA_VISIBLE_DEVICES is unset"}). Ask Slurm for '
            'GPUs, install a CUDA or ROCm build of torch, or use device="auto".'
        )
    # With --gpus-per-task each rank sees one GPU, which is device 0 whatever its local rank.
    return f"cuda:{local_rank % gpus}" if gpus and wanted != "cpu" else "cpu"


def choose_backend(
    wanted: str, devices: Sequence[RankDevice], hosts: Sequence[str]
) -> tuple[str, str | None]:
    """The backend, and a warning if it is slower than the user may expect, or may fail."""
    users = Counter(own.gpu for own in devices)
    on_cpu = [rank for rank, own in enumerate(devices) if own.gpu is None]
    sharing = [rank for rank, own in enumerate(devices) if own.gpu and users[own.gpu] > 1]
    sliced = [rank for rank, own in enumerate(devices) if own.is_slice]
    obstacle, surprising = None, False
    if on_cpu:
        obstacle, surprising = f"there is no GPU for {name_ranks(on_cpu, hosts)}", len(on_cpu) < len(devices)
    elif sharing:
        obstacle, surprising = f"{name_ranks(sharing, hosts)} share GPUs", True
    elif sliced:
        obstacle = f"there is only a MIG slice for {name_ranks(sliced, hosts)}"
    if wanted == "nccl" and obstacle:
        raise BadValue(f'backend="nccl" needs a whole GPU for each rank, but {obstacle}. Use backend="auto".')
    if wanted == "gloo":
        return wanted, None
    if surprising:
        return "gloo", f"{obstacle}, so the ranks use gloo, which is slower than NCCL. Run one rank per GPU."
    if obstacle:
        return "gloo", None
    neighbours = Counter(hosts)
    if bound := [rank for rank, host in enumerate(hosts) if neighbours[host] > 1 and devices[rank].sees_one]:
        return "nccl", f"{name_ranks(bound, hosts)} each see only their own GPU. {BINDING_ADVICE}"
    return "nccl", None


def select_device(torch: Any, wanted: str, local_rank: int, *, keep_current: bool) -> RankDevice:
    """Make this rank's device the current one. With `keep_current`, a GPU that the script chose stays."""
    if wanted == "cpu":
        return RankDevice("cpu")
    if wanted == "mps":
        if not torch.backends.mps.is_available():
            raise BadValue('device="mps", but torch sees no Apple GPU here. Use device="auto".')
        return RankDevice("mps")
    in_use = torch.cuda.is_initialized()
    if not in_use and torch.version.cuda and (own_slice := slice_variables(visible_gpus(), local_rank)):
        if not _driver_is_started():
            os.environ.update(own_slice)
        elif local_rank == 1:
            warn(
                "CUDA was started before nw.init(), as by torch.cuda.is_available(), so this node's ranks all use "
                "its first MIG slice. Call nw.init() first, or start the ranks with `nodewise run`."
            )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = choose_device(wanted, local_rank, count)
    if device == "cpu":
        return RankDevice("cpu")
    # Device 0 is current by default, so only another one shows that the script has chosen.
    if in_use and keep_current and torch.cuda.current_device():
        device = f"cuda:{torch.cuda.current_device()}"
    torch.cuda.set_device(device)
    properties = torch.cuda.get_device_properties(device)
    is_slice = "MIG" in properties.name
    # Slices of one card may report the card's UUID.
    detail = os.environ.get("CUDA_VISIBLE_DEVICES", "") if is_slice else ""
    return RankDevice(device, f"{properties.uuid}{detail}", is_slice, sees_one=count == 1 and not is_slice)


def _driver_is_started() -> bool:
    """The driver reads its list of devices once. torch's `is_initialized` does not show that it has."""
    import ctypes

    with swallow(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    return False
