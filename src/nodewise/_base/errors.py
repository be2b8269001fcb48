"""The errors that nodewise raises."""

import errno
import resource


class NodewiseError(Exception):
    """The base of every error that nodewise raises itself."""

    __module__ = "nodewise"


class RankLost(NodewiseError):
    """Another rank died, exited or lost its node. `rank` and `host` say which."""

    __module__ = "nodewise"

    def __init__(self, message: str, rank: int | None = None, host: str | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host


class OutOfStep(NodewiseError):
    """The ranks made different collective calls."""

    __module__ = "nodewise"


class Diverged(NodewiseError):
    """The parameters or the optimizer state of a checkpoint are not finite."""

    __module__ = "nodewise"


class NodeFault(NodewiseError):
    """This node cannot do its part, and another could. A launcher gives its place to a spare."""


class BadValue(NodewiseError, ValueError):
    """An argument or a variable has a value that cannot be used."""


class TimedOut(NodewiseError, TimeoutError):
    """A wait outlasted the limit that the caller set."""


class MissingExtra(NodewiseError, ImportError):
    """An optional dependency is not installed."""


def shortage(error: BaseException) -> str | None:
    """If this error comes from a lack of files or threads, the limit and what to do, to follow a process's name."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"cannot open another file or socket (`ulimit -n` is {limit}). Raise that limit, or close some."
        )
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return (
            "cannot start another thread. Raise the limit on processes (`ulimit -u`, or the cgroup's pids.max) or "
            "on memory (`ulimit -v`), or end some."
        )
    return None
