"""Whether a task has kept something for later tasks, such as a model in a global variable or behind `functools.cache`.

Those tasks then use the files that it read, without opening them.
"""

import functools
import gc
import sys
from collections import deque
from types import FunctionType, ModuleType
from typing import Any

from ..._base.libraries import is_library_file
from ..._base.pickling import CACHED_FUNCTION

_NUMBERS = {int, float, bool}
_ATOMS = {*_NUMBERS, str, bytes, type(None)}
_MOST_PARTS = 3000
_WIDEST = 200  # Of a larger container, only the length is looked at.


def outline(fn: Any) -> list[Any]:
    """It differs after something new has been stored where the function can reach it. Counting is no storing."""
    marks: list[Any] = []
    seen = set()
    waiting = deque([fn])
    while waiting and len(marks) < _MOST_PARTS:
        part = waiting.popleft()
        kind = type(part)
        if kind in _NUMBERS:
            marks.append(kind)
            continue
        marks.append(id(part))
        if kind in _ATOMS or id(part) in seen:
            continue
        seen.add(id(part))
        if kind is CACHED_FUNCTION:
            marks.append(part.cache_info().misses)
            waiting.append(part.__wrapped__)
        elif issubclass(kind, dict | list | set | tuple) and kind.__module__ in ("builtins", "collections"):
            marks.append(len(part))
            if len(part) <= _WIDEST:
                waiting += part.values() if isinstance(part, dict) else part
        else:
            waiting += _parts(part)
    return marks


def outline_of_modules() -> list[Any]:
    """As `outline`, for what outlasts a map in an executor's worker."""
    modules = [
        module for name, module in list(sys.modules.items()) if name != "__main__" and _is_users(module)
    ]
    return [mark for module in modules for mark in outline(module)]


def cached_functions() -> list[Any]:
    """Those with `functools.cache` in the user's modules, and in their classes."""
    values = [
        value for module in list(sys.modules.values()) if _is_users(module) for value in _values(vars(module))
    ]
    values += [member for value in values if issubclass(type(value), type) for member in _parts(value)]
    values = [value.__func__ if type(value) in (staticmethod, classmethod) else value for value in values]
    return [
        value
        for value in values
        if type(value) is CACHED_FUNCTION and _is_users(sys.modules.get(value.__module__))
    ]


def _parts(value: Any) -> list[Any]:
    """Only the user's own code and objects are looked into."""
    kind = type(value)
    if kind is FunctionType:
        cells = gc.get_referents(*value.__closure__ or ())
        if is_library_file(value.__code__.co_filename):  # It may be a decorator's wrapper.
            return cells
        return [*cells, value.__defaults__, vars(value), *_values(value.__globals__)]
    if kind is ModuleType:
        return _values(vars(value)) if _is_users(value) else []
    if issubclass(kind, type):
        return _values(vars(value)) if _is_users(sys.modules.get(value.__module__)) else []
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind.__name__ in ("method", "classmethod", "staticmethod", "SimpleNamespace", "Namespace"):
        return gc.get_referents(value)
    if _is_users(sys.modules.get(kind.__module__)):
        return [kind, vars(value)] if kind.__dictoffset__ else gc.get_referents(value)
    return []


def _values(namespace: Any) -> list[Any]:
    return [value for name, value in list(namespace.items()) if not str(name).startswith("__")]


def _is_users(module: ModuleType | None) -> bool:
    namespace = vars(module) if type(module) is ModuleType else {}
    path = namespace.get("__file__")
    return namespace.get("__name__") == "__main__" or (isinstance(path, str) and not is_library_file(path))
