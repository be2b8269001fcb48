"""Says when torch's flight recorder must not be read, because it may be adding a group to its tables.

It adds one when the group is made, and again at its first collective. Reading takes no lock, and crashes the process
if it meets an entry that is half added. So the moment is told from the groups' own counts and the main thread's frame.
Those do not show it for a group that begins with a send or a receive, nor for one that another thread makes.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from .._base.python_internals import main_thread_frame

_DISTRIBUTED = os.path.join("torch", "distributed", "")


class _Position(NamedTuple):
    frame: int
    instruction: int
    file: str
    function: str


def _main_thread_position() -> _Position | None:
    """It is None in the main thread itself, which is then in no call of torch."""
    frame = main_thread_frame()
    if frame is None or threading.current_thread() is threading.main_thread():
        return None
    return _Position(id(frame), frame.f_lasti, frame.f_code.co_filename, frame.f_code.co_name)


class NewGroups:
    """`begun` counts a group's collectives. `maker` names the function in which torch makes a group.

    A first collective has been recorded once the main thread has moved on, or else after `longest` seconds.
    """

    def __init__(self, begun: Callable[[Any], int | None], maker: str, longest: float) -> None:
        self._begun = begun
        self._maker = maker
        self._longest = longest
        self._added: WeakSet[Any] = WeakSet()
        self._first_seen: WeakKeyDictionary[Any, tuple[_Position | None, float]] = WeakKeyDictionary()

    def may_be_adding(self, groups: Iterable[Any]) -> bool:
        before = _main_thread_position()
        counts = {group: self._begun(group) for group in groups if group not in self._added}
        now = _main_thread_position()
        is_adding = False
        for group, count in counts.items():
            if count == 0:  # Counting lets other threads run, so a first collective may have begun since.
                is_adding |= now is not None and now != before and _DISTRIBUTED in now.file
            elif count == 1 and self._is_in_first_collective(group, now):
                is_adding = True
            else:
                self._added.add(group)
        return is_adding or (now is not None and now.function == self._maker)

    def _is_in_first_collective(self, group: Any, now: _Position | None) -> bool:
        position, since = self._first_seen.setdefault(group, (now, time.monotonic()))
        return now is not None and now == position and time.monotonic() - since < self._longest
