"""Files on mounts that lag: NFS and FUSE remember, for up to a minute, whether a file exists."""

import errno
import fcntl
import functools
import os
import sys
import zlib
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from .debug import note_swallowed, swallow
from .text import warn
from .waiting import polling

LONGEST_LAG = 90.0
MOST_NAMES = 2000
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF
_MOST_SYNCED_ONE_BY_ONE = 1000
# These three are from statx(2).
_AT_FDCWD = -100
_FORCE_SYNC = 0x2000
_BASIC_STATS = 0x7FF


def names_in(folder: Path) -> list[str]:
    """Listing a folder makes the client ask the server again."""
    with swallow(OSError):
        return os.listdir(folder)
    return []


def exists(path: Path) -> bool:
    """Whether an absolute path exists, whatever this node has cached. Its cached size is renewed too."""
    if os.path.exists(path) and _server_has(path):
        return True
    if path.parent == path or not exists(path.parent):
        return False
    # If it is listed it is there, though some clients go on denying it until their cache expires.
    for _ in polling(LONGEST_LAG):
        if not _is_listed(path) or os.path.lexists(path):
            break
    return os.path.exists(path) and _server_has(path)


def _is_listed(path: Path) -> bool:
    """Gives up in a large folder, or filling one would take quadratic time. For NFS, opening it is enough."""
    with swallow(OSError), os.scandir(path.parent) as entries:
        return any(entry.name == path.name for entry in islice(entries, MOST_NAMES))
    return False


def _server_has(path: Path) -> bool:
    """Opening the file would also ask the server, but closing it would drop this process's locks on it."""
    import ctypes

    statx = _statx()
    if not statx:
        return True
    failed = statx(_AT_FDCWD, os.fsencode(path), _FORCE_SYNC, _BASIC_STATS, ctypes.create_string_buffer(256))
    return not failed or ctypes.get_errno() not in (errno.ENOENT, errno.ESTALE)


@functools.cache
def _statx() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None, use_errno=True), "statx", None) if sys.platform == "linux" else None


def nearest_folder(path: Path) -> Path:
    """The closest folder that exists at or above a path, with links resolved."""
    real = Path(os.path.realpath(path))
    return next(folder for folder in (real, *real.parents) if os.path.isdir(folder))


def filesystem_type(path: Path) -> str:
    """Such as nfs4 or tmpfs, or empty if it is not known. The path need not exist."""
    import psutil

    kinds = {}
    folder = nearest_folder(path)
    with swallow(OSError):
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "")


def make_folder(folder: Path, mode: int = 0o777, *, synced: bool = True) -> None:
    """Like `mkdir(parents=True, exist_ok=True)`, but synced, and right if another node has just made one."""
    if not exists(folder.parent):
        make_folder(folder.parent, synced=synced)
    with swallow(FileExistsError):
        os.mkdir(folder, mode)
        if synced:
            sync(folder.parent)
    if not os.path.islink(folder):
        await_visible(folder)
    if not folder.is_dir():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder))


def read_start(path: Path, most: int) -> bytes:
    """Up to `most` bytes of a file that should be small, but may have been damaged or replaced."""
    with open(path, "rb") as file:
        return file.read(min(most, os.fstat(file.fileno()).st_size))


def checksums(paths: Iterable[Path]) -> dict[str, int]:
    """The CRC-32 of each of these small files that can be read, which any Python on another host can compare."""
    found = {}
    for path in paths:
        with swallow(OSError):
            found[str(path)] = zlib.crc32(path.read_bytes())
    return found


def replace(path: Path, data: bytes, *, synced: bool = False) -> None:
    """Write a file, so that a reader finds all of it or none. Any number of nodes and threads may, at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_bytes(data)
        if synced:
            sync(draft)
        draft.replace(path)
    except BaseException:
        with swallow(OSError):
            draft.unlink()
        raise


def flush(descriptor: int) -> None:
    """`os.fsync`, which on macOS would leave the data in the drive's cache."""
    full = getattr(fcntl, "F_FULLFSYNC", None)
    if full:
        with swallow(OSError):  # network filesystems refuse it
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)


def sync_tree(top: Path) -> None:
    """Put a file, or a folder and all in it, on the disk."""
    if top.is_symlink():
        return
    paths = [top]
    for folder, folders, files in os.walk(top):
        paths += [Path(folder, name) for name in folders + files]
        if len(paths) > _MOST_SYNCED_ONE_BY_ONE and _sync_filesystem(top):
            return
    for path in paths:
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            sync(path)


def _sync_filesystem(folder: Path) -> bool:
    """This is far quicker than syncing many files one at a time. False where the system has no such call."""
    import ctypes

    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
    if syncfs is None:
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if syncfs(descriptor) != 0:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number), str(folder))
    finally:
        os.close(descriptor)
    return True


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's names, on the disk."""
    with swallow(PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            flush(descriptor)
        except OSError as error:
            # Some network and FUSE filesystems cannot sync a folder. Their server does it.
            if not path.is_dir() or error.errno not in _CANNOT_SYNC:
                raise
            note_swallowed(error)
        finally:
            os.close(descriptor)


def await_names(folder: Path, names: Iterable[str]) -> None:
    """Wait for what another node has added to a folder."""
    for name in names:
        if not os.path.lexists(folder / name):
            exists(folder / name)


def await_visible(path: Path) -> None:
    """Wait for a path that another node has made on storage that we share."""
    if any(exists(path) for _ in polling(LONGEST_LAG)):
        _is_listed(path / "-")  # looking into it makes the files inside show too
    else:
        warn(f"{path} was made on another node, but after {LONGEST_LAG:g} s it still does not show here.")


def memory_file() -> int:
    """The descriptor of an empty file that has no name."""
    if hasattr(os, "memfd_create"):  # This needs no folder that can be written, but conda's Python lacks it.
        return os.memfd_create("nodewise")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
