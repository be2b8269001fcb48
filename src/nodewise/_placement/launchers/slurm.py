"""Slurm steps. Only the SLURM_STEP_* variables describe the step: the others may describe the whole job."""

from ..._base.errors import BadValue
from ..._base.variables import Env, number, shown, text
from ..hostlist import expand_counts, expand_hosts
from .family import Family

SCRATCH_VARIABLE = "SLURM_TMPDIR"  # Some sites name a job's folder on its node's own disk by it.

# From here up, and below zero, are the ids of the batch, extern and interactive steps: one process each.
_SPECIAL_IDS = 0xFFFFFFF0


def step_id(env: Env) -> int | None:
    """The number of the step, if `srun` started this process or its ancestor."""
    value = text(env, "SLURM_STEP_ID")
    if value is None or not text(env, "SLURM_STEP_NUM_TASKS") or (value[0] == "-" and value[1:].isdecimal()):
        return None
    step = number(env, "SLURM_STEP_ID")
    return step if step is not None and step < _SPECIAL_IDS else None


def step_name(env: Env) -> str:
    """Tells this step from every other step and attempt; empty outside a step."""
    names = "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"
    return "" if step_id(env) is None else ".".join(env.get(name, "") for name in names)


def step_hosts(env: Env) -> list[str]:
    return expand_hosts(env.get("SLURM_STEP_NODELIST", ""), "SLURM_STEP_NODELIST")


def _local_size(env: Env) -> dict[str, tuple[int, str]]:
    def conflict(one: str, other: str) -> BadValue:
        return BadValue(
            f"{shown(env, one)} contradicts {shown(env, other)}. One may be inherited from the job that "
            "submitted this one: submit with `nodewise submit`, or unset the SLURM_* variables first."
        )

    nodes = number(env, "SLURM_STEP_NUM_NODES")
    node = number(env, "SLURM_NODEID")
    hosts = step_hosts(env)
    if hosts and nodes not in (None, len(hosts)):
        raise conflict("SLURM_STEP_NODELIST", "SLURM_STEP_NUM_NODES")
    layout = text(env, "SLURM_STEP_TASKS_PER_NODE")
    if layout:
        counts = expand_counts(layout, "SLURM_STEP_TASKS_PER_NODE")
        if sum(counts) != number(env, "SLURM_STEP_NUM_TASKS"):
            raise conflict("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS")
        if nodes not in (None, len(counts)):
            raise conflict("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_NODES")
        if node is not None:
            if node >= len(counts):
                raise conflict("SLURM_NODEID", "SLURM_STEP_TASKS_PER_NODE")
            return {"local_world_size": (counts[node], "SLURM_STEP_TASKS_PER_NODE")}
    ranks = text(env, "SLURM_GTIDS")
    return {"local_world_size": (ranks.count(",") + 1, "SLURM_GTIDS")} if ranks else {}


SLURM = Family(
    "slurm",
    lambda env: step_id(env) is not None,
    {
        "rank": ["SLURM_PROCID"],
        "world_size": ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],  # the second is for NODEWISE_LAUNCHER=slurm
        "local_rank": ["SLURM_LOCALID"],
        "node_rank": ["SLURM_NODEID"],
        "num_nodes": ["SLURM_STEP_NUM_NODES"],
    },
    derive=_local_size,
    markers=["SLURM_STEP_ID", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"],
)
