"""NVIDIA's GPUs, which NCCL joins."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.debug import swallow
from .._base.variables import Env
from . import torch_private
from .protocol import GroupCounts, HostCopy, RankDevice

if TYPE_CHECKING:
    import torch

CUDA_LIST = "CUDA_VISIBLE_DEVICES"

_MEMORY_TOLD_WITHIN = 3  # seconds
_CAPTURE_MODE_THREAD_LOCAL = 1


class Cuda:
    name = "cuda"
    backend = "nccl"
    is_asynchronous = True

    def visible(self, env: Env) -> list[str]:
        if CUDA_LIST in env:
            return parse_entries(env[CUDA_LIST])
        return parse_listing(_listing())

    def variables_for(self, entries: Sequence[str]) -> dict[str, str]:
        return {CUDA_LIST: ",".join(entries)}

    def rank_variables(self, entries: Sequence[str], local_rank: int) -> dict[str, str]:
        """CUDA shows a process only the first of several MIG slices, so each rank must be given its own."""
        if len(entries) > 1 and any(entry.startswith("MIG-") for entry in entries):
            return {CUDA_LIST: entries[local_rank % len(entries)]}
        return {}

    def recording_variables(self, env: Env) -> dict[str, str]:
        wanted = torch_private.record_size(env)
        # Timing shows whose GPU has not reached a collective. With a single connection to the GPU, as Megatron
        # asks for, its events would keep collectives from overlapping other kernels.
        if env.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1":
            wanted["TORCH_NCCL_ENABLE_TIMING"] = "1"
        return {name: value for name, value in wanted.items() if name not in env}

    def memory_in_use(self, entries: Sequence[str]) -> int | None:
        """The driver's list of processes would not do, because its ids mean nothing inside a container."""
        query = "--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={','.join(entries)}"
        with swallow(OSError, subprocess.SubprocessError, ValueError):
            answer = subprocess.run(
                ["nvidia-smi", *query], capture_output=True, check=True, timeout=_MEMORY_TOLD_WITHIN
            )
            mebibytes = sum(map(int, answer.stdout.split()))
            return mebibytes << 20
        return None

    def driver_versions(self) -> dict[str, str]:
        with swallow(OSError):
            version = re.search(r"\d+\.\d+[\d.]*", Path("/proc/driver/nvidia/version").read_text())
            if version:
                return {"NVIDIA driver": version[0]}
        return {}

    def driver_is_started(self) -> bool:
        """`torch.cuda.is_available()` starts it, and leaves `is_initialized()` false. So the driver is asked."""
        import ctypes

        with swallow(OSError, AttributeError):
            status: int = _loaded_driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
            return status == 0
        return False

    def is_in_use(self) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and bool(torch.cuda.is_initialized())

    def is_built(self) -> bool:
        import torch

        return bool(torch.version.cuda)

    def library_versions(self) -> dict[str, str]:
        import torch

        builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
        versions = {name: version for name, version in builds.items() if version}
        if self.is_in_use() and torch.distributed.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return versions

    def count(self) -> int:
        import torch

        # The count alone may come from NVML, which also lists GPUs that the driver cannot start.
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def current(self) -> int:
        import torch

        return torch.cuda.current_device()

    def select(self, device: str) -> RankDevice:
        import torch

        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        if "MIG" in properties.name:
            # Slices of one card may report the card's UUID, so this rank's list tells them apart.
            return RankDevice(device, f"{properties.uuid}{os.environ.get(CUDA_LIST, '')}", is_slice=True)
        # NCCL takes ranks that name different hosts for ranks on different GPUs, even on one card.
        identity = f"{properties.uuid}{os.environ.get('NCCL_HOSTID', '')}"
        return RankDevice(device, identity, sees_one=self.count() == 1)

    def model(self, device: str) -> str:
        import torch

        return torch.cuda.get_device_name(device)

    def generator_state(self) -> "torch.Tensor | None":
        import torch

        # Asking about a GPU makes a context on it. So only the current one is asked, and only if it has one.
        return torch.cuda.get_rng_state() if self.is_in_use() else None

    def set_generator_state(self, state: "torch.Tensor") -> None:
        import torch

        torch.cuda.init()  # Otherwise torch queues the state, and applies an earlier manual_seed() after it.
        torch.cuda.set_rng_state(state)

    def holds(self, tensor: "torch.Tensor") -> bool:
        return tensor.is_cuda

    def pin(self, address: int, size: int) -> bool:
        import torch

        status = torch.cuda.cudart().cudaHostRegister(address, size, 0)
        if int(status) == 0:
            return True
        # CUDA reports the refusal again at the next kernel, which must not be one of the script's.
        with swallow(RuntimeError):
            torch.zeros(1, device="cuda").add_(1)
        return False

    def unpin(self, address: int) -> None:
        import torch

        torch.cuda.cudart().cudaHostUnregister(address)

    def copy_out(self, copies: Sequence[HostCopy]) -> Callable[[], None]:
        import torch

        devices = {copy.source.device for copy in copies}
        for device in devices:
            stream = _copying_stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for source, target in copies:
                    if source.device == device:
                        target.copy_(source, non_blocking=True)

        def wait() -> None:
            for device in devices:
                _copying_stream(device).synchronize()

        return wait

    def copy_in(self, tensor: "torch.Tensor", device: str) -> "torch.Tensor":
        return tensor.to(device)

    def read_later(self, tensor: "torch.Tensor") -> Callable[[], float]:
        import torch

        on_host = tensor.to("cpu", non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # Its waiter sleeps, where another would spin.
        copied.record(torch.cuda.current_stream(tensor.device))

        def read() -> float:
            _stand_apart_from_captures()
            copied.synchronize()
            return float(on_host)

        return read

    def synchronize(self) -> None:
        import torch

        # A script need not have made its GPU the current one, and waiting for another would make a context there.
        used = _with_memory()
        for index in used:
            torch.cuda.synchronize(index)
        if not used:
            torch.cuda.synchronize()

    def is_idle(self) -> bool:
        import torch

        used = _with_memory()
        return bool(used) and all(torch.cuda.default_stream(index).query() for index in used)

    def mark(self) -> Any:
        import torch

        if torch.cuda.is_current_stream_capturing():  # The event would become a part of the script's graph.
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first: Any, second: Any) -> float | None:
        if not (second.query() and first.query()):
            return None
        return float(first.elapsed_time(second)) / 1000

    def collectives_begun(self, group: Any) -> int | None:
        return torch_private.sequence_number(group)

    def collective_counts(self) -> list[GroupCounts]:
        return torch_private.recorded_counts(self.backend)

    def finished_collectives(self) -> list[str] | None:
        # Reading the names queries the events of pending collectives. That would spoil a graph that another
        # thread is capturing.
        is_pending = any(count.begun > count.ended for count in self.collective_counts())
        if is_pending and not _stand_apart_from_captures():
            return []
        return torch_private.recorded_names(self.backend)


def _loaded_driver() -> Any:
    """Raises OSError unless the process has loaded it already."""
    import ctypes

    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)


def _stand_apart_from_captures() -> bool:
    """Let this thread query events while another captures a graph, as NCCL's watchdog does. False if it may not."""
    import ctypes

    with swallow(OSError, AttributeError):
        mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
        status: int = _loaded_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return status == 0
    return False


def _with_memory() -> list[int]:
    """The GPUs on which this process has tensors, or has had some."""
    import torch

    return [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]


@functools.cache
def _copying_stream(device: "torch.device") -> "torch.cuda.Stream":
    import torch

    return torch.cuda.Stream(device)


def parse_entries(listed: str) -> list[str]:
    """A driver stops reading its list at the first entry that is no device, such as -1 or Slurm's NoDevFiles."""
    entries = (entry.strip() for entry in listed.split(","))
    return list(takewhile(lambda entry: re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry), entries))


def _listing() -> str:
    """The output of `nvidia-smi -L`, or nothing."""
    with swallow(OSError, subprocess.TimeoutExpired):
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    return ""


def parse_listing(text: str) -> list[str]:
    """Whole GPUs by index. A GPU that is cut into MIG slices gives those instead, by UUID."""
    devices = []
    blocks = re.split(r"^GPU [0-9]+:", text, flags=re.MULTILINE)[1:]
    for index, block in enumerate(blocks):
        slices = re.findall(r"UUID: (MIG-[^)\s]+)", block)
        devices += slices or [str(index)]
    return devices
