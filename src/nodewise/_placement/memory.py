"""How much memory a process may use, and how much of that is free. Both are in bytes."""

import os
from pathlib import Path

from .._base.debug import swallow
from .._base.variables import Env, number
from . import cgroups
from .cpus import cpus_of_step


def memory_limit(env: Env, root: Path = Path("/")) -> int:
    """The least of what the machine, this process's cgroups and its Slurm job allow."""
    megabytes = number(env, "SLURM_MEM_PER_NODE")
    if not megabytes:
        each = number(env, "SLURM_MEM_PER_CPU") or 0
        megabytes = each * (cpus_of_step(env) or 0)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), (megabytes or 0) << 20]
    for folder, is_version_1 in cgroups.levels("memory", root):
        with swallow(OSError, ValueError):  # no such level, or no limit
            limits.append(_limit_of(folder, is_version_1))
    return min(filter(None, limits))


def free_memory(root: Path = Path("/")) -> int:
    """On the node, and under the limit of each cgroup that this process is in."""
    import psutil

    rooms: list[int] = [psutil.virtual_memory().available]
    for folder, is_version_1 in cgroups.levels("memory", root):
        with swallow(OSError, ValueError, KeyError):  # no such level, or no limit
            rooms.append(_limit_of(folder, is_version_1) - _used_in(folder, is_version_1))
    return max(0, min(rooms))


def _limit_of(cgroup: Path, is_version_1: bool) -> int:
    return int((cgroup / ("memory.limit_in_bytes" if is_version_1 else "memory.max")).read_text())


def _used_in(cgroup: Path, is_version_1: bool) -> int:
    """The page cache gives way, so it does not count."""
    counts = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    names = ("total_rss", "total_shmem") if is_version_1 else ("anon", "shmem")
    return sum(int(counts[name]) for name in names)
