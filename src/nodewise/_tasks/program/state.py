"""What `setup` has changed in a worker, and what a call has left behind there."""

import os
import posix
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from ..._base.debug import swallow
from ..parcel import MISSING, Address

_DEEPEST = 4
_WIDEST = 1000
_HEAP_TYPE = 1 << 9  # A class that is written in Python has this flag.


class Picture(NamedTuple):
    """How a value stood at one moment."""

    value: Any
    summary: Any  # It changes when the value is changed in place, if its parts are not pictured.
    parts: dict[Any, "Picture"] | None


def picture(value: Any, depth: int = 0) -> Picture:
    members = _members(value, depth)
    if members is not None and depth < _DEEPEST and (depth == 0 or len(members) <= _WIDEST):
        return Picture(value, None, {step: picture(part, depth + 1) for step, part in members.items()})
    return Picture(value, _summary(value), None)


def changes(before: Picture, address: Address) -> Iterator[tuple[Address, Any]]:
    """The smallest parts that are new or other than they were, so that the rest of a dict is not among them."""
    if before.parts is None:
        if _summary(before.value) != before.summary:
            yield address, before.value
        return
    for step, part in (_members(before.value, 0) or {}).items():
        known = before.parts.get(step)
        if known is not None and known.value is part:
            yield from changes(known, (*address, step))
        else:
            yield (*address, step), part


def _members(value: Any, depth: int) -> dict[Any, Any] | None:
    """By the steps that lead to them."""
    kind = type(value)
    if issubclass(kind, dict):
        return {(key,): part for key, part in dict.items(value) if key != "__builtins__"}
    if issubclass(kind, ModuleType | type):
        is_looked_into = depth == 0 or (issubclass(kind, type) and value.__module__ == "__main__")
    else:
        is_looked_into = kind is SimpleNamespace or (kind.__flags__ & _HEAP_TYPE and kind.__dictoffset__)
    if not is_looked_into:
        return None
    return {name: part for name, part in vars(value).items() if not str(name).startswith("__")}


def _summary(value: Any) -> Any:
    if isinstance(value, list | set | dict):
        return len(value), list(map(id, value[:_WIDEST])) if isinstance(value, list) else None
    if isinstance(value, bytearray) or type(value).__name__ == "ndarray":
        with swallow(TypeError, ValueError, BufferError):
            return xxh3_128_digest(value)
    return None


class Traces:
    """Takes back what one call adds to these modules and classes, and what it does to the environment."""

    def __init__(self, holders: list[Any]) -> None:
        self._names = [(holder, set(vars(holder))) for holder in holders if holder is not MISSING]
        # `os.environ` keeps its variables in this dict, which is many times quicker to copy and to compare.
        self._variables = dict(posix.environ)
        self._modules = len(sys.modules)

    def remove(self) -> None:
        for holder, names in self._names:
            for name in vars(holder).keys() - names:
                if not name.startswith("__") and not isinstance(vars(holder)[name], ModuleType):
                    delattr(holder, name)
        if posix.environ == self._variables or self._has_imported_a_package():
            return
        for variable in posix.environ.keys() - self._variables.keys():
            del os.environb[variable]
        os.environb.update(self._variables)

    def _has_imported_a_package(self) -> bool:
        """It may have set variables that it needs, and it will not be imported again."""
        new = list(sys.modules)[self._modules :]
        return any("." not in name and name not in sys.stdlib_module_names for name in new)
