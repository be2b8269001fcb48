"""Sees past NFS's habit of remembering, for up to a minute, that a file does not exist."""

import contextlib
import os
import time
from pathlib import Path

from .._errors import warn

_LONGEST_LAG = 90.0


def names_in(folder: Path) -> list[str]:
    """Listing a folder makes the client ask the server again."""
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def exists(path: Path) -> bool:
    """Whether an absolute path exists, even if this node has cached that it does not."""
    if os.path.exists(path):
        return True
    if path.parent == path or not exists(path.parent) or path.name not in names_in(path.parent):
        return False
    # It is listed, so it is there, though some clients go on denying it until their cache expires.
    deadline = time.monotonic() + _LONGEST_LAG
    while not os.path.lexists(path) and time.monotonic() < deadline and path.name in names_in(path.parent):
        time.sleep(0.05)
    return os.path.exists(path)


def await_visible(path: Path) -> None:
    """Wait for a path that another node has made on storage that we share."""
    deadline = time.monotonic() + _LONGEST_LAG
    while not exists(path):
        if time.monotonic() > deadline:
            warn(
                f"{path} was made on another node, but after {_LONGEST_LAG:g} s it still does not show here."
            )
            return
        time.sleep(0.05)
    names_in(path)  # so that files inside it show too
