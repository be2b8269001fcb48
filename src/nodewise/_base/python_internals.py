"""All that nodewise knows of the private workings of Python, and of pytest.

tests/base/test_python_internals.py fails when one of them changes.
"""

import builtins
import functools
import opcode
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from .features import Feature

Position = tuple[FrameType, int]  # a frame, and the instruction that it was at

_FREE_TOOL_IDS = 4, 3  # The other ids of `sys.monitoring` are reserved for debuggers, profilers and the like.

_threading: Any = threading

_SEEING_EXITS = Feature(
    "Python",
    "a rank that exits with an error status may be taken for one that has finished",
    lambda: opcode.opmap["RERAISE"] and sys._getframe().f_lasti,
)
_SEEING_SHUTDOWN = Feature(
    "Python",
    "the other ranks do not learn that a rank's script is over while its thread pool runs",
    lambda: hasattr(threading, "_SHUTTING_DOWN"),
)
_ACTING_BEFORE_SHUTDOWN = Feature(
    "Python",
    "an executor with an engine must be shut down before the script ends",
    lambda: _threading._register_atexit,
)


def _has_popen() -> bool:
    from multiprocessing import popen_fork, process

    # Making a process would use up a number, from which later ones get their names. So its code is read instead.
    return "_popen" in process.BaseProcess.terminate.__code__.co_names and hasattr(
        popen_fork.Popen, "terminate"
    )


_REPLACING_TERMINATE = Feature(
    "Python", "a SIGTERM that reaches a prepared loader's workers ends them", _has_popen
)


def _has_config() -> bool:
    from multiprocessing import process

    return isinstance(vars(process.current_process())["_config"], dict)


_GIVING_TO_CHILDREN = Feature(
    "Python", "a process that a task spawns has neither the script's functions nor its values", _has_config
)


def watch_exits(remember: Callable[[SystemExit, list[Position]], object]) -> None:
    """Call `remember` with each SystemExit of the main thread, and with where its frames were. It may yet be caught.

    Python shows exit handlers no status, so this is the only way for them to learn it.
    """

    def notice(error: BaseException) -> None:
        if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
            # The two innermost frames are this function's and that of its caller below.
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
            remember(error, [(frame, frame.f_lasti) for frame in frames])

    if _SEEING_EXITS.is_on() and not _monitor_unwinding(notice):
        _wrap_exit_functions(notice)


def _monitor_unwinding(notice: Callable[[BaseException], None]) -> bool:
    """False on Python 3.11, which has no such events, and where other tools have taken the free ids."""
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is None:
        return False
    for tool in _FREE_TOOL_IDS:
        if not monitoring.get_tool(tool):
            event = monitoring.events.PY_UNWIND
            monitoring.use_tool_id(tool, "nodewise")
            monitoring.register_callback(tool, event, lambda _code, _offset, error: notice(error))
            monitoring.set_events(tool, event)
            return True
    return False


def _wrap_exit_functions(notice: Callable[[BaseException], None]) -> None:
    """This sees calls of `sys.exit`, `exit` and `quit`, but not a plain `raise SystemExit`."""

    def call(function: Callable[..., object], *status: object, **named: object) -> None:
        try:
            function(*status, **named)
        except SystemExit as error:
            notice(error)
            raise

    for owner, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if hasattr(owner, name):
            setattr(owner, name, functools.partial(call, getattr(owner, name)))


def was_left_by_exception(frame: FrameType, instruction: int) -> bool:
    """Whether an exception that met this frame at this instruction also left it.

    Either the frame got no further, or it ran a `finally` or `with` block and then raised the exception again.
    """
    if frame.f_lasti == instruction:
        return True
    return frame.f_code.co_code[frame.f_lasti] == opcode.opmap.get("RERAISE")


def has_returned(frame: FrameType) -> bool:
    """Whether a frame that has ended did so without an exception."""
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def is_shutting_down() -> bool:
    """Whether the main script is over. Python waits for thread pools before the main thread counts as ended."""
    if not threading.main_thread().is_alive():
        return True
    return _SEEING_SHUTDOWN.is_on() and bool(_threading._SHUTTING_DOWN)


def before_threads_are_joined(action: Callable[[], object]) -> None:
    """Run `action` as soon as the main script is over, which is earlier than `atexit`. The newest runs first."""
    if _ACTING_BEFORE_SHUTDOWN.is_on():
        _threading._register_atexit(action)


def can_replace_terminate() -> bool:
    return _REPLACING_TERMINATE.is_on()


def replace_terminate(process: Any, terminate: Callable[[], object]) -> None:
    """Change how a started `multiprocessing.Process` is terminated, also by Python itself at exit."""
    if can_replace_terminate():
        process._popen.terminate = terminate


def give_to_children(name: str, value: object) -> None:
    """Have it pickled with each process that `multiprocessing` spawns from here on, and loaded before the target."""
    from multiprocessing import process

    if _GIVING_TO_CHILDREN.is_on():
        vars(process.current_process())["_config"][name] = value


def drives_a_fixture(frame: FrameType) -> bool:
    """Whether this is the frame from which pytest runs a fixture that yields."""
    return frame.f_globals.get("__name__") == "_pytest.fixtures"


def clip_message(summary: traceback.TracebackException, clip: Callable[[str], str]) -> None:
    """Shorten the message that this summary will format. Without the private name, it is formatted whole."""
    facts = vars(summary)
    if "_str" in facts:
        facts["_str"] = clip(facts["_str"])
