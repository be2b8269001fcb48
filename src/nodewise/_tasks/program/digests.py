"""Digests by which a worker tells whether its own value is the same as the caller's."""

import sys
from types import FunctionType
from typing import Any

from ..fingerprint.source import bytecode_digest
from ..fingerprint.values import Hasher, cell_values
from ..parcel import Address, step_into


def home_of(code: Any) -> Address | None:
    """Where a function or a class is defined, if its own name leads to it. Pickle sends only the name of such a one."""
    module = getattr(code, "__module__", None)
    name = getattr(code, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module == "__main__":
        return None
    found = sys.modules.get(module)
    for step in name.split("."):
        found = step_into(found, step)
    return (module, *name.split(".")) if found is code else None


def digest_of(value: Any) -> bytes:
    """Other functions that have a home count by their names, since each of them is compared by itself."""
    opened: set[int] = set()

    def refer(code: Any) -> str:
        is_elsewhere = code is not value and home_of(code)
        if not isinstance(code, FunctionType) or is_elsewhere or id(code) in opened:
            return f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', code.__name__)}"
        opened.add(id(code))
        carried = code.__defaults__, code.__kwdefaults__, dict(cell_values(code)), vars(code)
        return bytecode_digest(code.__code__) + hasher(carried).hex()

    hasher = Hasher(refer)
    return hasher(value)
