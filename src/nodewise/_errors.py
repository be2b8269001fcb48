"""The errors that nodewise raises, and how it speaks to the user."""

import importlib
import logging
from types import ModuleType

# With no logging set up, Python prints warnings to standard error, so these are never lost.
log = logging.getLogger("nodewise")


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


class BadValue(NodewiseError, ValueError):
    """An argument or a variable has a value that cannot be used."""


class TimedOut(NodewiseError, TimeoutError):
    """A wait outlasted the limit that the caller set."""


class MissingExtra(NodewiseError, ImportError):
    """An optional dependency is not installed."""


def warn(message: str) -> None:
    log.warning("nodewise: %s", message)


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or module).partition(".")[0] != module.partition(".")[0]:
            raise
        raise MissingExtra(
            f"{needed_by} needs {module}, which is not installed. It comes with nodewise[{extra}]: "
            f'in a clone of nodewise, run: pip install ".[{extra}]"'
        ) from None
