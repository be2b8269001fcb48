"""The one way to the scheduler that this process runs under, and to its job, allocation and queue.

Import the module and not its functions, as in `current.own_job()`. Nothing is cached, so the answers follow the
environment. Only `address`, `tasks_behind` and those about GPUs may ask the scheduler, and so take time.
"""

import os
import socket
from collections.abc import Sequence

from .._base.variables import Env
from .jobs import OwnJob
from .local import LocalAllocation
from .protocols import Allocation, ClusterScheduler, Holdings, Queue
from .slurm.scheduler import SlurmScheduler
from .ssh import scheduler as ssh
from .ssh.allocation import SshAllocation

_SLURM = SlurmScheduler()
_SSH = ssh.SshScheduler(_SLURM.queue)


def scheduler() -> ClusterScheduler:
    """It is chosen by the variables that it sets. Outside any job it is Slurm, to which jobs are submitted."""
    if not _SLURM.own_job(os.environ) and ssh.is_here(os.environ):
        return _SSH
    return _SLURM


def machines(hosts: Sequence[str]) -> Allocation:
    """Hosts that the user names, whatever job this process is in."""
    ssh.check_hosts(hosts)
    return SshAllocation(list(hosts), [0] * len(hosts), is_a_job=bool(given_hosts()))


def this_machine() -> Allocation:
    """For a step that needs only a container."""
    return LocalAllocation([socket.gethostname()], [0])


def own_job(env: Env = os.environ) -> OwnJob | None:
    """The job that this process is in. None where there is no queue to go back to. Never raises."""
    return scheduler().own_job(env)


def allocation(env: Env = os.environ) -> Allocation | None:
    """The hosts to spread work over. None outside a job, and in a step, a rank or a task, whose share is fixed."""
    return scheduler().allocation(env)


def queue(cluster: str = "") -> Queue:
    """The queue of that cluster, or else of the one that this process's job is in or would be submitted to."""
    return scheduler().queue(cluster)


def given_hosts(env: Env = os.environ) -> list[str]:
    """The hosts that this process's job was given, with any that it has lost since. Empty outside a job."""
    return scheduler().given_hosts(env)


def node_name(env: Env = os.environ) -> str | None:
    """The scheduler's name for this machine. None if it did not start us here, as on a login node."""
    return scheduler().node_name(env)


def node_number(env: Env = os.environ) -> int:
    """This machine's place among the hosts of its step, from 0."""
    return scheduler().node_number(env)


def address(host: str) -> str:
    """What to connect to, to reach the host that the scheduler knows by this name. Never raises."""
    return scheduler().address(host)


def daemon_port() -> int:
    """The port on which the scheduler's hosts usually listen. A site may well use another."""
    return scheduler().daemon_port()


def tasks_behind(program: str, env: Env = os.environ) -> list[int] | None:
    """If `program` names the one that runs a step, the ids of the processes that steps have on this machine.

    They are not its descendants, though it hands its signals on to them. The list is empty if the scheduler does
    not say. For any other program this is None.
    """
    return scheduler().tasks_behind(program, env)


def unused_tasks(env: Env = os.environ) -> str | None:
    """A warning for a single process in a job that was made for more."""
    return scheduler().unused_tasks(env)


def holdings(env: Env = os.environ) -> Holdings:
    """For telling what is idle. Unlike `allocation`, this answers in a step too. It is empty outside a job."""
    return scheduler().holdings(env)


def held_gpus(env: Env = os.environ) -> dict[str, int]:
    """How many GPUs this process's job holds on each host. Raises a `SchedulerError` if the scheduler does not say."""
    return scheduler().held_gpus(env)


def withholds_gpus(env: Env = os.environ) -> bool:
    """Whether the scheduler deals this machine's GPUs out, and gave our job none. It may raise as `held_gpus` does."""
    return scheduler().withholds_gpus(env)
