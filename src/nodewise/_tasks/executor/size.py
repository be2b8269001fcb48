"""How many CPUs an engine is likely to have, for libraries that ask before any worker has started."""

from typing import Any

from ..._jobs.slurm import Slurm, job_cpus
from ..._placement.cpus import usable_cpus
from ..._schedulers.hosts import Hosts, allocation_of
from ..links.choose import usable_allocation
from ..options import is_dask_client

# A guess for a Dask cluster whose workers are yet to come. Too many only means that tasks are pickled early.
_UNKNOWN_CLUSTER = 128
_UNKNOWN_HOST = 64


def is_this_machine(engine: Any) -> bool:
    return engine is None and usable_allocation() is None


def expected_cpus(engine: Any) -> int:
    if isinstance(engine, Slurm):
        return engine.jobs * job_cpus(engine).most
    if isinstance(engine, Hosts):
        return _UNKNOWN_HOST * len(allocation_of(engine).hosts)
    if is_dask_client(engine):
        return sum(engine.nthreads().values()) or _UNKNOWN_CLUSTER
    allocation = usable_allocation()
    if allocation:
        return sum(allocation.cpus)
    return usable_cpus()
