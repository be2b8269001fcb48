"""Whether the scheduler shows each task only GPUs of its own, which it may then number from 0."""

import os

from .._base.variables import Env

BINDING_VARIABLES = "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"


def gpu_scope(env: Env = os.environ) -> str:
    """Two processes on one machine mean the same GPU by the same number only if this is equal for them."""
    job = env.get("SLURM_JOB_ID", "")
    for name in *BINDING_VARIABLES, "SLURM_TRES_PER_TASK":
        binding = f"{name}={env.get(name)}".lower()
        if name in env and "gpu" in binding and "none" not in binding:
            return f"{job}.{env.get('SLURM_PROCID')}"
    return job
