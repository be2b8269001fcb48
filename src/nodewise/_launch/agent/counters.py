"""What a script's loops had come to when it failed.

That tells two failures apart where the script keeps its own checkpoints, which we cannot see. A number too many only
costs restarts, whereas one too few stops a job that is getting on.
"""

import dis
import numbers
import re
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from ..._base.debug import swallow

_COUNTER = re.compile(r"(?!.*(start|first|resum))(.*(step|iter|epoch|idx|index).*|i|it)", re.IGNORECASE)
_MOST_KEYS = 1000  # A larger dict is data.


def counters_in(error: BaseException) -> str:
    found = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with swallow(Exception):
            for name, value in _candidates(frame):
                if issubclass(type(value), numbers.Integral):
                    found.append(f"{name}={int(value):x}")
    return " ".join(found)


def _candidates(frame: FrameType) -> Iterator[tuple[str, Any]]:
    counted = _counted_in(frame.f_code)
    for name, value in list(frame.f_locals.items()):
        if name in counted or _COUNTER.fullmatch(name):
            yield name, value
        for key, part in _parts_of(value):
            if type(key) is str and _COUNTER.fullmatch(key):
                yield f"{name}.{key}", part


def _parts_of(value: object) -> list[tuple[Any, Any]]:
    """The items of a dict, or an object's attributes. No `__getattr__` of the script's is run."""
    if issubclass(type(value), ModuleType | type):
        return []
    try:
        parts: Any = value if issubclass(type(value), dict) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return list(dict.items(parts)) if dict.__len__(parts) <= _MOST_KEYS else []


def _counted_in(code: CodeType) -> set[str]:
    """The variables that a `for` or a `+=` sets, whatever they are called."""
    names: set[str] = set()
    is_counting = False
    for instruction in dis.get_instructions(code):
        operation, target = instruction.opname, instruction.argval
        if is_counting and operation.startswith("STORE_"):
            names.update(target if isinstance(target, tuple) else [target])
        elif operation not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            is_counting = operation == "FOR_ITER" or instruction.argrepr == "+="
    return names
