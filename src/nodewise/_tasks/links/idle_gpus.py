"""Names the GPUs that a job holds, and that a map in it leaves idle."""

import functools
import os

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import counted, listed, warn
from ..._devices import accelerators
from ..._devices.gpus import GPU_VARIABLES, visible_gpus
from ..._schedulers import current
from ..messages import Needs


def warn_of_idle_gpus(needs: Needs, *, is_spread: bool) -> None:
    """For a map on its job's own nodes. A script that uses a GPU itself has not asked for them in vain."""
    if needs.gpus_per_task or current.own_job() is None or accelerators.gpu().is_in_use():
        return
    # On one node the variables tell whether there are any, which spares the scheduler a question.
    has_list = any(name in os.environ for name in GPU_VARIABLES)
    if is_spread or (has_list and visible_gpus()):
        _warn_once()


@functools.cache
def _warn_once() -> None:
    with swallow(NodewiseError):
        held = {host: count for host, count in current.held_gpus().items() if count}
        if held:
            places = listed([f"{count} on {host}" for host, count in held.items()])
            warn(
                f"this job's {counted(sum(held.values()), 'GPU')} will be idle during the map ({places}): a task "
                "sees none without gpus_per_task=."
            )
