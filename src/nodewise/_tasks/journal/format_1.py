"""What only the journals of nodewise 0.1 need: their way to know a function, and modules that have since moved."""

import functools
import inspect
import io
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from .keys import encode, qualified_name, unwrap

# A recorded result may hold one of our exceptions, which its pickle names by the module that it was in then.
_MOVED = {
    "nodewise._errors": "nodewise._base.errors",
    "nodewise._once.filesystem": "nodewise._once.filesystem_groups",
    "nodewise._launch.scontrol": "nodewise._schedulers.slurm.controller",
    "nodewise._farm.command": "nodewise._tasks.shell.command",
    "nodewise._checkpoint.manifest": "nodewise._checkpoint.storage.manifest",
    "nodewise._checkpoint.team": "nodewise._checkpoint.protocol.storage_groups",
    "nodewise._checkpoint.reading": "nodewise._checkpoint.storage.catalog",
    "nodewise._checkpoint.disk": "nodewise._checkpoint.storage.store",
    "nodewise._control.link": "nodewise._base.connection",
    "nodewise._farm.keys": "nodewise._tasks.journal.keys",
}
_MOVED_FOLDERS = {
    "nodewise._farm.": "nodewise._tasks.",
    "nodewise._slurm.": "nodewise._schedulers.slurm.",
    "nodewise._checkpoint.collective.": "nodewise._checkpoint.protocol.",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("nodewise._") and name in dir(sys.modules["nodewise"]):
            module = "nodewise"
        module = _MOVED.get(module, module)
        for old, new in _MOVED_FOLDERS.items():
            if module.startswith(old):
                module = new + module.removeprefix(old)
        return super().find_class(module, name)


def load_result(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load() if b"nodewise._" in data else pickle.loads(data)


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
    source = xxh3_64_hexdigest(b"".join(_behaviour(one) for one in (fn, setup) if one))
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
    return encode((_source(fn if owner is not fn else type(fn).__call__), plain))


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
