"""The order of things when a process ends, and how it learns that it is ending badly."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable
from types import BuiltinFunctionType, TracebackType
from typing import NoReturn

UNFINISHED = 75  # EX_TEMPFAIL: the status of a run that stopped in good order, and can be resumed

_first: list[Callable[[], object]] = []
_last: list[Callable[[], object]] = []
_on_error: list[Callable[[BaseException], object]] = []
_owner: int | None = None
_error: BaseException | None = None


def first(action: Callable[[], object]) -> None:
    """Run `action` at `run_first()` or at exit. If it raises at exit, the status becomes 1."""
    _install()
    _first.append(action)


def at_very_end(action: Callable[[], object], *, last: bool = False) -> None:
    """Run `action` at exit, after the `first` ones. The latest added runs soonest, unless it is to be `last`."""
    _install()
    _last.insert(0 if last else len(_last), action)


def on_error(action: Callable[[BaseException], object]) -> None:
    """Call `action`, once, with the exception that ends this process."""
    _install()
    _on_error.append(action)


def ending_badly(error: BaseException) -> None:
    global _error
    if _owner == os.getpid() and _error is None and not is_clean_exit(error):
        _error = error
        for action in _on_error:
            action(error)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0, UNFINISHED)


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
    _watch_exit_status()
    atexit.register(_at_exit)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize  # its children may end without running atexit

        Finalize(None, _at_exit, exitpriority=100)


@functools.cache
def _watch_exit_status() -> None:
    """Python shows exit handlers no status, and wrapping `sys.exit` is too late for `sys.exit(main())`.

    But the interpreter reads the `code` of the SystemExit that ends it, with no Python frame left. So we stand in
    for that attribute. If a later Python does not allow it, every exit without an exception counts as clean.
    """
    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            ending_badly(error)
        return slot.__get__(error)

    def exit_with_instance(status: object = None, /) -> NoReturn:
        raise SystemExit(*([] if status is None else [status]))

    if sys.version_info < (3, 12) and isinstance(sys.exit, BuiltinFunctionType):
        sys.exit = exit_with_instance  # its own makes no instance unless something catches it
    with contextlib.suppress(Exception):
        gc.get_referents(vars(SystemExit))[0]["code"] = property(read, slot.__set__, slot.__delete__)
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _at_exit() -> None:
    if _owner != os.getpid():
        return
    # Another library may have replaced our hook, and multiprocessing calls us while the exception is in flight.
    # A prompt and pytest both keep exceptions that did not end the process.
    kept = None if _is_interactive() or "pytest" in sys.modules else getattr(sys, "last_value", None)
    if error := sys.exception() or kept:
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
