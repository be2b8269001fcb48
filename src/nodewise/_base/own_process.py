"""What a process asks of the kernel for itself."""

import resource
import sys

from .debug import swallow

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def allow_open_files(count: int) -> None:
    """Raise the limit to this, or as far as is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if 0 <= soft < wanted:
        with swallow(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def signal_when_orphaned(number: int) -> None:
    """Get this signal when the thread that started us ends."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Become the parent of our orphaned descendants, so that those which left their group can still be ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    """Only Linux has it. Elsewhere this does nothing."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
