"""How long a device stands still while its rank waits, for a device whose host runs ahead of it.

The host's clock cannot tell. The host may wait for a batch while the device still works on the last one, and it
does not wait for DDP's collectives at all. The time that those take cannot tell either: they overlap the backward
pass, so on every rank but the slowest they last as long as it does, however small the difference is.

So each wait gets a mark at either end in the device's queue, and the pair is read once the device has passed it.
Nothing here waits for the device.
"""

import time
from collections import deque
from typing import Any, NamedTuple

from .._base.debug import note_swallowed
from .._devices import torch_private
from .._devices.protocol import Accelerator
from . import progress

_MOST_UNREAD = 1024


class _MarkedWait(NamedTuple):
    first: Any
    second: Any
    state: int  # the host's meanwhile. For gradients it is COMPUTE, since the host does not wait for those.
    host_seconds: float


class DeviceClock:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._unread: deque[_MarkedWait] = deque(maxlen=_MOST_UNREAD)
        self._first: Any = None  # the mark at the start of the wait that is open
        self._since = 0.0

    def begin_wait(self) -> None:
        self._since = time.monotonic()
        try:
            self._first = self._accelerator.mark()
        except RuntimeError as error:  # A broken device is for the script's own next call to report.
            note_swallowed(error)

    def end_wait(self, state: int) -> None:
        first, self._first = self._first, None
        if first is None:
            return
        try:
            second = self._accelerator.mark()
            if second is not None:
                self._unread.append(_MarkedWait(first, second, state, time.monotonic() - self._since))
                self._read()
        except RuntimeError as error:
            note_swallowed(error)

    def begin_wait_for_gradients(self) -> None:
        """For the end of a backward pass, before DDP makes the device wait for its buckets."""
        if self._first is None:
            self.begin_wait()
            torch_private.after_backward(lambda: self.end_wait(progress.COMPUTE))

    def _read(self) -> None:
        while self._unread:
            wait = self._unread[0]
            seconds = self._accelerator.seconds_between(wait.first, wait.second)
            if seconds is None:
                return
            self._unread.popleft()
            if wait.state == progress.COMPUTE:
                progress.add("gradient_seconds", seconds)
                progress.add("timed_passes", 1)
            elif wait.state == progress.DATA:
                progress.add("hidden_data", wait.host_seconds - seconds)
            else:
                progress.add("hidden_others", wait.host_seconds - seconds)


def start(accelerator: Accelerator, *, runs_ahead: bool) -> None:
    """Time this rank's waits on its current device from here on. `runs_ahead` is that of its `Sample`."""
    progress.use_device_clock(DeviceClock(accelerator))
    progress.put(runs_ahead=runs_ahead)


def time_gradients(ddp: Any) -> None:
    """Also time the wait for this module's gradients, if the rank's waits are timed on a device."""
    import torch

    clock = progress.device_clock()
    if not isinstance(clock, DeviceClock) or not torch_private.AFTER_BACKWARD.is_on():
        return

    def before_gradient(_: object) -> None:
        if not torch.compiler.is_compiling():
            torch_private.after_backward(clock.begin_wait_for_gradients)

    # Any gradient comes before DDP has its last. There are two hooks, because a step may leave a parameter unused.
    # They are on the nodes that DDP keeps alive, so the parameters can still be copied and pickled.
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    for parameter in trained[0], trained[-1]:
        torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(before_gradient)
