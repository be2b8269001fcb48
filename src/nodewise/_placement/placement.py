"""Where one process stands in its job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """What the launcher says about this process. A field that it does not give is `None`.

    `rank` is its number among the job's `world_size` processes, and `local_rank` among the `local_world_size` on its
    node. `node_rank` is that node's number among `num_nodes`. `restart_count` counts restarts and requeues.
    """

    launcher: str
    rank: int
    world_size: int | None
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    job_id: str | None = None
    restart_count: int | None = None


SINGLE = Placement("single", 0, 1, 0, 1, 0, 1)
