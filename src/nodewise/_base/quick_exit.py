"""Ends a finished process without Python's own shutdown, which a thread inside native code may not survive.

Python ends a daemon thread that asks for the GIL during its shutdown by unwinding it, and C++ answers by aborting.
"""

import atexit
import gc
import io
import sys
from types import FrameType

from . import exit_hooks, python_internals
from .debug import debug, swallow


def script_frame() -> FrameType:
    """The main thread's outermost frame, which later tells whether the script ran to its end."""
    frame = python_internals.main_thread_frame()
    assert frame
    while frame.f_back:
        frame = frame.f_back
    return frame


def after_handlers(script: FrameType) -> None:
    """From an exit handler of a script that has not failed: end with its status once the other handlers have run."""
    status = exit_hooks.clean_status()
    if status is None and python_internals.has_returned(script):
        status = 0
    if status is None:
        debug("the exit status is not known, so Python shuts down as usual")
        return
    atexit.register(_Last(status))


class _Last:
    """A handler that is registered during the exit is never called. Python drops it when all the others have run."""

    def __init__(self, status: int) -> None:
        self._status = status

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        try:
            _close_files()
        finally:
            exit_hooks.exit_now(self._status)


def _close_files() -> None:
    """The shutdown would write out the files that the script has left open."""
    names = vars(sys.modules["__main__"])
    for name in list(names):
        names[name] = None
    gc.collect()
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with swallow(OSError, ValueError):
                if each.writable():
                    each.flush()
