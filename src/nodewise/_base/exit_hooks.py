"""What runs when a process ends, how it learns that it is failing, and what a forked child forgets."""

import atexit
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

from . import python_internals
from .debug import note_swallowed, swallow
from .python_internals import PendingExit, Position, was_left_by_exception

T = TypeVar("T")

UNFINISHED = 75  # EX_TEMPFAIL: the status of a run that stopped in good order, and can be resumed
REQUEUE_WANTED = 85  # the same, from a run that cannot reach Slurm and leaves that to its batch script


def per_process(state: T) -> T:
    """Have a forked child start this object afresh. Its class must take no arguments."""
    os.register_at_fork(after_in_child=functools.partial(type(state).__init__, state))
    return state


class _Exit(NamedTuple):
    """A SystemExit of the main thread, which may have been caught, and where each frame was when it was raised."""

    error: SystemExit
    positions: list[Position]


@dataclass
class _Hooks:
    installed: bool = False
    before_shutdown: list[Callable[[], object]] = field(default_factory=list)
    at_exit: list[Callable[[], object]] = field(default_factory=list)
    on_failure: list[Callable[[BaseException], object]] = field(default_factory=list)
    failure: BaseException | None = None
    last_exit: _Exit | None = None
    pending_exit: PendingExit | None = None
    clean_status: int | None = None
    lock: Any = field(default_factory=threading.RLock)


_hooks = per_process(_Hooks())


def before_shutdown(action: Callable[[], object]) -> None:
    """Run `action` in `nw.shutdown` or at exit, while still connected. If it raises at exit, the status is 1.

    A map's worker runs it at the end of the task instead, and an error then fails that task.
    """
    _install()
    if action not in _hooks.before_shutdown:
        _hooks.before_shutdown.append(action)


def at_exit(action: Callable[[], object], *, last: bool = False) -> None:
    """Run `action` at exit, after the `before_shutdown` ones. The newest runs first, unless it is to be `last`."""
    _install()
    if last:
        _hooks.at_exit.insert(0, action)
    else:
        _hooks.at_exit.append(action)


def on_failure(action: Callable[[BaseException], object], *, first: bool = False) -> None:
    """Call `action`, once, with the exception that ends this process. They run in order, unless one is `first`."""
    _install()
    if first:
        _hooks.on_failure.insert(0, action)
    else:
        _hooks.on_failure.append(action)


def note_failure(error: BaseException) -> None:
    """Say that this exception ends the process. An exit with status 0, 75 or 85 is no failure."""
    is_clean = isinstance(error, SystemExit) and error.code in (None, 0, UNFINISHED, REQUEUE_WANTED)
    with _hooks.lock:
        if isinstance(error, SystemExit) and is_clean:
            _hooks.clean_status = int(error.code or 0)
        if not has_failed() and not is_clean:
            _hooks.failure = error
            for action in _hooks.on_failure:
                action(error)


def has_failed() -> bool:
    return _hooks.failure is not None


def clean_status() -> int | None:
    """The status of the exit that ends this process, if one was seen and it is no failure."""
    return _hooks.clean_status


def look_for_failure() -> None:
    """Once the main thread has ended, find out how. Another library may have replaced our `sys.excepthook`."""
    last_exit = _hooks.last_exit
    if last_exit and all(was_left_by_exception(*position) for position in last_exit.positions):
        note_failure(last_exit.error)
    # A prompt and a test runner both keep exceptions that did not end the process.
    if _is_interactive():
        return
    error: Any = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    if trace and trace.tb_frame.f_back is None and was_left_by_exception(trace.tb_frame, trace.tb_lasti):
        note_failure(error)
    pending_exit = _hooks.pending_exit  # Another thread may drop it.
    if pending_exit and _hooks.clean_status is None:
        status = pending_exit.status()
        if isinstance(status, int | str):
            note_failure(SystemExit(status))


def pending() -> Sized:
    """A live view that is empty unless `run_before_shutdown` has work. Testing it costs a quick task nothing."""
    return _hooks.before_shutdown


def run_before_shutdown() -> None:
    """Run every `before_shutdown` action, and raise the first error."""
    errors = []
    while _hooks.before_shutdown:
        try:
            _hooks.before_shutdown.pop(0)()
        except Exception as error:
            errors.append(error)
    for later in errors[1:]:
        note_swallowed(later)
    if errors:
        raise errors[0]


def exit_now(status: int) -> None:
    """End the process from any thread, with its output flushed and no exit handler run."""
    for stream in (sys.stdout, sys.stderr):
        with swallow(Exception):
            stream.flush()
    os._exit(status)


def _install() -> None:
    if _hooks.installed:
        return
    _hooks.installed = True
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if not _is_interactive():
            note_failure(error)

    sys.excepthook = hook
    _watch_exits()
    _hooks.pending_exit = PendingExit()
    atexit.register(_at_exit)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize  # its children may end without running atexit

        Finalize(None, _at_exit, exitpriority=100)


@functools.cache
def _watch_exits() -> None:
    """It runs only once, because a forked child inherits what it sets up."""

    def remember(error: SystemExit, positions: list[Position]) -> None:
        _hooks.last_exit = _Exit(error, positions)

    python_internals.watch_exits(remember)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _at_exit() -> None:
    in_flight = sys.exception()  # multiprocessing calls us while it handles the exception.
    if in_flight:
        note_failure(in_flight)
    look_for_failure()
    # Their frames may hold files that the script left open. The last collection would close those out of order.
    _hooks.last_exit = _hooks.pending_exit = None
    has_failed_late = False
    try:
        run_before_shutdown()
    except Exception as error:
        if has_failed():  # The status is bad already, and this error follows from the first.
            note_swallowed(error)
        else:
            has_failed_late = True
            traceback.print_exception(error)
            note_failure(error)
    while _hooks.at_exit:
        _hooks.at_exit.pop()()
    if has_failed_late:
        exit_now(1)  # An exception or sys.exit here would leave the status at 0.
