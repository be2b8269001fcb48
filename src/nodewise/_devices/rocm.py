"""AMD's GPUs. torch drives them under CUDA's and NCCL's names, so little but the way to find them differs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._base.debug import swallow
from .._base.variables import Env
from .cuda import CUDA_LIST, Cuda, parse_entries
from .protocol import GroupCounts

HIP_LIST = "HIP_VISIBLE_DEVICES"
ROCR_LIST = "ROCR_VISIBLE_DEVICES"


def is_amd(env: Env, root: Path) -> bool:
    """Unless it is told the vendor, Slurm sets both CUDA's and ROCR's list. Then only the driver tells."""
    if (root / "dev/nvidiactl").exists():
        return False
    has_only_rocr = ROCR_LIST in env and CUDA_LIST not in env
    return HIP_LIST in env or has_only_rocr or (root / "dev/kfd").exists()


class Rocm(Cuda):
    def __init__(self, root: Path) -> None:
        self._root = root

    def visible(self, env: Env) -> list[str]:
        # ROCR's list is applied first, and the other two count from 0 within it.
        if HIP_LIST in env:
            return parse_entries(env[HIP_LIST])
        # Slurm may copy ROCR's list to CUDA's, which then says nothing more.
        if CUDA_LIST in env and env[CUDA_LIST] != env.get(ROCR_LIST):
            return parse_entries(env[CUDA_LIST])
        count = len(parse_entries(env[ROCR_LIST])) if ROCR_LIST in env else self._count_in_driver()
        return [str(index) for index in range(count)]

    def variables_for(self, entries: Sequence[str]) -> dict[str, str]:
        listed = ",".join(entries) or "-1"  # HIP may take an empty list for no limit.
        return {CUDA_LIST: listed, HIP_LIST: listed}

    def recording_variables(self, env: Env) -> dict[str, str]:
        variables = super().recording_variables(env)
        variables.pop("TORCH_NCCL_ENABLE_TIMING", None)  # Only the counts would show it.
        return variables

    def memory_in_use(self, entries: Sequence[str]) -> int | None:
        return None

    def collective_counts(self) -> list[GroupCounts]:
        """Each look at the record makes RCCL dump its state, which can hang. So it is not polled."""
        return []

    def is_built(self) -> bool:
        import torch

        return bool(torch.version.hip)

    def _count_in_driver(self) -> int:
        """The driver also lists CPUs, and GPUs that a container or a cgroup keeps from us."""
        count = 0
        for path in self._root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
            with swallow(OSError):
                minor = re.search(r"^drm_render_minor ([1-9][0-9]*)", path.read_text(), re.MULTILINE)
                if minor:
                    os.close(os.open(self._root / f"dev/dri/renderD{minor[1]}", os.O_RDWR))
                    count += 1
        return count
