"""Whether the code that opened a file has kept something, as a library does that loads each model once.

Libraries are too large for `retention` to go through. So this looks only at what the functions on the stack name, when
the file is opened and again when the task has ended.
"""

import os
import sys
from collections.abc import Container, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ..._base.debug import swallow
from ..._base.libraries import is_library_file
from ..._base.pickling import CACHED_FUNCTION
from .places import Places

_MOST_FILES = 200  # of one task
_WIDEST = 100
_IF_MISSING = {"FileNotFoundError", "OSError", "IOError"}
_OURS = os.path.abspath(f"{__file__}/../../..") + os.sep

Slot = tuple[Any, str]  # a namespace, and a name in it


class Openers:
    def __init__(self, places: Places) -> None:
        self.lasting: Container[int] = ()  # These are the ids of objects that outlast a task.
        self.opened: set[str] = set()
        self.optional: set[str] = set()  # The user's code is ready for these to be missing.
        self._places = places
        self._kept: set[str] = set()
        self._before: dict[str, list[tuple[Slot, Any]]] = {}

    def before_open(self, path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int) or flags & (os.O_WRONLY | os.O_APPEND) or len(self.opened) > _MOST_FILES:
            return
        with swallow(Exception):  # The open itself must go on as it would have.
            path = os.path.abspath(os.fsdecode(path))
            if path in self.opened or "-packages/" in path or not self._places.can_count(path):
                return
            self.opened.add(path)
            if _expects_an_error():
                self.optional.add(path)
            before = self._before[path] = []
            for frame in _callers():
                if _always_keeps(frame):
                    self._kept.add(path)
                    return
                before += [(slot, _mark_of(slot)) for slot in self._slots(frame)]

    def take(self) -> tuple[set[str], set[str]]:
        """The files that Python has opened since the last call, and those of them from which something is kept."""
        opened, kept, before = self.opened, self._kept, self._before
        self.opened, self._kept, self._before = set(), set(), {}
        self.optional.clear()
        for path, marks in list(before.items()):
            with swallow(Exception):  # Another thread may be changing them.
                if any(_mark_of(slot) != mark for slot, mark in marks):
                    kept.add(path)
        return opened, kept

    def _slots(self, frame: FrameType) -> Iterator[Slot]:
        """Where this function could store something for good."""
        code, names = frame.f_code, frame.f_code.co_names
        holders = [frame.f_globals.get(name) for name in names]
        yield from ((frame.f_globals, name) for name in names)
        caches = [name for name in code.co_freevars if "cache" in name or "memo" in name]
        if caches or code.co_varnames[:1] in (("self",), ("cls",)):
            own = frame.f_locals
            yield from (({name: own.get(name)}, name) for name in caches)
            holders += [own.get("cls"), type(own.get("self"))]
            if "self" in own and id(own["self"]) in self.lasting:
                yield from ((_attributes(own["self"]), name) for name in names)
        for holder in holders:
            is_module = type(holder) is ModuleType and holder.__name__ not in sys.stdlib_module_names
            if is_module or issubclass(type(holder), type):
                yield from ((vars(holder), name) for name in names if name in vars(holder))


def _callers() -> Iterator[FrameType]:
    """Up to the worker's own code. The script's variables are left to `retention`, since each map has its own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    while frame and not frame.f_code.co_filename.startswith((_OURS, "<frozen importlib")):
        if frame.f_globals.get("__name__") != "__main__":
            yield frame
        frame = frame.f_back


def _expects_an_error() -> bool:
    """Whether the nearest function of the user's names the exception for a missing file."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not _IF_MISSING.isdisjoint(frame.f_code.co_names)


def _always_keeps(frame: FrameType) -> bool:
    """Whether it imports a module, or runs behind `functools.cache`."""
    if frame.f_code.co_name == "<module>":
        return frame.f_back is not None and frame.f_back.f_code.co_filename.startswith("<frozen importlib")
    first, *others = frame.f_code.co_qualname.split(".")
    found: Any = frame.f_globals.get(first)
    for name in others:
        found = vars(found).get(name) if issubclass(type(found), type) else None
    if type(found) in (staticmethod, classmethod, property):
        found = found.fget if type(found) is property else found.__func__
    return type(found) is CACHED_FUNCTION


def _mark_of(slot: Slot) -> Any:
    namespace, name = slot
    return _mark(namespace.get(name), 2)


def _mark(value: Any, depth: int) -> Any:
    """It differs after something has been stored in the value. Counting and logging are no storing."""
    kind = type(value)
    if kind in (int, float, bool) or issubclass(kind, ModuleType | type | FunctionType):
        return None
    if kind is CACHED_FUNCTION:
        return value.cache_info().misses
    if issubclass(kind, dict):  # A full cache keeps its length.
        return id(value), dict.__len__(value), id(next(reversed(dict.keys(value)), None))
    if kind in (list, set):
        return id(value), len(value)
    attributes = _attributes(value) if depth and kind.__module__ != "logging" else {}
    if len(attributes) > _WIDEST:
        return id(value)
    return (
        None if value is None else (id(value), [_mark(part, depth - 1) for part in list(attributes.values())])
    )


def _attributes(value: Any) -> Any:
    """This runs none of a proxy's code."""
    if type(value).__dictoffset__:
        with swallow(AttributeError, TypeError):
            return object.__getattribute__(value, "__dict__")
    return {}
