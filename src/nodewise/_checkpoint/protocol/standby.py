"""A thread that is started before its work is known.

Python 3.12.0 to 3.12.2 start no thread once the script has ended, and a script may end right after `save`.
"""

import queue
import sys
import threading
from collections.abc import Callable

STARTS_LATE_THREADS = not (3, 12) <= sys.version_info[:3] < (3, 12, 3)


class Standby:
    """Runs what it is given, in order. Its user holds a lock around every call."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: queue.SimpleQueue[Callable[[], object] | None] | None = None

    def start(self) -> None:
        """Raises RuntimeError if the thread is not there and cannot be started."""
        if self._work is None:
            work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[work], name=self._name, daemon=True).start()
            self._work = work

    def run(self, action: Callable[[], object]) -> None:
        self.start()
        assert self._work
        self._work.put(action)

    def stop(self) -> None:
        """The thread ends after the work that it has. A later call starts another."""
        if self._work is not None:
            self._work.put(None)
            self._work = None


def _serve(work: "queue.SimpleQueue[Callable[[], object] | None]") -> None:
    for action in iter(work.get, None):
        action()
