"""A map with `resume` inside a watched task: what its own tasks have used counts for that task too.

Its workers have logs of their own, and a result that it reuses reads nothing.
"""

import os
import sys
from collections.abc import Callable

from ..._base.debug import swallow
from . import events, uses

_EVENTS = {
    uses.FILE: events.READ,
    uses.GUESSED: events.READ,
    uses.SCRIPT: events.MODULE,
    uses.IMPORTED: events.MODULE,
    uses.FOLDER: events.LIST,
    uses.OUTPUT: events.WRITE,
    uses.BYPRODUCT: events.APPEND,
}
_NAMED_EVENTS = {
    uses.PROGRAM: events.PROGRAM_ON_PATH,
    uses.PACKAGE: events.PACKAGE,
    uses.UNWATCHED: events.ELSEWHERE,
}


def outer_task() -> Callable[[str, str, bytes], None] | None:
    """What passes a use on to the task in which this process runs, if there is one."""
    if not os.environ.get("NODEWISE_TASK") and not os.environ.get("NODEWISE_WATCH"):
        return None
    note = None
    with swallow(ImportError, OSError, AttributeError):
        import ctypes

        note = ctypes.CDLL(None).nodewise_note

    def pass_on(kind: str, name: str, state: bytes) -> None:
        event = _event(kind, name, state)
        if event and note:
            note(ord(event[0]), os.fsencode(event[1]))
        elif event:
            sys.audit(events.PASSED_ON, *event)

    return pass_on


def _event(kind: str, name: str, state: bytes) -> tuple[str, str] | None:
    if kind in (uses.FILE, uses.OUTPUT) and state == uses.PRESENT:
        return events.FOUND, os.path.abspath(name)
    if kind == uses.FILE and uses.measure_in(state):
        return events.TIMED if state.startswith(uses.TIMED) else events.SIZED, os.path.abspath(name)
    if kind in _EVENTS:
        return _EVENTS[kind], os.path.abspath(name)
    if kind == uses.VARIABLE and name != uses.ARGV:
        return events.INLINE_CODE, f"${name}"
    return (_NAMED_EVENTS[kind], name) if kind in _NAMED_EVENTS else None
