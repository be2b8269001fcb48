"""What runs when a process ends, how it learns that it is failing, and what a forked child forgets."""

import atexit
import builtins
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from opcode import opmap
from types import FrameType, TracebackType
from typing import Any, TypeVar

from .debug import swallow

T = TypeVar("T")

UNFINISHED = 75  # EX_TEMPFAIL: the status of a run that stopped in good order, and can be resumed
REQUEUE_WANTED = 85  # the same, from a run that cannot reach Slurm and leaves that to its batch script


def per_process(state: T) -> T:
    """Have a forked child start this object afresh. Its class must take no arguments."""
    os.register_at_fork(after_in_child=functools.partial(type(state).__init__, state))
    return state


@dataclass
class _Hooks:
    installed: bool = False
    before_shutdown: list[Callable[[], object]] = field(default_factory=list)
    at_exit: list[Callable[[], object]] = field(default_factory=list)
    on_failure: list[Callable[[BaseException], object]] = field(default_factory=list)
    failure: BaseException | None = None
    # The main thread's latest SystemExit, which may have been caught, and where each frame was when it was raised.
    last_exit: tuple[BaseException, list[tuple[FrameType, int]]] | None = None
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
    _hooks.at_exit.insert(0 if last else len(_hooks.at_exit), action)


def on_failure(action: Callable[[BaseException], object], *, first: bool = False) -> None:
    """Call `action`, once, with the exception that ends this process. They run in order, unless one is `first`."""
    _install()
    _hooks.on_failure.insert(0 if first else len(_hooks.on_failure), action)


def note_failure(error: BaseException) -> None:
    """Say that this exception ends the process. An exit with status 0, 75 or 85 is no failure."""
    is_clean = isinstance(error, SystemExit) and error.code in (None, 0, UNFINISHED, REQUEUE_WANTED)
    with _hooks.lock:
        if not has_failed() and not is_clean:
            _hooks.failure = error
            for action in _hooks.on_failure:
                action(error)


def has_failed() -> bool:
    return _hooks.failure is not None


def look_for_failure() -> None:
    """Once the main thread has ended, find out how. Another library may have replaced our `sys.excepthook`."""
    if _hooks.last_exit and all(_got_no_further(*place) for place in _hooks.last_exit[1]):
        note_failure(_hooks.last_exit[0])
    # A prompt and a test runner both keep exceptions that did not end the process.
    error: Any = None if _is_interactive() else getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    if trace and not trace.tb_frame.f_back and _got_no_further(trace.tb_frame, trace.tb_lasti):
        note_failure(error)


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
    if errors:
        raise errors[0]


def exit_now(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with swallow(Exception):
            stream.flush()
    os._exit(status)


def _install() -> None:
    if _hooks.installed:
        return
    _hooks.installed, previous = True, sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if not _is_interactive():
            note_failure(error)

    sys.excepthook = hook
    _watch_exits()
    atexit.register(_at_exit)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize  # its children may end without running atexit

        Finalize(None, _at_exit, exitpriority=100)


@functools.cache
def _watch_exits() -> None:
    """Python shows exit handlers no status, so remember each SystemExit on its way out."""

    def remember(error: BaseException) -> None:
        if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
            stack = traceback.walk_stack(sys._getframe(2))
            _hooks.last_exit = error, [(frame, frame.f_lasti) for frame, _ in stack]

    if monitoring := getattr(sys, "monitoring", None):
        for tool in [tool for tool in (4, 3) if not monitoring.get_tool(tool)][:1]:  # the others are reserved
            event = monitoring.events.PY_UNWIND
            monitoring.use_tool_id(tool, "nodewise")
            monitoring.register_callback(tool, event, lambda _, __, error: remember(error))
            monitoring.set_events(tool, event)
            return

    # Python 3.11 has no such events, so there only calls of the exit functions can be seen.
    def call(function: Callable[..., object], *status: object, **named: object) -> None:
        try:
            function(*status, **named)
        except SystemExit as error:
            remember(error)
            raise

    for owner, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if hasattr(owner, name):
            setattr(owner, name, functools.partial(call, getattr(owner, name)))


def _got_no_further(frame: FrameType, instruction: int) -> bool:
    """Whether an exception that met this frame at this instruction also left it."""
    return frame.f_lasti == instruction or frame.f_code.co_code[frame.f_lasti] == opmap["RERAISE"]


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _at_exit() -> None:
    if error := sys.exception():  # multiprocessing calls us while the exception is in flight
        note_failure(error)
    look_for_failure()
    failed = False
    try:
        run_before_shutdown()
    except Exception as late:
        failed = not has_failed()  # otherwise the status is already bad, and this follows from that
        if failed:
            traceback.print_exception(late)
            note_failure(late)
    while _hooks.at_exit:
        _hooks.at_exit.pop()()
    if failed:
        exit_now(1)  # an exception or sys.exit here would leave the status at 0
