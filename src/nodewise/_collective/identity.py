"""Which rank this process is, counting a torch group that the script started itself."""

import hashlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._base import sockets
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._placement.detect import detect
from .._placement.placement import Placement

_claimed: tuple[int, str] | None = None  # the pid that is a rank, and which
_markers: list[socket.socket] = []
# For `nodewise run`, which knows of ranks that will never come.
before_joining: list[Callable[[], object]] = []


def is_main() -> bool:
    """Whether this is rank 0. Any process may ask; it connects to nothing."""
    group = live_group()
    return bool((group.get_rank() if group else detect().rank) == 0)


def live_group() -> Any:
    """`torch.distributed`, if its default group has been started. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if hasattr(dist, "is_initialized") and dist and dist.is_initialized() else None


def locate() -> Placement:
    placement, group = detect(), live_group()
    if group is None:
        return placement
    rank, size = group.get_rank(), group.get_world_size()
    if placement.rank == rank and placement.world_size in (None, size):
        return replace(placement, world_size=size)
    return Placement("torch", rank, size, job_id=placement.job_id, restart_count=placement.restart_count)


def _label(placement: Placement) -> str:
    launch = [os.environ.get(name) for name in ("NODEWISE_RUN_ID", "TORCHELASTIC_RUN_ID", "SLURM_STEP_ID")]
    return hashlib.sha256(repr((placement.rank, placement.world_size, launch)).encode()).hexdigest()[:16]


def claim(placement: Placement) -> None:
    """Mark this process as the rank itself, for its forks and for the programs that it starts."""
    global _claimed
    _claimed = os.getpid(), _label(placement)
    if sys.platform == "linux":
        # An abstract socket needs no variable and no file, and goes when we do.
        _markers.append(sockets.private(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)))
        with swallow(OSError):
            _markers[-1].bind(f"\0nodewise-{_claimed[0]}-{_claimed[1]}")


def refuse_in_child(placement: Placement) -> None:
    """A rank's child inherits its variables, and would otherwise try to join the job in its place."""
    if _is_child(placement):
        raise NodewiseError(
            f"This is a child process of rank {placement.rank}, such as a loader worker, so it cannot make "
            "collective calls. Make the call in the rank itself, use nw.ensure, or put it in `with nw.alone():`."
        )


def _is_child(placement: Placement) -> bool:
    label = _label(placement)
    if _claimed and _claimed[1] == label:
        return _claimed[0] != os.getpid()
    data = sys.modules.get("torch.utils.data")
    if hasattr(data, "get_worker_info") and data and data.get_worker_info():
        return True
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = bool(multiprocessing and multiprocessing.parent_process())
    import psutil

    with swallow(psutil.Error, NodewiseError):
        me = psutil.Process()
        for ancestor in me.parents() if sys.platform == "linux" else []:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                if probe.connect_ex(f"\0nodewise-{ancestor.pid}-{label}") == 0:
                    return True
        # The parent has not connected yet. A wrapper script may leave that to us; a fork's parent does not.
        if (parent := me.parent()) and (is_worker or parent.cmdline() == me.cmdline()):
            return detect(parent.environ()) == placement
    return False
