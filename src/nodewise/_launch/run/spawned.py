"""Carries `nw.spawn`'s function to the ranks, and its result or exception back, as text."""

import base64
import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ..._control.values import PackedError, unpack_error
from ..._errors import BadValue


def dump_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> str:
    call = _dumps((fn, args), f"the function {getattr(fn, '__name__', fn)} and its arguments to the ranks")
    return _text(pickle.dumps(([os.path.abspath(path) for path in sys.path], sys.argv, call)))


def call(fd: int) -> str:
    with open(fd, "rb") as file:
        sys.path[:], sys.argv, call = load(file.read())
    fn, args = pickle.loads(call)
    result = fn(*args)
    return _text(_dumps(result, f"the {type(result).__name__} that this rank returned"))


def dump_error(error: BaseException, packed: PackedError) -> str:
    if cloudpickle := sys.modules.get("cloudpickle"):
        with contextlib.suppress(Exception):  # its class may be from the caller's notebook
            packed["whole"] = cloudpickle.dumps(error)
    return _text(pickle.dumps(packed))


def load_error(text: str, host: str) -> BaseException:
    packed: PackedError = load(text)
    packed["host"] = host
    return unpack_error(packed)


def load(text: str | bytes) -> Any:
    return pickle.loads(base64.b64decode(text))


def _dumps(value: object, what: str) -> bytes:
    from ..by_value import by_value  # here, so that ranks of `nodewise run` do not load cloudpickle

    try:
        return by_value(value)
    except Exception as error:
        raise BadValue(
            f"nw.spawn cannot send {what}: pickling failed ({error}). Use plain data, and open files, locks and "
            "connections inside the function."
        ) from error


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
