"""The programs that tasks have started. Each worker leads a session, and they stay in it."""

import os
import time
from collections import defaultdict
from typing import Any

from ..._base.debug import swallow

_FRESH_SECONDS = 0.01


class Sessions:
    """Finding them means looking at every process, so one look serves all of a pool's workers."""

    def __init__(self) -> None:
        self._members: dict[int, list[int]] = {}
        self._looked = 0.0

    def followers(self, leader: int) -> list[Any]:
        """The session's living processes but its leader, as `psutil.Process`."""
        import psutil

        if time.monotonic() > self._looked + _FRESH_SECONDS:
            self._members = defaultdict(list)
            for pid in psutil.pids():
                with swallow(OSError):
                    self._members[os.getsid(pid)].append(pid)
            self._looked = time.monotonic()
        found = []
        for pid in self._members[leader]:
            if pid == leader:
                continue
            with swallow(psutil.Error):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def terminate_followers(self, leader: int) -> None:
        import psutil

        for process in self.followers(leader):
            with swallow(psutil.Error):
                process.terminate()

    def memory(self, leader: int) -> int:
        """What the session holds now, in bytes. Of the pages that processes may share, the most that one has."""
        import psutil

        private = shared = 0
        with swallow(psutil.Error):
            for process in psutil.Process(leader), *self.followers(leader):
                info = process.memory_info()
                mapped = getattr(info, "shared", 0)
                private += info.rss - mapped
                shared = max(shared, mapped)
        return private + shared
