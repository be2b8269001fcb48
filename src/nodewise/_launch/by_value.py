"""Pickles that hold the code of whatever another process cannot import, such as a script's own functions."""

import contextlib
import functools
import io
import pickle
import pkgutil
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

_CACHED = type(functools.cache(abs))


def by_value(value: object, reduce: Callable[[Any], Any] | None = None) -> bytes:
    """`reduce` is asked first about each part. It answers as `__reduce__` would, or with None."""
    file = io.BytesIO()
    _Pickler(file, reduce).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reduce: Callable[[Any], Any] | None) -> None:
        super().__init__(file, 5)
        self._reduce = reduce

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops its file's name, which tracebacks need
            return _in_file, (cloudpickle.dumps(value), value.co_filename)
        if type(value) is _CACHED and not _is_importable(value):  # cloudpickle would send only its name
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        return (self._reduce and self._reduce(value)) or super().reducer_override(value)


def _in_file(code: bytes | CodeType, name: str) -> CodeType:
    loaded: CodeType = pickle.loads(code) if isinstance(code, bytes) else code
    parts = [_in_file(part, name) if isinstance(part, CodeType) else part for part in loaded.co_consts]
    return loaded.replace(co_filename=name, co_consts=tuple(parts))


def _with_cache(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _is_importable(fn: Any) -> bool:
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        return (
            fn.__module__ != "__main__" and pkgutil.resolve_name(f"{fn.__module__}:{fn.__qualname__}") is fn
        )
    return False
