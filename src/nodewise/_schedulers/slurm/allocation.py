"""The Slurm allocation that an sbatch script or a salloc shell may spread work over."""

import functools
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..._base import sockets
from ..._base.debug import debug, swallow
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import listed, warn
from ..._base.variables import Env, number, shown, text
from ..._placement.detect import may_spread
from ..._placement.hostlist import expand_counts, expand_hosts
from ..._placement.launchers.slurm import step_id
from ..container import Container
from ..jobs import JobPhase
from ..local import LocalAllocation
from ..protocols import StepCommand
from ..relay.plan import Carrier, RelayPlan, relayed
from . import addresses
from .controller import SlurmError
from .queue import SlurmQueue
from .srun import beside_step, per_node_step
from .variables import own_job

# Slurm gives each node of a step its own values of these.
_HOST_VARIABLES = (
    "SLURMD_NODENAME",
    *(f"SLURM_{name}" for name in ("NODEID", "PROCID", "LOCALID", "CPUS_ON_NODE", "STEPID", "STEP_ID")),
    *(f"SLURM_STEP_{name}" for name in ("NUM_TASKS", "NUM_NODES", "NODELIST", "TASKS_PER_NODE")),
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class SlurmAllocation:
    """An `Allocation`."""

    job_id: str
    hosts: list[str]
    cpus: list[int]
    container: Container = Container()  # noqa: RUF009  (It is a tuple.)

    def inside(self, container: Container) -> "SlurmAllocation":
        return replace(self, container=container)

    def step(
        self,
        command: Sequence[str],
        hosts: Sequence[str] | None = None,
        name: str = "",
        *,
        is_pool: bool = False,
    ) -> StepCommand:
        hosts = list(hosts or self.hosts)
        # Where there is an srun we use it even for one node, because Slurm sends its warnings only to steps.
        is_only_here = self.hosts == [text(os.environ, "SLURMD_NODENAME")]
        if is_only_here and not self.container.step_options and not shutil.which("srun"):
            return LocalAllocation(self.hosts, self.cpus, self.container).step(command)
        srun, env = per_node_step(self.hosts, hosts, name)
        debug(f"a step is to run as `{' '.join(srun)} ...`")
        if not self.container.is_given:
            return StepCommand([*srun, *command], env, "srun")
        carrier = Carrier([*srun, *self.container.step_options], hosts, number_variable="SLURM_NODEID")
        step = relayed(RelayPlan(list(command), [carrier], self.container, _HOST_VARIABLES), env, "srun")
        if self.container.prefix or self.container.step_options:
            return step._replace(outside=beside_step(self.hosts, hosts))
        return step

    def probe(self, host: str) -> sockets.Answer:
        """A refusal at slurmd's port shows life too, since a site may use another port."""
        return sockets.probe(addresses.address(host), addresses.SLURMD_PORT)

    def living_hosts(self) -> list[str]:
        if len(self.hosts) == 1:
            return self.hosts
        with swallow(NodewiseError):
            held = set(SlurmQueue().hosts(self.job_id))
            return [host for host in self.hosts if host in held] or self.hosts
        return self.hosts

    def is_paused(self) -> bool:
        with swallow(SlurmError):
            return any(part.phase is JobPhase.PAUSED for part in SlurmQueue().describe(self.job_id))
        return False


def allocation(env: Env) -> SlurmAllocation | None:
    """`None` outside Slurm, and in a step, a rank or a task, whose share is already fixed."""
    job = own_job(env)
    hosts = text(env, "SLURM_JOB_NODELIST")
    if not job or not hosts or step_id(env) is not None or not may_spread(env):
        return None
    names = expand_hosts(hosts, "SLURM_JOB_NODELIST")
    cpus = expand_counts(env.get("SLURM_JOB_CPUS_PER_NODE", ""), "SLURM_JOB_CPUS_PER_NODE")
    if len(cpus) != len(names):
        raise BadValue(
            f"{shown(env, 'SLURM_JOB_CPUS_PER_NODE')} does not fit {shown(env, 'SLURM_JOB_NODELIST')}. One may "
            "be inherited from another job: submit with `nodewise submit`, or unset the SLURM_* variables first."
        )
    idle = other_components(env)
    if idle:
        _warn_once(
            f"this job is heterogeneous, and only its first component is used, so {listed(idle)} will be idle. "
            "Ask for all its nodes in one component, without `:`."
        )
    return SlurmAllocation(job.id, names, cpus)


_warn_once = functools.cache(warn)


def other_components(env: Env) -> list[str]:
    """The nodes that a heterogeneous job holds beyond those of its first component."""
    if env.get("SLURM_JOB_ID_HET_GROUP_0") != env.get("SLURM_JOB_ID"):
        return []  # The variables are inherited from a heterogeneous job that submitted this one.
    names = sorted(name for name in env if re.fullmatch(r"SLURM_JOB_NODELIST_HET_GROUP_[1-9]\d*", name))
    return [host for name in names for host in expand_hosts(env[name], name)]


def unused_tasks(env: Env) -> str | None:
    """A warning for a single process in an allocation that was made for more."""
    in_step = step_id(env) is not None
    if in_step or not text(env, "SLURM_JOB_ID") or text(env, "NODEWISE_TASK", "NODEWISE_LAUNCHER"):
        return None
    nodes = number(env, "SLURM_JOB_NUM_NODES") or 1
    tasks = number(env, "SLURM_NTASKS") or nodes * (number(env, "SLURM_NTASKS_PER_NODE") or 1)
    others = len(other_components(env))
    nodes += others
    tasks += others
    if tasks <= 1:
        return None
    return (
        f"this job has {tasks} tasks on {nodes} node(s), but this script runs as one process, so the other "
        f"{tasks - 1} are unused. Start it with `srun python` or `nodewise run` to use them."
    )
