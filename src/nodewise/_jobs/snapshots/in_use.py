"""The snapshot that this process runs under, for starting others where it may not reach."""

import os
from pathlib import Path

from ..._base.debug import swallow
from . import hook
from .taking import is_ours


def place() -> str | None:
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return next((folder for folder in folders if folder and is_ours(Path(folder))), None)


def first_edited(place: str) -> str | None:
    """A file for which the snapshot's copy stands in. A Python that cannot see the snapshot would read the new one."""
    with swallow(OSError, EOFError, ValueError):
        copies = hook.Copies(place, is_quiet=True)
        return next((path for path in copies.files if copies.submitted(path) is not None), None)
    return None
