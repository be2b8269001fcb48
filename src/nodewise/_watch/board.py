"""A rank's board: a file in memory, which the rank shares with the monitor of its node.

It begins with the rank's counters. After them `faulthandler` writes the rank's stacks, when the monitor sends a
signal for that. Neither needs the GIL, so a rank that holds it can still be read.
"""

import faulthandler
import os
import signal
import threading

from .._base.files import memory_file
from . import progress, sampler

# Scripts and launchers have their own uses for the common signals. Other systems than Linux have no real-time ones.
STACKS_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGURG

_LARGEST_DUMP = 1 << 20  # bytes


def create() -> int:
    """The descriptor of a new board."""
    board = memory_file()
    erase_dump(board)
    return board


def adopt(board: int) -> None:
    """For a rank: keep its counters on this board, and answer the monitor's signal. The descriptor stays open."""
    os.set_inheritable(board, False)
    if threading.current_thread() is threading.main_thread():
        # Python puts the earlier action back while it shuts down, and by default this signal kills.
        signal.signal(STACKS_SIGNAL, signal.SIG_IGN)
    faulthandler.register(STACKS_SIGNAL, board)
    progress.share(board)  # This comes after the handler, because it tells the monitor that it may signal.
    sampler.start()


def read_counters(board: int) -> progress.Sample:
    data = os.pread(board, progress.SIZE, 0)
    return progress.up_to_date(memoryview(data).cast("d").tolist())


def is_adopted(board: int) -> bool:
    return bool(read_counters(board).since)


def read_dump(board: int) -> str:
    size = os.fstat(board).st_size - progress.SIZE
    return os.pread(board, min(size, _LARGEST_DUMP), progress.SIZE).decode(errors="replace")


def erase_dump(board: int) -> None:
    """The rank's descriptor shares its position with this one, so the next dump goes right after the counters."""
    os.ftruncate(board, progress.SIZE)
    os.lseek(board, progress.SIZE, os.SEEK_SET)
