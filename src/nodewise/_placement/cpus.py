"""How many CPUs a process may keep busy: the least of what Slurm, its affinity mask and its cgroup allow."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path

from .._base.variables import Env, number
from . import cgroups
from .placement import Placement

_LIBRARIES = "OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "NUMBA", "RAYON"
# The variables that set the size of a library's pool of threads.
THREAD_POOLS = *(f"{name}_NUM_THREADS" for name in _LIBRARIES), "VECLIB_MAXIMUM_THREADS", "POLARS_MAX_THREADS"


def affinity() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpus_of_step(env: Env = os.environ) -> int | None:
    """What the scheduler gave this process's step, or else its batch script, on this node."""
    return number(env, "SLURM_CPUS_ON_NODE") or number(env, "NODEWISE_NODE_CPUS")


def cpus_of_task(env: Env = os.environ) -> int | None:
    """What the job asked for each task. Under another launcher than srun, that task is the whole launcher."""
    return number(env, "SLURM_CPUS_PER_TASK")


def usable_cpus() -> int:
    """What this process may use when its neighbours are idle."""
    limits = [len(affinity()), cgroup_limit(), _users_limit(os.environ), cpus_of_step()]
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        limits.append(cpus_of_task())
    return _least(limits)


def cpu_share(placement: Placement, masks: Sequence[Collection[int]] | None = None) -> int:
    """This rank's share. `masks` are those of all its node's ranks; without them, all are taken to be alike."""
    mask = affinity()
    masks = masks or [mask] * (placement.local_world_size or 1)
    return share(mask, masks, cgroup_limit(), placement.launcher, os.environ)


def node_cpus(masks: Sequence[Collection[int]], machine: int, quota: float | None, env: Env) -> int:
    """The CPUs of one node's ranks together. Slurm's count holds unless a mask or a quota binds them."""
    granted = cpus_of_step(env)
    usable = len(set().union(*masks))
    if granted and usable >= machine:
        total = _least([granted, quota])
    else:
        total = max(len(masks), _least([granted, quota, usable]))
    each = _users_limit(env)
    return min(total, each * len(masks)) if each else total


def share(
    mask: Collection[int], masks: Sequence[Collection[int]], quota: float | None, launcher: str, env: Env
) -> int:
    users = Counter(cpu for other in masks for cpu in other)
    # A CPU that is in several ranks' masks counts in part for each.
    unshared = float(sum(Fraction(1, users[cpu] or 1) for cpu in mask))
    limits = [unshared, _users_limit(env)]
    limits += [total / len(masks) for total in (quota, cpus_of_step(env)) if total]
    if launcher == "slurm":
        limits.append(cpus_of_task(env))
    return _least(limits)


def _users_limit(env: Env) -> int | None:
    return number(env, "NODEWISE_CPUS", least=1)


def _least(limits: Sequence[float | None]) -> int:
    """The tightest of the limits that are set, in whole CPUs, and never less than one."""
    return max(1, int(min(limit for limit in limits if limit)))


def cgroup_limit(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota on this process's cgroup and its ancestors, in version 1 or 2."""
    quotas = []
    for folder, is_version_1 in cgroups.levels("cpu", root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_version_1 else ["cpu.max"]
        try:
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such level in this container, or "max"
            continue
        if quota > 0:
            quotas.append(quota / period)
    return min(quotas, default=None)
