"""What Slurm's variables say about the job that this process is in."""

from ..._base.variables import Env, text
from ..jobs import OwnJob


def own_job(env: Env) -> OwnJob | None:
    number = text(env, "SLURM_JOB_ID")
    if not number:
        return None
    # One element of an array has the array's id as its number, and Slurm takes that to mean all elements.
    array = text(env, "SLURM_ARRAY_JOB_ID")
    index = text(env, "SLURM_ARRAY_TASK_ID")
    return OwnJob(
        id=f"{array}_{index}" if array and index else number,
        number=number,
        cluster=env.get("SLURM_CLUSTER_NAME"),
        restarts=count(env, "SLURM_RESTART_COUNT", default=0),
        is_batch=env.get("ENVIRONMENT") == "BATCH" or bool(text(env, "NODEWISE_RUN_BATCH")),
        node_count=count(env, "SLURM_JOB_NUM_NODES", default=1),
        step=text(env, "SLURM_STEP_ID"),
        user=text(env, "SLURM_JOB_UID"),
        started=env.get("SLURM_JOB_START_TIME"),
    )


def count(env: Env, name: str, default: int) -> int:
    """These are read while a job fails or ends, so a malformed one must not raise. `detect` reports it."""
    value = text(env, name) or ""
    return int(value) if value.isdecimal() and len(value) <= 10 else default
