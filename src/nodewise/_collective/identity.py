"""Which rank this process is, counting a torch group that the script started itself."""

import hashlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .._base import sockets
from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._placement.detect import detect
from .._placement.placement import Placement
from .._schedulers import current


class _Mark(NamedTuple):
    """The process that is a rank, and which rank of which launch it is."""

    pid: int
    label: str

    @property
    def address(self) -> str:
        """Of an abstract socket, which needs no variable and no file, and goes when its process does."""
        return f"\0nodewise-{self.pid}-{self.label}"


_claimed: _Mark | None = None
_markers: list[socket.socket] = []
# For `nodewise run`, which knows of ranks that will never come.
before_joining: list[Callable[[], object]] = []


def is_main() -> bool:
    """Whether this is rank 0. Any process may ask; it connects to nothing."""
    group = live_group()
    rank: int = group.get_rank() if group else detect().rank
    return rank == 0


def live_group() -> Any:
    """`torch.distributed`, if its default group has been started. Never imports torch."""
    dist: Any = sys.modules.get("torch.distributed")
    # The name is missing while torch is half imported, and in builds without distributed support.
    if hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist
    return None


def locate() -> Placement:
    placement = detect()
    group = live_group()
    if group is None:
        return placement
    rank = group.get_rank()
    size = group.get_world_size()
    if placement.rank == rank and placement.world_size in (None, size):
        return replace(placement, world_size=size)
    return Placement("torch", rank, size, job_id=placement.job_id, restart_count=placement.restart_count)


def _label(placement: Placement) -> str:
    job = current.own_job()
    launch = os.environ.get("NODEWISE_RUN_ID"), os.environ.get("TORCHELASTIC_RUN_ID"), job and job.step
    return hashlib.sha256(repr((placement.rank, placement.world_size, launch)).encode()).hexdigest()[:16]


def claim(placement: Placement) -> None:
    """Mark this process as the rank itself, for its forks and for the programs that it starts."""
    global _claimed
    _claimed = _Mark(os.getpid(), _label(placement))
    if sys.platform == "linux":
        marker = sockets.private(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        _markers.append(marker)
        with swallow(OSError):
            marker.bind(_claimed.address)


def refuse_in_child(placement: Placement) -> None:
    """A rank's child inherits its variables, and would otherwise try to join the job in its place."""
    if _is_child(placement):
        raise NodewiseError(
            f"This is a child process of rank {placement.rank}, such as a loader worker, so it cannot make "
            "collective calls. Make the call in the rank itself, use nw.ensure, or put it in `with nw.alone():`."
        )


def _is_child(placement: Placement) -> bool:
    label = _label(placement)
    if _claimed and _claimed.label == label:
        return _claimed.pid != os.getpid()
    data: Any = sys.modules.get("torch.utils.data")
    if hasattr(data, "get_worker_info") and data.get_worker_info():
        return True
    import psutil

    with swallow(psutil.Error, NodewiseError):
        me = psutil.Process()
        if sys.platform == "linux" and any(_is_marked(_Mark(one.pid, label)) for one in me.parents()):
            return True
        # The parent has not connected yet. A wrapper script may leave that to us; a fork's parent does not.
        parent = me.parent()
        if parent and (is_multiprocessing_child() or parent.cmdline() == me.cmdline()):
            return detect(parent.environ()) == placement
    return False


def is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _is_marked(mark: _Mark) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(mark.address) == 0
