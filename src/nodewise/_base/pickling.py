"""Pickles, with the code of whatever another process cannot import, such as a script's own functions."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

from .debug import note_swallowed, swallow

PROTOCOL = 5
NUMBERS = frozenset({int, float, bool, type(None)})  # These pickle plainly, and hold no other object.

CACHED_FUNCTION = type(functools.cache(abs))


class TooLarge(Exception):
    """A pickle would be larger than its limit."""


class _Bounded(io.BytesIO):
    def __init__(self, most: int) -> None:
        self._most = most

    def write(self, data: Any) -> int:
        # Large bytes and arrays arrive here without a copy, so they are refused before they cost memory.
        if self.tell() + memoryview(data).nbytes > self._most:
            raise TooLarge
        return super().write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def _file_for(value: object, most: int | None) -> io.BytesIO:
    if most is None:
        return io.BytesIO()
    if isinstance(value, str) and len(value) > most:  # pickle would copy it first
        raise TooLarge
    return _Bounded(most)


def plain(value: object, most: int | None = None) -> bytes:
    """`pickle.dumps`, which raises `TooLarge` as soon as it has passed `most` bytes."""
    if most is None:
        return pickle.dumps(value, PROTOCOL)
    file = _file_for(value, most)
    pickle.dump(value, file, PROTOCOL)
    return file.getvalue()


def dumps(
    value: object, reduce: Callable[[Any], Any], base: Any = pickle.Pickler, most: int | None = None
) -> bytes:
    """`reduce` is asked first about each part but numbers, text and built-in containers.

    It answers as `__reduce__` would, or with None. `most` is as for `plain`.
    """
    file = _file_for(value, most)
    pickler = _with_reduce(base)(file, PROTOCOL)
    pickler.reduce = reduce
    pickler.dump(value)
    return file.getvalue()


def in_parts(value: object) -> list[memoryview]:
    """One pickle, in parts. Bytes of 64 KiB or more are a part of their own, and are not copied."""
    parts: list[bytes] = []
    pickle.dump(value, SimpleNamespace(write=parts.append), PROTOCOL)
    return [pickle.PickleBuffer(part).raw() for part in parts]


@functools.cache
def _with_reduce(base: Any) -> Any:
    def reducer_override(self: Any, value: Any) -> Any:
        return self.reduce(value) or inherited(self, value)

    inherited = getattr(base, "reducer_override", lambda *_: NotImplemented)
    return type(base.__name__, (base,), {"reducer_override": reducer_override})


def by_value(value: object, reduce: Callable[[Any], Any] = lambda _: None, most: int | None = None) -> bytes:
    import cloudpickle  # here, because most ranks never need it

    def reduce_code(part: Any) -> Any:
        if isinstance(part, CodeType):  # cloudpickle drops its file's name, which tracebacks need
            return _in_file, (cloudpickle.dumps(part), part.co_filename)
        if type(part) is CACHED_FUNCTION and not _is_importable(part):  # cloudpickle would send only its name
            return _with_cache, (part.__wrapped__, part.cache_parameters())
        return reduce(part)

    return dumps(value, reduce_code, cloudpickle.Pickler, most)


def for_other_ranks(value: object, reduce: Callable[[Any], Any]) -> tuple[bytes, bool]:
    """The pickle, and whether it is so plain that loading it cannot fail. `reduce` is as for `dumps`."""
    is_plain = True

    def note_and_reduce(part: object) -> Any:
        nonlocal is_plain
        is_plain = False
        return reduce(part)

    try:
        data = dumps(value, note_and_reduce)
        return data, is_plain
    except pickle.PicklingError as error:
        if hasattr(sys.modules["__main__"], "__file__"):
            raise
        note_swallowed(error)
        return by_value(value, reduce), False  # classes from a notebook have no name to be found by


# Journals name this module and the next two functions, so all three must stay importable.
def _in_file(code: bytes | CodeType, name: str) -> CodeType:
    loaded: CodeType = pickle.loads(code) if isinstance(code, bytes) else code
    parts = [_in_file(part, name) if isinstance(part, CodeType) else part for part in loaded.co_consts]
    return loaded.replace(co_filename=name, co_consts=tuple(parts))


def _with_cache(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _is_importable(fn: Any) -> bool:
    import pkgutil

    with swallow(AttributeError, ImportError, ValueError):
        name = f"{fn.__module__}:{fn.__qualname__}"
        return fn.__module__ != "__main__" and pkgutil.resolve_name(name) is fn
    return False
