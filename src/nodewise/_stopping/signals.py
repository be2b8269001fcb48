"""Stop signals: each process notes them, and `should_stop` makes the ranks agree."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .._base.debug import swallow
from .._base.exit_hooks import per_process
from .._base.processes import STOP_SIGNALS
from .._collective import session
from .._collective.alone import is_alone
from .._collective.protocol.rounds import to_all
from .._recovery.background import in_background
from .._watch import progress
from . import task

_LONGEST_STRIDE = 16  # calls
_STRIDE_SECONDS = 0.1
# Seconds for which SIGTERM is held back from a script that has never asked for it, and then for its saves.
_TIME_TO_ASK = 5.0
_TIME_FOR_SAVES = 20.0

_previous: dict[signal.Signals, Any] = {}  # for each signal that we handle, the handler before ours


@dataclass
class _StopVote:
    """`stop`, `stride` and `calls` are the same on all ranks, so all exchange at the same call."""

    signalled: bool = False  # A stop signal has reached this process.
    for_good: bool = False  # Our handlers stay when a `listening` block ends.
    is_asked: bool = False  # The script asks whether a signal has come.
    blocks: int = 0  # how many `listening` blocks are open
    settle: Callable[[], object] | None = None  # waits for the saves that are under way
    has_waited: bool = False  # Nobody has asked about a SIGTERM in time, so it is to take its course.
    stop: bool = False  # The ranks have agreed to stop.
    stride: int = 1  # how many calls there are to an exchange
    calls: int = 0  # since the last exchange
    since: float = float("-inf")  # when that was


_state = per_process(_StopVote())


def should_stop() -> bool:
    """Whether SIGTERM, SIGUSR1 or SIGUSR2 has reached any rank. Every rank must call it, equally often.

    It turns True on all ranks at the same call, and stays so. Where calls are slow that is the first call
    after the signal; in a quick loop it is one of the next 16. Raises `RankLost` if a rank is gone.
    """
    install()
    _state.signalled |= task.asked_to_stop
    stop = _agree()
    task.was_told |= stop
    progress.tick("should_stop")
    return stop


def _agree() -> bool:
    if is_alone():
        return _state.signalled
    ranks = session.current()
    if ranks.world_size == 1:
        return _state.signalled
    _state.calls += 1
    if not _state.stop and _state.calls >= _state.stride:
        pace = (time.monotonic() - _state.since) / _state.calls
        _state.calls = 0
        vote = _state.signalled, pace
        _state.stop, slowest = ranks.exchange("should_stop", vote, to_all(_any_and_slowest))
        _state.stride = next_stride(_state.stride, slowest)
        _state.since = time.monotonic()
    return _state.stop


def _any_and_slowest(votes: list[tuple[bool, float]]) -> tuple[bool, float]:
    return any(stop for stop, _ in votes), max(pace for _, pace in votes)


def next_stride(stride: int, seconds_per_call: float) -> int:
    """How many calls until the next exchange."""
    # It only doubles, so that two calls in a row do not commit the ranks to 16 slow steps.
    fits = int(_STRIDE_SECONDS / max(seconds_per_call, 1e-9))
    return max(1, min(fits, 2 * stride, _LONGEST_STRIDE))


def signalled() -> bool:
    """Whether a stop signal has reached this process."""
    return _state.signalled


def is_stopping() -> bool:
    """Whether a stop signal is known here. It makes no collective call."""
    return _state.stop or _state.signalled


def install() -> None:
    """Handle stop signals from now on. Handlers that were there are still called."""
    _state.is_asked = True
    _state.for_good = True
    _take_over()


def hold_for(settle: Callable[[], object]) -> None:
    """`install`, for a script that may never call `should_stop`. SIGTERM then ends it, once `settle` has returned."""
    _state.settle = settle
    _state.for_good = True
    _take_over()


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Handle stop signals inside this block. `signalled` still answers for it afterwards."""
    if not _previous:
        _state.signalled = False
    taken = _take_over()
    _state.blocks += 1
    try:
        yield
    finally:
        _state.blocks -= 1
        if not _state.for_good and _on_main_thread():
            for number in taken:
                _give_back(number)


def ignore() -> None:
    """Be deaf to stop signals, for a process that is on its way out."""
    # A handler would not do: Python puts the default action back while it shuts down.
    if _on_main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _take_over() -> list[signal.Signals]:
    missing = [number for number in STOP_SIGNALS if number not in _previous]
    if not missing or not _on_main_thread():
        return []
    for number in missing:
        _previous[number] = signal.getsignal(number)
        signal.signal(number, _note)
    return missing


def _give_back(number: signal.Signals) -> None:
    # A handler that was set after ours stays. It may call ours, which then chains nothing.
    if number in _previous and signal.getsignal(number) is _note:
        signal.signal(number, _previous[number] or signal.SIG_DFL)
    _previous.pop(number, None)


_chaining: set[int] = set()


def _note(number: int, frame: FrameType | None) -> None:
    _state.signalled = True
    progress.put(is_warned=True)
    previous = _previous.get(signal.Signals(number))
    if callable(previous) and number not in _chaining:  # That handler may itself call ours.
        _chaining.add(number)
        try:
            previous(number, frame)
        finally:
            _chaining.discard(number)
    if number != signal.SIGTERM or previous != signal.SIG_DFL:
        return
    if not threading.main_thread().is_alive():
        # The script has ended, so nobody will ask. Python may start no thread now.
        signal.signal(signal.SIGALRM, _end_unless_saving)
        signal.setitimer(signal.ITIMER_REAL, _TIME_TO_ASK)
    elif _is_unheeded():
        if _state.has_waited:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        with swallow(RuntimeError):  # Python may be exiting, and then starts no thread.
            in_background("nodewise-sigterm", _end_unless_asked)


def _end_unless_saving(*_: object) -> None:
    own = progress.own()
    if own.pauses or own.state == progress.OTHERS:
        signal.setitimer(signal.ITIMER_REAL, _TIME_TO_ASK)
        return
    if _state.settle:
        _state.settle()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _is_unheeded() -> bool:
    if _state.is_asked or _state.blocks or signal.getsignal(signal.SIGTERM) is not _note:
        return False
    return _state.settle is not None


def _end_unless_asked() -> None:
    """The first `should_stop` may be only a step away. Only the main thread can restore the signal's action."""
    time.sleep(_TIME_TO_ASK)
    if _state.settle and _is_unheeded():
        wait([in_background("nodewise-sigterm", _state.settle)], _TIME_FOR_SAVES)
        _state.has_waited = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


# multiprocessing ends its children with SIGTERM and then waits for them, so they must not inherit our handler for
# it. They keep the other two, which Slurm sends to every process of a step.
os.register_at_fork(after_in_child=lambda: _give_back(signal.SIGTERM))
