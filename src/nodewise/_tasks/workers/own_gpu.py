"""A worker's look at its GPU after each task: whether it still works, and whether anything has used it."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..._base.errors import NodewiseError
from ..._base.text import error_line
from .. import messages

if TYPE_CHECKING:
    from ..._devices.protocol import Accelerator

_LONG_TASK = 60.0  # seconds. A first task that takes longer is looked at while it runs.


class OwnGpu:
    def __init__(self, notify: Callable[[int], None]) -> None:
        self.is_given = False
        self._notify = notify
        self._told: int | None = None

    @functools.cached_property
    def _gpu(self) -> "Accelerator":
        """Most workers have no GPU, and start sooner without this layer."""
        from ..._devices import accelerators

        return accelerators.gpu()

    def give(self) -> None:
        """This worker has a GPU, and is about to start its first task."""
        if not self.is_given:
            self.is_given = True
            timer = threading.Timer(_LONG_TASK, self._tell_of_use)
            timer.name = "nodewise-gpu"
            timer.daemon = True
            timer.start()

    def fault(self, *, has_raised: bool) -> NodewiseError | None:
        """Wait for the task's queued work, so that an error in it is not taken for the next task's.

        After a device-side assert or an illegal address, the GPU is of no more use to this process.
        """
        if "torch" not in sys.modules:
            return None
        if self.is_given:
            self._tell_of_use()
        try:
            if self._gpu.is_in_use():
                self._gpu.synchronize()
            elif has_raised and self.is_given and self._gpu.is_built() and not self._gpu.count():
                return NodewiseError("torch cannot use its worker's GPU.")
        except RuntimeError as error:
            return NodewiseError(f"it returned, but its work on the GPU failed: {error_line(error)}")
        return None

    def _tell_of_use(self) -> None:
        # Without torch there is no telling: the task may run a program that uses the GPU.
        if self._told == messages.GPU_USED or not _has_torch():
            return
        is_used = self._gpu.is_in_use() or self._gpu.driver_is_started()
        news = messages.GPU_USED if is_used else messages.GPU_IDLE
        if news != self._told:
            self._told = news
            self._notify(news)


def _has_torch() -> bool:
    """Whether its import has ended, or is about to. The timer's thread may look in the middle of it."""
    return hasattr(sys.modules.get("torch"), "compile")
