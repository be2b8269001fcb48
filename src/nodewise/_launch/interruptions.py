"""What reaches the launcher's loop from outside it: signals, and another thread's questions."""

import contextlib
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

_STACKS_WITHIN = 10.0  # seconds


@dataclass
class Interruptions:
    signals: deque[int]
    questions: SimpleQueue[SimpleQueue[str]] = field(default_factory=SimpleQueue)  # each waits for the stacks

    def stacks(self) -> str:
        """For that other thread: ask the running attempt where its ranks are."""
        answer: SimpleQueue[str] = SimpleQueue()
        self.questions.put(answer)
        try:
            return answer.get(timeout=_STACKS_WITHIN)
        except Empty:
            return "The ranks have not started yet, or are between two attempts."


@contextlib.contextmanager
def caught(numbers: Sequence[int]) -> Iterator[deque[int]]:
    """Collects these signals inside the block. Only the main thread can, so in another there are none."""
    signals: deque[int] = deque()
    if threading.current_thread() is not threading.main_thread():
        yield signals
        return
    with contextlib.ExitStack() as stack:
        for number in numbers:
            previous = signal.getsignal(number)
            is_under_nohup = number == signal.SIGHUP and previous == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, lambda number, _: signals.append(number))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield signals
