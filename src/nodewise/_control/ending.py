"""The order of things when a process ends, and how it learns that it is ending badly."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

_first: list[Callable[[], object]] = []
_last: list[Callable[[], object]] = []
_on_error: list[Callable[[BaseException], object]] = []
_owner: int | None = None
_error: BaseException | None = None


def first(action: Callable[[], object]) -> None:
    """Run `action` at `run_first()` or at exit. If it raises at exit, the status becomes 1."""
    _install()
    _first.append(action)


def at_very_end(action: Callable[[], object]) -> None:
    """Run `action` at exit, after the `first` ones. The latest added runs soonest."""
    _install()
    _last.append(action)


def on_error(action: Callable[[BaseException], object]) -> None:
    """Call `action`, once, with the exception that ends this process."""
    _install()
    _on_error.append(action)


def ending_badly(error: BaseException) -> None:
    global _error
    if _owner == os.getpid() and _error is None:
        _error = error
        for action in _on_error:
            action(error)


def is_ending_badly() -> bool:
    return _error is not None


def run_first() -> None:
    """Run them all, and raise the first error."""
    errors = []
    while _first and _owner == os.getpid():
        try:
            _first.pop(0)()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def exit_now(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def _install() -> None:
    global _owner, _error
    if _owner == os.getpid():
        return
    _owner, _error = os.getpid(), None
    del _first[:], _last[:], _on_error[:]  # those of the process that forked this one
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if not _is_interactive():
            ending_badly(error)

    sys.excepthook = hook
    atexit.register(_at_exit)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize  # its children may end without running atexit

        Finalize(None, _at_exit, exitpriority=100)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _at_exit() -> None:
    if _owner != os.getpid():
        return
    # Another library may have replaced our hook, and multiprocessing calls us while the exception is in flight.
    error = sys.exception() or (None if _is_interactive() else getattr(sys, "last_value", None))
    if (
        error
        and "pytest" not in sys.modules
        and not (isinstance(error, SystemExit) and error.code in (None, 0, 75))
    ):
        ending_badly(error)
    failed = False
    try:
        run_first()
    except Exception as late:
        failed = not is_ending_badly()  # otherwise the status is already bad, and this follows from that
        if failed:
            traceback.print_exception(late)
            ending_badly(late)
    while _last:
        _last.pop()()
    if failed:
        exit_now(1)  # an exception or sys.exit here would leave the status at 0
