"""A lock on a file, by which the kernel vouches for a process that others cannot see.

The lock lasts while its process is stopped or suspended, and ends when that dies. It shows in all the containers of
a machine, and on other machines where the storage carries locks. Not all storage does, so a free lock proves nothing.
"""

import fcntl
import os
import struct
import sys
import threading
from pathlib import Path

from .debug import swallow

_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length and pid
_BYTE = 1 << 62  # far beyond any content, because an SMB server refuses to write to a range that is locked
SLOTS = 1 << 61  # Each is a byte of its own, so that processes which lock one file can be told apart.
_PATIENCE = 2.0  # seconds; NFS waits for ever for a lock service that is down

_descriptors: set[int] = set()


class Presence:
    """Holds the lock on a file or a folder until `end`, if the storage allows."""

    def __init__(self, path: Path, slot: int = 0) -> None:
        self._pid = os.getpid()
        self._descriptor = -1
        with swallow(OSError):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            _descriptors.add(self._descriptor)
            _control(self._descriptor, slot, take=True)

    def end(self) -> None:
        descriptor = self._descriptor
        self._descriptor = -1
        if descriptor >= 0 and self._pid == os.getpid():
            _close(descriptor)


def is_present(path: Path, slot: int = 0) -> bool:
    """Whether some process holds the lock on this file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return _control(descriptor, slot, take=False) != fcntl.F_UNLCK
    finally:
        os.close(descriptor)


def _control(descriptor: int, slot: int, *, take: bool) -> int:
    """Take the lock, or ask who has it. Returns the type in the kernel's answer, or F_UNLCK if there is none."""
    answers = [fcntl.F_UNLCK]

    def ask() -> None:
        if sys.platform == "linux":
            # A lock of the open file, unlike one of the process, survives when we close the file elsewhere.
            command, kind = (fcntl.F_OFD_SETLK, fcntl.F_RDLCK) if take else (fcntl.F_OFD_GETLK, fcntl.F_WRLCK)
            with swallow(OSError):
                answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, _BYTE + slot, 1, 0))
                answers.append(_FLOCK.unpack(answer)[0])

    with swallow(RuntimeError):  # Python is exiting, or has run out of threads
        thread = threading.Thread(target=ask, name="nodewise-presence", daemon=True)
        thread.start()
        thread.join(_PATIENCE)
    return answers[-1]


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    with swallow(OSError):
        os.close(descriptor)


def _close_in_child() -> None:
    """A forked child, such as a loader's worker, would otherwise hide its parent's death."""
    for descriptor in list(_descriptors):
        _close(descriptor)


os.register_at_fork(after_in_child=_close_in_child)
