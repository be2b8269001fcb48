"""Folders beside the checkpoints, for what is fetched from a mirror only to be read."""

import re
import secrets
from pathlib import Path

from ..._base.debug import swallow
from ..._base.files import names_in
from .disk import Disk
from .lease import InUse, lease_on

_NAME = re.compile(r"\.loading-[0-9a-f]{8}")


def new_name() -> str:
    return f".loading-{secrets.token_hex(4)}"


def remove_abandoned(folder: Path) -> None:
    """Remove what killed readers have left in a folder in memory. A live reader holds a lease on its own."""
    for name in filter(_NAME.fullmatch, names_in(folder)):
        if (folder / name).is_symlink():
            continue
        scratch = Disk(folder / name)
        with swallow(InUse, OSError):
            lease = lease_on(scratch)
            lease.hold()
            lease.release()
            scratch.remove_all()
