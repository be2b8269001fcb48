"""The GPUs that this process may use, found without importing torch or starting CUDA."""

import os
import re
import subprocess
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from .._base.debug import swallow
from .._base.variables import Env

GPU_VARIABLES = _CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
BINDING_ADVICE = (
    "If Slurm hides a node's other GPUs from each task, as --gpus-per-task can, NCCL may fail with 'invalid device "
    "ordinal'. Ask with --gpus-per-node, or add --gpu-bind=none or (from Slurm 23.11) "
    "--gres-flags=allow-task-sharing, or start the ranks with `nodewise run`."
)


def visible_gpus(env: Env = os.environ, root: Path = Path("/")) -> list[str]:
    """One entry for each, as `gpu_variables` takes them."""
    if not _is_amd(env, root):
        return _entries(env[_CUDA]) if _CUDA in env else parse_listing(listing())
    # ROCR's list is applied first, and the other two count from 0 within it. Slurm may copy it to CUDA's.
    if _HIP in env or env.get(_CUDA) not in (None, env.get(_ROCR)):
        return _entries(env[_HIP] if _HIP in env else env[_CUDA])
    return [str(index) for index in range(len(_entries(env[_ROCR])) if _ROCR in env else _amd_count(root))]


def gpu_variables(gpus: Sequence[str], env: Env = os.environ, root: Path = Path("/")) -> dict[str, str]:
    """What to add to a child's environment, so that it sees only these entries of `visible_gpus()`."""
    if _is_amd(env, root):
        return dict.fromkeys([_CUDA, _HIP], ",".join(gpus) or "-1")  # HIP may take an empty list for no limit
    return {_CUDA: ",".join(gpus)}


def slice_variables(gpus: Sequence[str], local_rank: int) -> dict[str, str]:
    """CUDA shows a process only the first of several MIG slices, so each rank must be given its own."""
    if len(gpus) > 1 and any(name.startswith("MIG-") for name in gpus):
        return {_CUDA: gpus[local_rank % len(gpus)]}
    return {}


def _is_amd(env: Env, root: Path) -> bool:
    """Unless it is told the vendor, Slurm sets both CUDA's and ROCR's list. Then only the driver tells."""
    if (root / "dev/nvidiactl").exists():
        return False
    return _HIP in env or (_ROCR in env and _CUDA not in env) or (root / "dev/kfd").exists()


def _entries(listed: str) -> list[str]:
    # A driver stops reading at the first entry that is no device, such as -1 or Slurm's NoDevFiles.
    entries = (entry.strip() for entry in listed.split(","))
    return list(takewhile(lambda entry: re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry), entries))


def _amd_count(root: Path) -> int:
    """The driver also lists CPUs, and GPUs that a container or a cgroup keeps from us."""
    count = 0
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with swallow(OSError):
            if minor := re.search(r"^drm_render_minor ([1-9][0-9]*)", path.read_text(), re.MULTILINE):
                os.close(os.open(root / f"dev/dri/renderD{minor[1]}", os.O_RDWR))
                count += 1
    return count


def listing() -> str:
    """The output of `nvidia-smi -L`, or nothing."""
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def parse_listing(text: str) -> list[str]:
    """Whole GPUs by index. A GPU that is cut into MIG slices gives those instead, by UUID."""
    devices = []
    for index, block in enumerate(re.split(r"^GPU [0-9]+:", text, flags=re.MULTILINE)[1:]):
        devices += re.findall(r"UUID: (MIG-[^)\s]+)", block) or [str(index)]
    return devices
