"""The objects and variables that the code which loads a batch can reach. No sample is loaded."""

import functools
import logging
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..._base.debug import swallow
from ..._base.libraries import is_library_file

_DEEPEST = 3  # calls that are followed from `__getitem__`
_FURTHEST = 8  # references that are followed from the dataset
_MOST_OBJECTS = 512
_MOST_ITEMS = 32  # A longer container holds samples, and not helpers.
_ENTRIES = "__getitem__", "__getitems__", "__iter__", "__call__"
_LEAVES = (
    *(type, types.ModuleType, logging.Logger, str, bytes, int, float, type(None), np.ndarray, torch.Tensor),
    *(data.DataLoader, data.Sampler, torch.optim.Optimizer),
)


def reachable(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value with its path, the nearest first."""
    pending = deque((path, root, 0) for path, root in roots.items())
    seen: dict[int, Any] = {}  # by `id`. It holds the objects, so that no other gets that number.
    while pending and len(seen) < _MOST_OBJECTS:
        path, value, depth = pending.popleft()
        if id(value) in seen:
            continue
        yield path, value
        if depth < _FURTHEST and not issubclass(type(value), _LEAVES):
            seen[id(value)] = value
            with swallow(Exception):  # Any attribute of a user's object may raise.
                pending += [(f"{path}.{name}", part, depth + 1) for name, part in _parts(value).items()]


def _parts(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if kind in (list, tuple):
        return dict(enumerate(value)) if len(value) <= _MOST_ITEMS else {}
    if issubclass(kind, dict):
        return {key: value[key] for key in value if type(key) is str} if len(value) <= _MOST_ITEMS else {}
    if kind is types.MethodType:
        used = _used_by(value.__func__, type(value.__self__)) if _is_users(value.__func__) else ()
        return {"self": value.__self__} | dict(used)
    if kind is functools.partial or (kind is types.FunctionType and _is_users(value)):
        return dict(_used_by(value, object))
    entries = tuple(name for name in _ENTRIES if _is_users(getattr(kind, name, None)))
    return within_reach(value, entries) if entries else dict(getattr(value, "__dict__", {}))


def _is_users(function: object) -> bool:
    """A library's code names many globals, which are its own affair."""
    return type(function) is types.FunctionType and not is_library_file(function.__code__.co_filename)


def within_reach(owner: Any, methods: tuple[str, ...]) -> dict[str, Any]:
    """Its attributes, and by their names the variables that these methods refer to."""
    found = dict(getattr(owner, "__dict__", {}))
    pending = [getattr(type(owner), method, None) for method in methods]
    pending += found.values()
    for _ in range(_DEEPEST):
        reached = [pair for each in pending for pair in _used_by(each, type(owner))]
        pending = []
        for name, value in reached:
            while name in found and found[name] is not value:
                name += "'"
            if name not in found:
                found[name] = value
                pending.append(value)
    return found


def _used_by(function: Any, owner: type) -> Iterator[tuple[str, Any]]:
    """The globals, closure variables and defaults of a function, and what it names of the class `owner`."""
    if type(function) is functools.partial:
        yield "func", function.func
        yield from ((f"args[{number}]", value) for number, value in enumerate(function.args))
        yield from function.keywords.items()
    if type(function) is not types.FunctionType:
        return
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for name in code.co_names:
            scopes = [function.__globals__, *map(vars, owner.__mro__)]
            yield from ((name, scope[name]) for scope in scopes if name in scope)
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with swallow(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    yield from zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
