"""How much memory a task has used, and whether the kernel has killed it for that."""

import os
import resource
import sys
import time
from pathlib import Path

from ..._base.debug import swallow
from ..._placement import cgroups

_AFTERMATH = 30.0  # A task whose program was killed raises within this many seconds, if it does.


class PeakMeter:
    """Measures, inside a worker, the most memory that it or one of its children has held since the last reading."""

    def __init__(self) -> None:
        self._highest = {resource.RUSAGE_SELF: 0, resource.RUSAGE_CHILDREN: 0}
        self._files: tuple[int, int] | None = None
        with swallow(OSError):
            self._files = (
                os.open("/proc/self/status", os.O_RDONLY),
                os.open("/proc/self/clear_refs", os.O_WRONLY),
            )

    def read(self) -> int:
        """In bytes, or 0 if it is not known."""
        children = self._new_record(resource.RUSAGE_CHILDREN)
        with swallow(OSError, IndexError, ValueError):
            if self._files:
                status, clear_refs = self._files
                _, _, rest = os.pread(status, 4096, 0).partition(b"VmHWM:")
                kibibytes = int(rest.split(None, 1)[0])
                os.write(clear_refs, b"5")  # This resets the mark.
                return max(kibibytes << 10, children)
        return max(self._new_record(resource.RUSAGE_SELF), children)

    def _new_record(self, who: int) -> int:
        """These marks cannot be reset, so they say something about a task only if it has raised them."""
        highest = resource.getrusage(who).ru_maxrss
        if highest == self._highest[who]:
            return 0
        self._highest[who] = highest
        return highest if sys.platform == "darwin" else highest << 10  # Linux counts in KiB.


class MemoryKills:
    """The kernel's count of the processes that it has killed for memory in this cgroup, which the workers share."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._file: Path | None = None
        self._count = 0
        self._latest = -1.0  # when the count was last seen to have risen
        self._unexplained = 0
        for folder, is_version_1 in cgroups.levels("memory", root):
            self._file = folder / ("memory.oom_control" if is_version_1 else "memory.events")
            with swallow(OSError, KeyError):  # A container may not show this level.
                self._count = self._read(self._file)
                return
        self._file = None

    def look(self) -> None:
        if self._file:
            with swallow(OSError, KeyError):
                count = self._read(self._file)
                if count > self._count:
                    self._unexplained = count - self._count
                    self._count = count
                    self._latest = time.monotonic()

    def explains(self, start: float, *, was_killed: bool) -> bool:
        """Whether a kill is the cause for a task that began then and has just failed.

        One that has only raised may have lost a child process. Each kill excuses only one such task.
        """
        self.look()
        if self._latest < max(start, time.monotonic() - _AFTERMATH):
            return False
        self._unexplained -= 1
        return was_killed or self._unexplained >= 0

    @staticmethod
    def _read(file: Path) -> int:
        return int(dict(map(str.split, file.read_text().splitlines()))["oom_kill"])
