"""Pickling of items, results and errors. Workers import this, so it must load quickly."""

import functools
import io
import pickle
import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from .._errors import NodewiseError

PROTOCOL = 5
_PLAIN = {int, float, str, bytes, bool, type(None)}


def item_pickler() -> Callable[[object], bytes]:
    """For the caller. A script's own classes go by value, but are pickled and rebuilt once, not per item."""
    pickled = functools.cache(cloudpickle.dumps)
    return _pickler(lambda cls: (_rebuild, (pickled(cls),)))


def result_pickler(main_classes: frozenset[str]) -> Callable[[object], bytes]:
    """For a worker. The script's classes go by name, so a later run gets instances of its own classes."""

    def by_name(cls: type) -> Any:
        if cls.__qualname__.partition(".")[0] in main_classes:
            return pkgutil.resolve_name, (f"__main__:{cls.__qualname__}",)
        return None

    return _pickler(by_name)


def _pickler(reduce_main_class: Callable[[type], Any]) -> Callable[[object], bytes]:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            ours = isinstance(value, type) and value.__module__ == "__main__"
            return (ours and reduce_main_class(value)) or super().reducer_override(value)

    by_value = [name.encode() for name in ("__main__", *cloudpickle.list_registry_pickle_by_value())]

    def dumps(value: object) -> bytes:
        if type(value) in _PLAIN:
            return pickle.dumps(value, PROTOCOL)
        try:  # ten times quicker, where it gives the same
            data = pickle.dumps(value, PROTOCOL)
            if not any(name in data for name in by_value):
                return data
        except Exception:
            pass
        file = io.BytesIO()
        Pickler(file, PROTOCOL).dump(value)
        return file.getvalue()

    return dumps


@functools.cache
def _rebuild(data: bytes) -> Any:
    return pickle.loads(data)


def describe(error: BaseException) -> str:
    name = type(error).__name__
    try:
        return f"{name}: {error}" if str(error) else name
    except Exception:
        return name


def pack_error(error: BaseException, dumps: Callable[[object], bytes] = pickle.dumps) -> bytes:
    """With its traceback, and its text in case the exception itself does not survive the trip."""
    try:
        data = dumps(error)
    except Exception:
        data = b""
    below_ours = error.__traceback__ and error.__traceback__.tb_next
    trace = traceback.format_exception(type(error), error, below_ours) if below_ours or error.__cause__ else []
    return pickle.dumps((data, describe(error), "".join(trace)), PROTOCOL)


def unpack_error(packed: bytes, host: str) -> BaseException:
    data, text, trace = pickle.loads(packed)
    try:
        error = pickle.loads(data)
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        error = NodewiseError(text)
    if trace:
        error.add_note(f"On {host}:\n{trace.rstrip()}")
    return error
