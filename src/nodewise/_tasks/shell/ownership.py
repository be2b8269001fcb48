"""The proof that a map made a folder or a file, without which none is replaced.

A mark is an extended attribute, so it is not among the user's files. A folder's mark has digests of the names in it,
which show whether a file has been added since. It is set before the folder gets its name, so none is ever without.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_digest, xxh32_digest

from ..._base.debug import swallow

_ATTRIBUTE = "user.nodewise.output"
MARK_FILE = ".nodewise-output"  # A folder holds it where the filesystem has no extended attributes.
# ext4 has under 4 KiB for attributes, so the mark of a larger folder has only one digest of all its names.
_MOST_NAMES = 800
# A mark begins with the digest of all names, and goes on with that of each. These are their sizes.
_WHOLE = 8
_EACH = 4


def mark(path: Path) -> None:
    if path.is_symlink():
        return
    if not path.is_dir():
        _set_attribute(path, b"file")
        return
    names = sorted(_names(path))
    proof = _digest_of_all(names)
    if len(names) <= _MOST_NAMES:
        proof += b"".join(map(xxh32_digest, names))
    if not _set_attribute(path, proof):
        (path / MARK_FILE).unlink(missing_ok=True)  # It may be a link into another map's folder.
        (path / MARK_FILE).write_bytes(proof)


def mark_of(path: Path) -> bytes:
    """It is empty if there is none."""
    if sys.platform == "linux":
        with swallow(OSError):
            return os.getxattr(path, _ATTRIBUTE, follow_symlinks=False)
    with swallow(OSError):
        return (path / MARK_FILE).read_bytes()
    return b""


def objection(folder: Path, recorded_at: int | None) -> str:
    """Why this folder may not be replaced, or nothing. `recorded_at` is the time of a journal that lists it."""
    try:
        if not os.listdir(folder):
            return ""
        proof = mark_of(folder)
        if proof:
            added = _added_since_mark(folder, proof)
        elif recorded_at is not None:
            added = _added_since(folder, recorded_at)
        else:
            return "no map is known to have made it"
    except OSError as error:
        return f"it cannot be looked through ({error.strerror})"
    return f"it has {added}, which the map did not put there" if added else ""


def recorded_outputs(resume: Path | None) -> dict[str, int]:
    """The outputs that these journals list, each with the time of its latest journal."""
    from ..journal import records
    from ..journal.earlier_runs import outputs_in
    from ..reads.uses import OUTPUT

    found: dict[str, int] = {}
    if not resume or not resume.is_dir():
        return found
    for journal in records.paths(resume):
        found |= dict.fromkeys(outputs_in(journal, OUTPUT), journal.stat().st_mtime_ns)
    return found


def _added_since_mark(folder: Path, proof: bytes) -> str:
    names = sorted(_names(folder))
    if _digest_of_all(names) == proof[:_WHOLE]:
        return ""
    known = {proof[at : at + _EACH] for at in range(_WHOLE, len(proof), _EACH)}
    if not known and len(names) > 1:
        return "a set of files"
    return next((os.fsdecode(name) for name in names if xxh32_digest(name) not in known), "")


def _added_since(folder: Path, time: int) -> str:
    """Adding a file, even an old one, renews both its folder's time and its own time of change."""
    for name in _names(folder):
        path = folder / os.fsdecode(name)
        if min(path.lstat().st_ctime_ns, path.parent.stat().st_mtime_ns) > time:
            return os.fsdecode(name)
    return ""


def _names(folder: Path, prefix: bytes = b"") -> Iterator[bytes]:
    """Of all that is no folder, at any depth. Links are not followed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + os.fsencode(entry.name)
            if entry.is_dir(follow_symlinks=False):
                yield from _names(Path(entry.path), name + b"/")
            elif entry.name != MARK_FILE:
                yield name


def _digest_of_all(names: list[bytes]) -> bytes:
    return xxh3_64_digest(b"\0".join(names))


def _set_attribute(path: Path, value: bytes) -> bool:
    if sys.platform == "linux":
        with swallow(OSError):
            os.setxattr(path, _ATTRIBUTE, value)
            return True
    return False
