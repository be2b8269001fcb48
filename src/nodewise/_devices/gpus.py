"""The GPUs that this process may use, found without importing torch or starting a driver."""

import os
from collections.abc import Sequence
from pathlib import Path

from .._base.variables import Env
from . import accelerators
from .cuda import CUDA_LIST
from .rocm import HIP_LIST, ROCR_LIST

GPU_VARIABLES = CUDA_LIST, HIP_LIST, ROCR_LIST
BINDING_ADVICE = (
    "If Slurm hides a node's other GPUs from each task, as --gpus-per-task can, NCCL may fail with 'invalid device "
    "ordinal'. Ask with --gpus-per-node, or add --gpu-bind=none or (from Slurm 23.11) "
    "--gres-flags=allow-task-sharing, or start the ranks with `nodewise run`."
)


def visible_gpus(env: Env = os.environ, root: Path = Path("/")) -> list[str]:
    """One entry for each, as `gpu_variables` takes them."""
    return accelerators.gpu(env, root).visible(env)


def gpu_variables(gpus: Sequence[str], env: Env = os.environ, root: Path = Path("/")) -> dict[str, str]:
    """What to add to a child's environment, so that it sees only these entries of `visible_gpus()`."""
    return accelerators.gpu(env, root).variables_for(gpus)


def slice_variables(gpus: Sequence[str], local_rank: int) -> dict[str, str]:
    """What to add to a rank's environment, if these entries are slices of which a process sees only one."""
    return accelerators.gpu().rank_variables(gpus, local_rank)
