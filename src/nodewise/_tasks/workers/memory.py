"""How much memory a task has used."""

import os
import resource
import sys

from ..._base.debug import swallow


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
