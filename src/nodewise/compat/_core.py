"""What the drop-ins need beyond the public names. No other module here reaches into the core."""

import os
from typing import Literal

from .._control import session
from .._control.alone import is_alone
from .._control.whoami import live_group, locate
from .._errors import BadValue
from .._placement.allocation import allocation
from .._placement.cpus import cpu_share
from .._placement.slurm import step_hosts, step_name
from .._placement.variables import number, text
from .._training import group
from .._training.device import choose_device
from .._training.job import Job, current_job, init
from ._waits import after_file, all_or_none, together

__all__ = [
    "BadValue",
    "after_file",
    "all_or_none",
    "allocation",
    "choose_device",
    "cpu_share",
    "current_job",
    "is_alone",
    "live_group",
    "locate",
    "number",
    "position",
    "start_group",
    "step_hosts",
    "step_name",
    "text",
    "together",
]


def position(field: Literal["world_size", "local_rank", "local_world_size", "node_rank", "num_nodes"]) -> int:
    """A field of this rank's placement, even inside `nw.alone`. If no launcher gives it, the ranks connect."""
    value: int | None = getattr(current_job() or locate(), field)
    if value is None:  # a group that the script started itself has no launcher, but may have the variable
        value = number(os.environ, field.upper())
    if value is not None:
        return value
    if is_alone() and not session._session:
        raise BadValue(
            f"The launcher does not give this rank's {field}, and nw.alone hides the others. Call nw.init() first."
        )
    ranks = session._session or session.current()
    return {
        "world_size": ranks.world_size,
        "local_rank": ranks.node_ranks.index(ranks.rank),
        "local_world_size": len(ranks.node_ranks),
        "node_rank": ranks.nodes[ranks.rank],
        "num_nodes": len(set(ranks.nodes)),
    }[field]


def start_group(backend: str, device: str = "auto", rendezvous: str | None = None) -> Job:
    """`nw.init`, which also starts the group again if the script has destroyed it since."""
    job = init(device=device, backend=backend, rendezvous=rendezvous)
    if not live_group():
        import torch.distributed

        group.start(torch.distributed, session.current(), job.backend, None)
    return job
