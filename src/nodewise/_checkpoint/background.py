"""Runs this process's saves behind training, one after another.

All ranks call `save` in the same order, so their saves meet in the same order on one channel, even when
several `Checkpoints` are in use.
"""

import contextlib
import os
import threading
from collections.abc import Callable

from .._control.session import Session, before_shutdown
from .._errors import RankLost

CHANNEL = "checkpoint"

_pending: list["Save"] = []  # running, or failed with nobody told yet
_registered = False


class Save:
    def __init__(self, session: Session, work: Callable[[], object]) -> None:
        global _registered
        if not _registered:
            _registered = True
            before_shutdown(_at_exit)
        self._session = session
        self._error: Exception | None = None
        self._done = threading.Event()
        # Not a daemon: Python starts no thread once only daemons are left, and serving peers needs some.
        thread = threading.Thread(
            target=self._run, args=(work, _pending[-1:]), name="nodewise-save", daemon=False
        )
        thread.start()
        _pending.append(self)

    def _run(self, work: Callable[[], object], earlier: list["Save"]) -> None:
        try:
            for save in earlier:
                save._done.wait()
            work()
        except Exception as error:
            self._error = error
        finally:
            self._done.set()

    def wait(self) -> None:
        """Raises the save's error, the first time only."""
        if self in _pending:
            self._done.wait()
            _pending.remove(self)
            if isinstance(self._error, RankLost):
                self._session.check()  # raised afresh in this thread, which stands the watchdog down
            if self._error:
                raise self._error


def settle() -> None:
    """Wait for every save to end, and leave their errors for `wait`."""
    for save in list(_pending):
        save._done.wait()


def wait_for_all() -> None:
    settle()
    with contextlib.ExitStack() as stack:  # so that no error hides another
        for save in _pending:
            stack.callback(save.wait)


def _at_exit() -> None:
    global _registered
    _registered = False
    wait_for_all()


def _after_fork() -> None:
    global _registered
    _registered = False
    _pending.clear()


os.register_at_fork(after_in_child=_after_fork)
