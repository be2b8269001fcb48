"""Lets the space of removed files be given back behind the save that pruned them.

A local filesystem frees a file's blocks when its last name or descriptor goes, which takes seconds for gigabytes. So
a large file is held open while its name is removed, and a thread closes it.
"""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..._base.debug import swallow
from ..._base.exit_hooks import per_process
from . import mounts

_LARGE = 64 << 20  # bytes

_held: list[int] = []  # descriptors
_threads = per_process(list[threading.Thread]())


@contextlib.contextmanager
def behind(paths: Iterable[Path]) -> Iterator[None]:
    """The block removes these files."""
    try:
        for path in paths:
            with swallow(OSError):
                if os.lstat(path).st_size >= _LARGE and mounts.is_local_disk(path.parent):
                    _held.append(os.open(path, os.O_RDONLY))
        yield
    finally:
        if _held:
            thread = threading.Thread(target=_close_all, name="nodewise-free", daemon=True)
            try:
                thread.start()
                _threads.append(thread)
            except RuntimeError:  # The script has ended.
                _close_all()


def wait() -> None:
    """The next checkpoint may need the room."""
    with swallow(IndexError):
        while True:
            _threads.pop().join()


def _close_all() -> None:
    with swallow(IndexError):
        while True:
            with swallow(OSError):
                os.close(_held.pop())


# A loader's worker would hold the space for as long as it lives.
os.register_at_fork(after_in_child=_close_all)
