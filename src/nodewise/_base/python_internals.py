"""All that nodewise knows of the private workings of Python, and of pytest.

tests/base/test_python_internals.py fails when one of them changes.
"""

import builtins
import dis
import functools
import opcode
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from .features import Feature

Position = tuple[FrameType, int]  # a frame, and the instruction that it was at

_FREE_TOOL_IDS = 4, 3  # The other ids of `sys.monitoring` are reserved for debuggers, profilers and the like.

_EXITS = {"exit", "quit", "SystemExit"}
_CHOICE = ["POP_JUMP_FORWARD_IF_FALSE", "LOAD_CONST", "JUMP_FORWARD", "LOAD_CONST"]
_PLAIN_TYPES = bool, int, str, list, tuple, set, dict, type(None)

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


class PendingExit:
    """The exit of `sys.exit(main())` on Python 3.11, where that line has fetched `sys.exit` before we could wrap it.

    So the status is read from the instructions at which the frames end. Only constants and variables show there.
    A frame keeps its variables alive, so none is held that the program would go on without.
    """

    def __init__(self) -> None:
        self._outer: list[Position] = []
        # Each of these calls the next, and exits with its result or returns it.
        self._chain: list[Position] = []
        is_main = threading.current_thread() is threading.main_thread()
        if sys.version_info >= (3, 12) or not is_main or not _SEEING_EXITS.is_on():
            return
        stack = [(each, each.f_lasti) for each, _ in traceback.walk_stack(sys._getframe(1))][::-1]
        starts = [at for at, (each, _) in enumerate(stack) if _is_script(each) or _exits_next(each)]
        if not starts:
            return
        start = end = starts[-1]
        is_passed_on = _exits_next(stack[start][0])
        while is_passed_on and end + 1 < len(stack):
            end += 1
            is_passed_on = _steps(stack[end][0])[1][0].opname == "RETURN_VALUE"
        self._outer, self._chain = stack[:start], stack[start : end + 1]

    def status(self) -> object:
        """Once the script is over. None if it has ended in another way, or if the status does not show."""
        if all(was_left_by_exception(*position) for position in self._outer):
            return _status_from(self._chain)
        return None


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _steps(frame: FrameType) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """Its instructions up to the one that it is at, and those after that."""
    steps = list(dis.get_instructions(frame.f_code))
    count = sum(step.offset <= frame.f_lasti for step in steps)
    return steps[:count], steps[count:]


def _exits_next(frame: FrameType) -> bool:
    """Whether the result of the call that it is in goes straight to an exit."""
    if _EXITS.isdisjoint(frame.f_code.co_names):
        return False
    done, ahead = _steps(frame)
    return _ends_in_exit([*done, *ahead[:2]]) and done[-1].opname == "CALL"


def _ends_in_exit(steps: Sequence[dis.Instruction]) -> bool:
    """Whether the last two are the call of an exit with one argument. Its name begins where that call does."""
    if [(step.opname, step.arg) for step in steps[-2:]] != [("PRECALL", 1), ("CALL", 1)]:
        return False
    starts = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
    names = [step.argrepr for step, start in zip(steps, starts, strict=True) if start == starts[-1]]
    return any(name.removeprefix("NULL + ") in _EXITS for name in names)


def _status_from(chain: Sequence[Position]) -> object:
    """What the first of these frames has returned or exited with, or None."""
    if not chain:
        return None
    (frame, call), *inner = chain
    done, _ = _steps(frame)
    if was_left_by_exception(frame, call):
        return _status_from(inner)
    is_return = done[-1].opname == "RETURN_VALUE"
    end = len(done) - (done[-1].opname in ("RETURN_VALUE", "RAISE_VARARGS"))
    if not is_return:
        if not _ends_in_exit(done[:end]):
            return None
        end -= 2
    if [step.opname for step in done[end - 4 : end]] == _CHOICE:
        return _chosen(frame, done[: end + 1])
    value, after = done[end - 1], done[end:]
    if any(step.is_jump_target for step in after):  # The value may have come from another branch.
        return None
    if value.offset <= call < after[0].offset:
        return _status_from(inner)
    return _loaded(frame, value)


def _chosen(frame: FrameType, steps: Sequence[dis.Instruction]) -> object:
    """The value of `1 if errors else 0`, which these end with, but for the last. No code of the script's is run."""
    load, _, first, _, second, after = steps[-6:]
    jumps = [
        step for step in steps if step.opcode in dis.hasjrel and load.offset < step.argval <= after.offset
    ]
    condition = _loaded(frame, load, otherwise=object())
    # With more jumps, it is part of a longer choice.
    if len(jumps) != 2 or type(condition) not in _PLAIN_TYPES:
        return None
    return first.argval if condition else second.argval


def _loaded(frame: FrameType, step: dis.Instruction, otherwise: object = None) -> object:
    if step.opname in ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL"):
        return {**frame.f_globals, **frame.f_locals}.get(step.argval, otherwise)
    return step.argval if step.opname == "LOAD_CONST" else otherwise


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


def main_thread_frame() -> FrameType | None:
    """Where the main thread is now, unless it has ended."""
    return sys._current_frames().get(threading.main_thread().ident or 0)
