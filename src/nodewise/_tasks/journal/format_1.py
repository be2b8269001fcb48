"""What only the journals of nodewise 0.1 need: their way to know a function."""

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from .keys import encode, qualified_name, unwrap


def identify(fn: Callable[..., Any], setup: Callable[..., Any] | None) -> dict[str, Any]:
    """What format 1 has in place of a fingerprint."""
    opaque: list[str] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, functools.partial):
            return unwrap(value)
        if not hasattr(value, "__qualname__"):
            opaque.append(type(value).__qualname__)
        return qualified_name(value)

    inner, args, keywords = unwrap(fn)
    arguments = xxh3_64_hexdigest(encode((args, keywords), stand_in))
    behaviour = _behaviour(fn)
    if setup:
        behaviour += _behaviour(setup)
    source = xxh3_64_hexdigest(behaviour)
    return {
        "name": qualified_name(inner),
        "arguments": arguments,
        "source": source,
        "opaque": sorted(set(opaque)),
    }


def _behaviour(fn: Any) -> bytes:
    """Its source, and the plain values that it carries along: arguments, captured variables, attributes."""
    fn, args, keywords = unwrap(fn)
    owner = getattr(fn, "__self__", None) if hasattr(fn, "__qualname__") else fn
    carried = [*args, *keywords.values(), *(getattr(fn, "__defaults__", None) or ())]
    if not inspect.ismodule(owner):
        carried += getattr(owner, "__dict__", {}).values()
    cells = getattr(fn, "__closure__", None) or ()
    carried += [cell.cell_contents for cell in cells if cell != types.CellType()]
    plain = [value for value in carried if isinstance(value, int | float | str | os.PathLike)]
    if owner is fn:  # It is an object that can be called.
        fn = type(fn).__call__
    return encode((_source(fn), plain))


def _source(fn: Any) -> Any:
    if qualified_name(fn).startswith("nodewise."):
        return None
    # A lambda's source is its whole line, which often lists the items too.
    if getattr(fn, "__name__", "") != "<lambda>":
        with swallow(OSError, TypeError, SyntaxError):
            return inspect.getsource(fn)
    return encode(getattr(fn, "__code__", None), _code)


def _code(value: Any) -> Any:
    return (value.co_code, value.co_names, value.co_consts) if inspect.iscode(value) else None
