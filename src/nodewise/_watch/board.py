"""A rank's board: a file in memory, which the rank shares with the monitor of its node.

It begins with the rank's counters. After them come the rank's stacks, when the monitor asks for them. Both can be had
from a rank that holds the GIL.
"""

import faulthandler
import os
import signal
import threading

from .._base.files import memory_file
from .._base.stack_dumps import DumpFile
from . import progress, sampler

# Scripts and launchers have their own uses for the common signals. Other systems than Linux have no real-time ones.
STACKS_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGURG


def create() -> int:
    """The descriptor of a new board."""
    board = memory_file()
    dumps(board).erase()
    return board


def adopt(board: int) -> None:
    """For a rank: keep its counters on this board, and answer the monitor's signal. The descriptor stays open."""
    os.set_inheritable(board, False)
    if threading.current_thread() is threading.main_thread():
        # Python puts the earlier action back while it shuts down, and by default this signal kills.
        signal.signal(STACKS_SIGNAL, signal.SIG_IGN)
    # The kernel gives it to the main thread. The other threads may be running, so their frames are left alone.
    faulthandler.register(STACKS_SIGNAL, board, all_threads=False)
    progress.share(board)  # This comes after the handler, because it tells the monitor that it may signal.
    sampler.start(dumps(board))


def read_counters(board: int) -> progress.Sample:
    data = os.pread(board, progress.SIZE, 0)
    return progress.up_to_date(memoryview(data).cast("d").tolist())


def is_adopted(board: int) -> bool:
    return bool(read_counters(board).since)


def dumps(board: int) -> DumpFile:
    return DumpFile(board, progress.SIZE)
