"""Where this rank is, as the drop-ins ask for it."""

import os
from typing import Literal

from .._base.errors import BadValue
from .._base.variables import number
from .._collective import session
from .._collective.alone import is_alone
from .._collective.identity import live_group, locate
from .._tasks.failures import Stopped
from .._training.init import current_job

__all__ = ["BadValue", "Stopped", "is_alone", "live_group", "locate", "position"]


def position(field: Literal["world_size", "local_rank", "local_world_size", "node_rank", "num_nodes"]) -> int:
    """A field of this rank's placement, even inside `nw.alone`. If no launcher gives it, the ranks connect."""
    value: int | None = getattr(current_job() or locate(), field)
    if value is None:  # A group that the script started itself has no launcher, but may have the variable.
        value = number(os.environ, field.upper())
    if value is not None:
        return value
    if is_alone() and not session.connected():
        raise BadValue(
            f"The launcher does not give this rank's {field}, and nw.alone hides the others. Call nw.init() first."
        )
    ranks = session.connected() or session.current()
    return {
        "world_size": ranks.world_size,
        "local_rank": ranks.node_ranks.index(ranks.rank),
        "local_world_size": len(ranks.node_ranks),
        "node_rank": ranks.nodes[ranks.rank],
        "num_nodes": len(set(ranks.nodes)),
    }[field]
