"""Runs this process's saves behind training, one after another.

All ranks call `save` in the same order, so their saves meet in the same order on one channel, even when
several `Checkpoints` are in use.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..._base.debug import swallow
from ..._base.errors import RankLost
from ..._base.exit_hooks import before_shutdown, on_failure, per_process
from ..._base.text import warn
from ..._collective.session import Session

T = TypeVar("T")

CHANNEL = "checkpoint"
# Python 3.12.0 to 3.12.2 start no thread once the script has ended, and a script may end right after `save`.
STARTS_LATE_THREADS = not (3, 12) <= sys.version_info[:3] < (3, 12, 3)
_LAST_WAIT = 60.0  # seconds that a rank which has raised holds back the news, for a save under way

_pending = per_process(list["BackgroundSave"]())  # running, or failed with nobody told yet
_hooked = per_process(set[object]())


class BackgroundSave:
    """One save's work, which runs once or never, wherever an interrupt strikes.

    Store the object before you call `start`. Otherwise an interrupt could leave a save that nobody can wait for.
    """

    def __init__(self, session: Session, work: Callable[[], object]) -> None:
        self._session = session
        self._work = [work]  # If two threads are started, only the one that pops it runs it.
        self._earlier = _pending[-1:]
        self._error: Exception | None = None
        self._is_started = False
        self._done = threading.Event()

    def start(self) -> None:
        before_shutdown(wait_for_all)
        if not _hooked:
            on_failure(_finish_first, first=True)
            _hooked.add(_finish_first)
        _pending.append(self)
        self._start_thread()

    def _start_thread(self) -> None:
        # Not a daemon: Python starts no thread once only daemons are left, and serving peers needs some.
        threading.Thread(target=self._run, name="nodewise-save", daemon=False).start()
        self._is_started = True

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:  # an interrupted `start` did start its thread
            return
        try:
            while self._earlier:
                self._earlier.pop().join()
            work()
        except Exception as error:
            self._error = error
        finally:
            del work
            self._done.set()

    def is_done(self) -> bool:
        return self._done.is_set() or self not in _pending

    def join(self, limit: float | None = None) -> bool:
        if not self._is_started and self._work:
            self._start_thread()
        return self._done.wait(limit)

    def wait(self) -> None:
        """Raises the save's error, the first time only."""
        if self in _pending:
            self.join()
            _pending.remove(self)
            if isinstance(self._error, RankLost):
                self._session.check()  # raising it in this thread tells the watchdog that the script knows
            if self._error:
                raise self._error


@contextlib.contextmanager
def beside(action: Callable[[], T]) -> Iterator[list[T]]:
    """Runs `action` in a thread during the block. Afterwards the list holds its result.

    A thread pool would not do, because it takes no work once the script has ended.
    """
    results: list[T] = []

    def run() -> None:
        with swallow(Exception):  # It is run again below, where its error has a caller.
            results.append(action())

    thread = threading.Thread(target=run, name="nodewise-check")
    with swallow(RuntimeError):
        thread.start()
    try:
        yield results
    finally:
        if thread.ident:
            thread.join()
    if not results:
        results.append(action())


def settle() -> None:
    """Wait for every save to end, and leave their errors for `wait`."""
    for save in list(_pending):
        save.join()


def _finish_first(error: BaseException) -> None:
    """Let a save finish before the other ranks hear that this one has failed, because that news would end it."""
    if isinstance(error, RankLost):
        return
    deadline = time.monotonic() + _LAST_WAIT
    for save in list(_pending):
        if not save.join(max(0, deadline - time.monotonic())):
            warn(f"This rank has failed, and its save did not end within {_LAST_WAIT:g} s more.")
            return


def wait_for_all() -> None:
    settle()
    with contextlib.ExitStack() as stack:  # so that no error hides another
        for save in _pending:
            stack.callback(save.wait)
