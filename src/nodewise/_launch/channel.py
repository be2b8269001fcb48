"""The launcher's line to one process that it has started: an agent, or the step that holds one on each node."""

import os
import subprocess
import threading
from queue import SimpleQueue
from typing import IO

from .._base.debug import swallow
from .agent import protocol


class AgentChannel:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self.process = process
        self.output = process.stdout
        self.is_open = True  # Its output has not ended.
        self._decoder = protocol.Decoder()
        # A thread writes the orders, so that a node which does not read cannot block the launcher.
        self._orders: SimpleQueue[bytes | None] = SimpleQueue()
        threading.Thread(
            target=self._write, args=[process.stdin], name="nodewise-orders", daemon=True
        ).start()

    def send(self, order: protocol.ToAgent) -> None:
        self._orders.put(protocol.dumps(order) + b"\n")

    def read(self) -> list[protocol.Said | bytes]:
        """What has come, once `output` can be read. Bytes are output that is no message."""
        data = os.read(self.output.fileno(), 1 << 20)
        if not data:
            self.is_open = False
            self.hang_up()
        return self._decoder.feed(data)

    def hang_up(self) -> None:
        """Close the agents' input, after the orders that were sent. They then end their ranks, and leave."""
        self._orders.put(None)

    def _write(self, pipe: IO[bytes]) -> None:
        with swallow(OSError), pipe:
            for line in iter(self._orders.get, None):
                pipe.write(line)
                pipe.flush()
