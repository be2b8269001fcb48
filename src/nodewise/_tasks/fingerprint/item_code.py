"""Finds the user's classes and functions in an item."""

import functools
import gc
import pathlib
from collections.abc import Hashable
from types import FunctionType, ModuleType
from typing import Any

from .values import is_users_code

_PLAIN = {type(None), bool, int, float, complex, str, bytes, pathlib.PosixPath, pathlib.PurePosixPath}
_CONTAINERS = {list, tuple, dict, set, frozenset}
_DEEPEST = 8
_WIDEST = 10_000


def code_in(item: Any) -> list[Any]:
    """It looks at a whole level at once, and only so far, because it is asked about every item."""
    if type(item) in _PLAIN:
        return []
    found: dict[int, Any] = {}
    level = [item]
    for _ in range(_DEEPEST):
        kinds = set(map(type, level)) - _PLAIN
        if not kinds:
            break
        if kinds <= _CONTAINERS:
            holders = [part for part in level if type(part) in kinds]
        else:
            holders = []
            for part in level:
                code = part if issubclass(type(part), type | FunctionType | ModuleType) else type(part)
                if _is_users(code):
                    found[id(code)] = code
                if code is not part and type(part) in kinds:
                    holders.append(part)
        level = gc.get_referents(*holders)[:_WIDEST]
    return list(found.values())


def _is_users(code: Any) -> bool:
    if isinstance(code, type) and isinstance(code, Hashable):
        return _is_users_class(code)
    return not isinstance(code, ModuleType) and is_users_code(code)


_is_users_class = functools.lru_cache(1024)(is_users_code)
