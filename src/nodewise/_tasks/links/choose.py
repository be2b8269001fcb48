"""Where a map runs: on this machine, over its allocation, or on an engine that the caller gives."""

from typing import Any

from ..._base.arguments import unusable
from ..._base.errors import BadValue
from ..._base.text import warn
from ..._collective import identity
from ..._collective.alone import is_alone
from ..._jobs.slurm import Slurm
from ..._placement.cpus import usable_cpus
from ..._schedulers import current
from ..._schedulers.hosts import Hosts, allocation_of
from ..._schedulers.protocols import Allocation
from .. import policy
from ..journal.driver_folder import Succession
from ..messages import Engine, Needs, Work
from ..options import Options, is_dask_client
from ..scheduling.fleet import Fleet
from ..scheduling.scheduler import Start
from ..workers import remote_pool
from ..workers.packing_pool import pool_for
from .idle_gpus import warn_of_idle_gpus


def is_collective() -> bool:
    """Whether this is one of a launched job's ranks, which share their maps."""
    return not is_alone() and identity.locate().world_size != 1


def usable_allocation() -> Allocation | None:
    """The nodes that a map with no engine spreads over. Inside `nw.alone()` it keeps to this process's share."""
    if is_alone():
        return None
    return current.allocation()


def choose_engine(options: Options) -> Start:
    """Decides now, in the caller's thread. Nothing starts until there is a task to run."""
    engine = options.engine
    job = usable_allocation() if engine is None else None
    if isinstance(engine, Slurm):
        _check(engine, options.needs)
    elif engine is not None and not isinstance(engine, Hosts):
        _check_client(engine)

    # Each link is imported only when it is used, because most maps need none.
    def start(work: Work, succession: Succession | None = None) -> Engine:
        needs = work.needs
        with_gpus = bool(needs.gpus_per_task)
        if isinstance(engine, Slurm):
            from .worker_jobs.link import SlurmJobs
            from .worker_jobs.successor import Successor

            link = SlurmJobs(engine, work, needs, str(options.folder) if options.folder else None, succession)
            return Successor(link, work, succession) if succession else Fleet(link, work)
        if isinstance(engine, Hosts):
            from .step_link import StepLink

            return Fleet(
                StepLink(allocation_of(engine), with_gpus, resumes=False, scripts=options.scripts), work
            )
        if engine is not None:
            from .dask_link import DaskLink

            return Fleet(DaskLink(engine, with_gpus), work)
        is_spread = job is not None and job.hosts != [current.node_name()]
        if job:
            warn_of_idle_gpus(needs, is_spread=is_spread)
        if job and is_spread:
            from .step_link import StepLink

            return Fleet(StepLink(job, with_gpus, resumes=bool(options.resume)), work)
        offer = remote_pool.offer(job.cpus[0] if job else usable_cpus(), with_gpus)
        slots = policy.divide(offer, needs)
        if not slots.size:
            raise policy.no_room([offer], needs)
        return pool_for(work, slots)

    return start


def _check_client(engine: Any) -> None:
    if not is_dask_client(engine):
        raise unusable("engine", engine, "an nw.Slurm, an nw.Hosts, an nw.Executor or a distributed.Client")
    if engine.status != "running" or engine.asynchronous:
        raise BadValue("engine= is a closed or asynchronous Client. Give one that is open and synchronous.")


def _check(slurm: Slurm, needs: Needs) -> None:
    from . import own_cluster
    from .worker_jobs import job_script

    job_script.check(slurm)
    own_cluster.require_dask("engine=nw.Slurm(...)")
    if job_script.asks_for_gpus(slurm) and not needs.gpus_per_task:
        warn("the worker jobs ask for GPUs, which will stay idle: a task sees none without gpus_per_task=.")
