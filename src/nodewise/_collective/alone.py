"""Blocks in which a process acts as a job of one."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from .._base.python_internals import drives_a_fixture

FREE = "alone"  # the user's own block, which promises nothing
FOLLOWING = "following"  # the followers' turn in `first`

_CAN_PAUSE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class _Block:
    kind: object  # FREE, FOLLOWING, or the `per` of a leader's turn
    thread: int
    generator: FrameType | None  # the block holds only while this runs, and so not for its consumer
    in_task: bool  # the block holds only for this asyncio task, and for those that it starts

    def holds_here(self) -> bool:
        if self.generator:
            return self.generator in _stack()
        if self.in_task:
            return self in _inherited.get()
        return self.thread == threading.get_ident()

    def is_paused(self) -> bool:
        """A generator that is paused has no caller."""
        return self.generator is not None and self.generator.f_back is None


_open: list[_Block] = []  # outermost first
_inherited: ContextVar[tuple[_Block, ...]] = ContextVar("nodewise's blocks", default=())


@contextmanager
def alone() -> Iterator[None]:
    """Act as a job of one: inside, `once` runs directly and barriers do nothing. Any rank may use it."""
    with block(FREE):
        yield


@contextmanager
def block(kind: object) -> Iterator[None]:
    owner = next(filter(_may_pause_inside, _stack()), None)
    in_task = bool(owner and owner.f_code.co_flags & inspect.CO_COROUTINE)
    new = _Block(kind, threading.get_ident(), None if in_task else owner, in_task)
    if in_task:
        still_open = [outer for outer in _inherited.get() if outer in _open]
        _inherited.set((*still_open, new))
    _open.append(new)
    try:
        yield
    finally:
        _open.remove(new)


def _stack() -> Iterator[FrameType]:
    """The frames outside the function that iterates over this, innermost first."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _may_pause_inside(frame: FrameType) -> bool:
    """Not if it is a context manager or a pytest fixture, which pauses in order to run code inside its blocks."""
    caller = frame.f_back
    if caller is None or not frame.f_code.co_flags & _CAN_PAUSE:
        return False
    return not drives_a_fixture(caller) and caller.f_code.co_name not in ("__enter__", "__aenter__")


def open_blocks() -> list[object]:
    """The kinds of the blocks that the calling code is in, outermost first."""
    if not _open:
        return []
    blocks = list(_open)  # Other threads may change the list.
    own = [each.kind for each in blocks if each.holds_here()]
    main = threading.main_thread().ident
    if own or threading.get_ident() == main:
        return own
    # A thread with no block of its own is in the main thread's: a `once` body may well start a pool.
    return [each.kind for each in blocks if each.thread == main and not each.is_paused()]


def is_alone() -> bool:
    return bool(open_blocks())


def inside_once() -> bool:
    """Whether this is a `once` body or a turn of `first`, and not an `alone` block within one."""
    blocks = open_blocks()
    return bool(blocks) and blocks[-1] != FREE
