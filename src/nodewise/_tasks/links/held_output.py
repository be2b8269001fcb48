"""Keeps what a node's tasks print from Slurm while the caller's node is silent. `sentinel.Silence` says why."""

import fcntl
import os
import select
import threading
import time

from ..._base.debug import swallow
from ..._recovery.background import in_background
from ..._recovery.sentinel import Silence

_PAUSE = 0.1  # seconds


class HeldStream:
    """Puts a pipe before one stream of this process, and of those that it starts. While it is full, printing waits."""

    def __init__(self, stream: int, silence: Silence) -> None:
        self._stream = stream
        self._silence = silence
        self._lock = threading.Lock()
        self._target = os.dup(stream)
        self._pipe, entrance = os.pipe()
        os.set_blocking(self._pipe, False)
        os.dup2(entrance, stream)
        os.close(entrance)
        self._capacity = fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ)
        in_background("nodewise-output", self._relay)

    def restore(self) -> None:
        """Give this process its stream back. What is in the pipe goes on, unless the node is silent."""
        os.dup2(self._target, self._stream)
        if not self._silence:
            self._pass_on()

    def _relay(self) -> None:
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while readable.poll() != [(self._pipe, select.POLLHUP)]:
            if self._silence:
                time.sleep(_PAUSE)
            else:
                self._pass_on()

    def _pass_on(self) -> None:
        with self._lock, swallow(OSError):  # The pipe may be empty, or the stream's reader gone.
            data = memoryview(os.read(self._pipe, self._capacity))
            while data:
                data = data[os.write(self._target, data) :]
