"""Slurm as a `ClusterScheduler`: what its variables say about this process, and the way to the rest."""

import re

from ..._base.debug import swallow
from ..._base.variables import Env, text
from ..._placement.hostlist import expand_counts, expand_hosts
from ..jobs import OwnJob
from ..protocols import Allocation, Holdings, Queue
from . import addresses, allocation, gres, variables
from .controller import SlurmError, ask
from .queue import SlurmQueue


class SlurmScheduler:
    def own_job(self, env: Env) -> OwnJob | None:
        return variables.own_job(env)

    def allocation(self, env: Env) -> Allocation | None:
        return allocation.allocation(env)

    def queue(self, cluster: str) -> Queue:
        return SlurmQueue(cluster)

    def given_hosts(self, env: Env) -> list[str]:
        return expand_hosts(env.get("SLURM_JOB_NODELIST", ""), "SLURM_JOB_NODELIST")

    def node_name(self, env: Env) -> str | None:
        return text(env, "SLURMD_NODENAME")

    def node_number(self, env: Env) -> int:
        return variables.count(env, "SLURM_NODEID", default=0)

    def address(self, host: str) -> str:
        return addresses.address(host)

    def daemon_port(self) -> int:
        return addresses.SLURMD_PORT

    def tasks_behind(self, program: str, env: Env) -> list[int] | None:
        if program != "srun":
            return None
        with swallow(SlurmError):
            listing = ask("scontrol", "listpids", env.get("SLURM_JOB_ID", ""))
            # The columns are the pid, the job, the step and the task. Only a task of a step has numbers in all.
            return [int(pid) for pid in re.findall(r"^ *(\d+) +\S+ +\d+ +\d+\b", listing, re.MULTILINE)]
        return []

    def unused_tasks(self, env: Env) -> str | None:
        return allocation.unused_tasks(env)

    def holdings(self, env: Env) -> Holdings:
        layout = text(env, "SLURM_JOB_CPUS_PER_NODE")
        counts = expand_counts(layout, "SLURM_JOB_CPUS_PER_NODE") if layout else []
        cpus = dict(zip(self.given_hosts(env), counts, strict=False))
        one_thread = env.get("SLURM_HINT") == "nomultithread" or env.get("SLURM_THREADS_PER_CORE") == "1"
        return Holdings(cpus, allocation.other_components(env), one_thread)

    def held_gpus(self, env: Env) -> dict[str, int]:
        return gres.held(env).gpus

    def withholds_gpus(self, env: Env) -> bool:
        return gres.are_withheld(env)
