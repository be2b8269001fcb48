"""Pickles of submitted functions. A script's own function goes by value, which costs more than a quick task.

So its pickle is used again, but only while everything that went into it is known to be the same.
"""

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

_CONSTANT = {int, float, complex, str, bytes, bool, type(None), ModuleType}
_MOST = 64


class FunctionPickler:
    def __init__(self, dumps: Callable[[object], bytes]) -> None:
        self._dumps = dumps
        self._known: dict[int, tuple[list[Any], bytes]] = {}

    def __call__(self, fn: Callable[..., Any]) -> bytes:
        parts: list[Any] = []
        if not _list_parts(fn, parts):
            return self._dumps(fn)
        before, data = self._known.get(id(fn), ([], b""))
        if len(before) != len(parts) or not all(map(operator.is_, before, parts)):
            if len(self._known) >= _MOST:
                self._known.clear()
            self._known[id(fn)] = parts, (data := self._dumps(fn))
        return data


def _list_parts(value: Any, parts: list[Any]) -> bool:
    """Add what its pickle depends on. Says False if any of that could change and yet be the same object."""
    kind, is_new = type(value), not any(part is value for part in parts)
    parts.append(value)
    if kind in _CONSTANT or not is_new:
        return True
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)
    if kind is not FunctionType or value.__dict__ or value.__kwdefaults__:
        return False
    parts.append(value.__code__)
    try:
        carried = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        return False
    carried += [*(value.__defaults__ or ()), *map(value.__globals__.get, _names(value.__code__))]
    return len(parts) < 200 and all(_list_parts(part, parts) for part in carried)


@functools.lru_cache(4 * _MOST)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return (*code.co_names, *inner)
