"""Where an owner holds its locks, so that they show as widely as they can and are in nobody's way.

That is usually on the lease's own file. But NFS, SMB and FUSE keep a deleted file until it is closed, so the user could
not remove the folder. There the owner locks the folder itself, which shows in all containers of its machine, and a
file in its home, which shows on all machines that share that. Its token chooses the byte, which tells it from others.
"""

from pathlib import Path
from typing import NamedTuple

import xxhash

from .._base.debug import swallow
from .._base.files import filesystem_type
from .._base.home import home
from .._base.presence import SLOTS, Presence, is_present

_KEEP_OPEN_FILES = ("nfs", "fuse", "cifs", "smb", "9p", "virtiofs", "dvs")
_IN_HOME = "leases"  # It stays empty.


class _Spot(NamedTuple):
    path: Path
    slot: int = 0


class Locks:
    """An owner's locks, until `end`. One that keeps the file open anyway needs no `token`."""

    def __init__(self, file: Path, token: str | None = None) -> None:
        spots = _stand_ins(file, token)
        for spot in spots:
            if spot.path != file.parent:
                with swallow(OSError):
                    spot.path.touch(0o600)
        self._held = [Presence(*spot) for spot in spots or [_Spot(file)]]

    def end(self) -> None:
        for presence in self._held:
            presence.end()


def is_locked(file: Path, token: object) -> bool:
    """The owner's machine may have mounted the folder in another way, so the file itself counts everywhere."""
    return is_present(file) or any(is_present(*spot) for spot in _stand_ins(file, token))


def _stand_ins(file: Path, token: object) -> list[_Spot]:
    """What is locked in place of the file. Nothing, where the file itself will do."""
    if not isinstance(token, str) or not filesystem_type(file.parent).startswith(_KEEP_OPEN_FILES):
        return []
    slot = xxhash.xxh3_64_intdigest(token.encode(errors="replace")) % SLOTS
    spots = [_Spot(file.parent, slot)]
    if folder := home():
        spots.append(_Spot(folder / _IN_HOME, slot))
    return spots
