"""Where a map runs: on this machine, over its allocation, or on an engine that the caller gives."""

import os
from typing import cast

from ..._base.text import warn
from ..._collective.alone import is_alone
from ..._jobs.slurm import Slurm
from ..._placement.cpus import usable_cpus
from ..._schedulers.slurm.allocation import allocation
from .. import policy
from ..messages import Engine, Needs, Work
from ..options import Options
from ..scheduling import feeder
from ..scheduling.fleet import Fleet
from ..workers import remote_pool
from ..workers.pool import Pool


def choose_engine(options: Options) -> feeder.Start:
    """Decides now, in the caller's thread. Nothing starts until there is a task to run."""
    needs, engine = options.needs, options.engine
    if share := getattr(engine, "_share", None):  # an `Executor`, whose workers serve this map too
        return cast(feeder.Start, share(options))
    with_gpus = bool(needs.gpus_per_task)
    job = None if engine is not None or is_alone() else allocation(os.environ)
    if isinstance(engine, Slurm):
        _check(engine, needs)

    # Each link is imported only when it is used, because most maps need none.
    def start(work: Work) -> Engine:
        if isinstance(engine, Slurm):
            from .worker_jobs.link import SlurmJobs

            return Fleet(SlurmJobs(engine, work, needs), work, needs)
        if engine is not None:
            from .dask_link import DaskLink

            return Fleet(DaskLink(engine, with_gpus), work, needs)
        if job and job.hosts != [os.environ.get("SLURMD_NODENAME")]:
            from .slurm_step import SlurmStep

            return Fleet(SlurmStep(job, with_gpus, resumes=bool(options.resume)), work, needs)
        offer = remote_pool.offer(job.cpus[0] if job else usable_cpus(), with_gpus)
        if not (slots := policy.divide(offer, needs)).size:
            raise policy.no_room([offer], needs)
        return Pool(work, slots)

    return start


def _check(slurm: Slurm, needs: Needs) -> None:
    from . import own_cluster
    from .worker_jobs import job_script

    job_script.check(slurm)
    own_cluster.require_dask("engine=nw.Slurm(...)")
    if job_script.asks_for_gpus(slurm) and not needs.gpus_per_task:
        warn("the worker jobs ask for GPUs, which will stay idle: a task sees none without gpus_per_task=.")
