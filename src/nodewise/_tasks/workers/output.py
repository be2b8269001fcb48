"""What tasks print: a worker's log, and the end of each task's output, which goes with its failure.

A worker shares a scratch file with its pool, so that this outlives a crash. The file begins with a block for the
latest output. After that come the stacks that `faulthandler` writes.
"""

import os
import signal
import sys
from collections.abc import Callable

from ..._base.debug import swallow
from ..._base.errors import NodewiseError

TAIL = 4096  # bytes
# It wakes the thread that gives the stacks. Other systems than Linux have no real-time signals.
QUESTION_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGIO
_MARK = b"[nodewise: end of the output of "


def last_output(scratch: int, log: str | None) -> str:
    """The end of what the current task has printed. Only a log has the output of C code and of other programs."""
    data = os.pread(scratch, TAIL, 0).rstrip(b"\0")
    with swallow(OSError):
        if log:
            with open(log, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL))
                _, marked, data = file.read().rpartition(_MARK)
            if marked:  # The rest of the mark's line names the task before this one.
                _, _, data = data.partition(b"\n")
    return data.decode(errors="replace")


class TaskOutput:
    """A worker's own output. With a log it all goes there, and a line after each task's says whose it was."""

    def __init__(self, scratch: int, log: str | None) -> None:
        self.needs_mark = bool(log)
        self._scratch = scratch
        self._log = log
        self._tail = b""  # the end of the current task's output, if there is no log
        self._size = 0  # of the log, at its latest mark
        with swallow(AttributeError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        if log:
            self._redirect(log)
        else:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.write = self._copying(stream.write)  # type: ignore[method-assign]

    def last(self) -> str:
        self._flush()
        return last_output(self._scratch, self._log)

    def mark(self, source: str) -> None:
        """End the output of a task."""
        self._flush()
        with swallow(OSError):  # a log is not worth a result
            if not self._log:
                self._tail = b""
                self.needs_mark = False
                os.pwrite(self._scratch, bytes(TAIL), 0)
            elif os.lseek(self._file, 0, os.SEEK_CUR) != self._size:
                os.write(self._file, _MARK + f"{source}]\n".encode())
                self._size = os.lseek(self._file, 0, os.SEEK_CUR)

    def _redirect(self, log: str) -> None:
        import ctypes

        self._flush_c = ctypes.CDLL(None).fflush
        try:
            self._file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise NodewiseError(
                f"cannot write {log}: {error.strerror}. Give log_dir a folder that you can write to."
            ) from None
        self._size = os.lseek(self._file, 0, os.SEEK_END)
        for stream in 1, 2:
            os.dup2(self._file, stream)

    def _copying(self, write: Callable[[str], int]) -> Callable[[str], int]:
        def copy(text: str) -> int:
            written = write(text)
            self._tail = (self._tail + text[-TAIL:].encode(errors="replace"))[-TAIL:]
            self.needs_mark = True
            with swallow(OSError):
                os.pwrite(self._scratch, self._tail, 0)
            return written

        return copy

    def _flush(self) -> None:
        with swallow(AttributeError, OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            if self._log:
                self._flush_c(None)
