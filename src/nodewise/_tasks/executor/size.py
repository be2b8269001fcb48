"""How many CPUs an engine is likely to have, for libraries that ask before any worker has started."""

import os
from typing import Any

from ..._collective.alone import is_alone
from ..._jobs.slurm import Slurm
from ..._placement.cpus import usable_cpus
from ..._schedulers.slurm import sbatch_options
from ..._schedulers.slurm.allocation import allocation

_WHOLE_NODE = 128  # a guess. Too many only means that more tasks are pickled ahead of their turn.


def is_this_machine(engine: Any) -> bool:
    return engine is None and (is_alone() or not allocation(os.environ))


def expected_cpus(engine: Any) -> int:
    if isinstance(engine, Slurm):
        options = sbatch_options.parse(engine.words)

        def count(name: str) -> int:
            last = (sbatch_options.given(options, name) or "").rpartition("-")[2]  # of a range
            return int(last) if last.isdecimal() else 1

        tasks = max(count("ntasks"), count("nodes") * count("ntasks-per-node"))
        is_whole = any(word.startswith("--exclusive") for word in engine.words)
        return engine.jobs * max(tasks * count("cpus-per-task"), count("nodes") * _WHOLE_NODE * is_whole)
    if hasattr(engine, "nthreads"):  # a Dask client, whose workers may be yet to come
        return sum(engine.nthreads().values()) or _WHOLE_NODE
    job = None if is_alone() else allocation(os.environ)
    return sum(job.cpus) if job else usable_cpus()
