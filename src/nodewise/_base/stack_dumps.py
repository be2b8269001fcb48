"""Gets the stacks of another process, through the end of a file that both have open with one position.

`faulthandler` can write them from a signal's handler, with no GIL. But it then reads frames that running Python code
may be freeing, which can crash a healthy process. So a thread of that process answers, under the GIL. The handler is
only for a process whose thread does not answer, as when a call in C holds the GIL and no Python code can run.
"""

import faulthandler
import os
from typing import NamedTuple

from .debug import swallow

_QUESTION = b"\n"
_LARGEST = 1 << 20  # bytes


class DumpFile(NamedTuple):
    fd: int
    start: int  # The bytes before this have another use.

    def ask(self) -> None:
        self.erase()
        os.write(self.fd, _QUESTION)

    def is_asked(self) -> bool:
        """Whether a question is there, and no answer has begun."""
        return self.size() == len(_QUESTION)

    def answer_if_asked(self) -> None:
        """For a thread of the other process."""
        with swallow(OSError):  # The user's code may have closed the file.
            if self.is_asked():
                faulthandler.dump_traceback(self.fd)

    def size(self) -> int:
        return os.lseek(self.fd, 0, os.SEEK_CUR) - self.start

    def read(self) -> str:
        return os.pread(self.fd, min(self.size(), _LARGEST), self.start).decode(errors="replace")

    def erase(self) -> None:
        os.ftruncate(self.fd, self.start)
        os.lseek(self.fd, self.start, os.SEEK_SET)
