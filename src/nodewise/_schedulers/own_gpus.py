"""The GPUs that are this job's, among those that this process can open."""

import os

from .._base.debug import debug, swallow
from .._base.errors import NodewiseError
from .._devices.gpus import GPU_VARIABLES, gpu_variables, visible_gpus
from . import current


def own_gpus() -> list[str]:
    """As `visible_gpus`, but none where they are other jobs'."""
    return [] if _are_others() else visible_gpus()


def hide_others_gpus() -> bool:
    """If the visible GPUs are other jobs', hide them from this process and its children, and return True."""
    if not _are_others():
        return False
    debug("the job holds none of this node's GPUs, so they are hidden")
    os.environ.update(gpu_variables([]))
    return True


def _are_others() -> bool:
    """A scheduler sets no list for a job without GPUs, and not every site keeps such a job from the devices."""
    has_list = any(name in os.environ for name in GPU_VARIABLES)
    if has_list or current.node_name() is None or not visible_gpus():
        return False
    with swallow(NodewiseError):  # A container may lack the scheduler's commands.
        return current.withholds_gpus()
    return False
