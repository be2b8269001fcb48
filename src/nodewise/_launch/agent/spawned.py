"""Carries `nw.spawn`'s function to the ranks, and its result or exception back, as text."""

import base64
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ..._base.errors import BadValue
from ..._base.exit_hooks import UNFINISHED
from ..._base.import_path import adopted_path
from ..._base.pickling import by_value
from ..._base.remote_errors import RemoteError
from ..._devices import crossing
from ..._stopping import task


def dump_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> str:
    what = f"the function {getattr(fn, '__name__', fn)} and its arguments to the ranks"
    call = _dumps((fn, args), what, crossing.to_own_device)
    return _text(pickle.dumps(([os.path.abspath(path) for path in sys.path], sys.argv, call)))


def call(fd: int) -> str:
    with open(fd, "rb") as file:
        path, sys.argv, call = load(file.read())
    sys.path[:] = adopted_path(path)
    fn, args = pickle.loads(call)
    result = fn(*args)
    if task.was_told and os.environ.get("NODEWISE_TASK"):  # As for the task itself, this is no result yet.
        sys.exit(UNFINISHED)
    return _text(_dumps(result, f"the {type(result).__name__} that this rank returned", crossing.to_cpu))


def dump_error(error: BaseException, rank: int) -> str:
    # By value, because its class may be from the caller's notebook.
    return _text(pickle.dumps(RemoteError.of(error, rank, dumps=crossing.by_value_to_cpu)))


def load(text: str | bytes) -> Any:
    return pickle.loads(base64.b64decode(text))


def _dumps(value: object, what: str, reduce: Callable[[Any], Any]) -> bytes:
    try:
        return by_value(value, reduce)
    except Exception as error:
        raise BadValue(
            f"nw.spawn cannot send {what}: pickling failed ({error}). Use plain data, and open files, locks and "
            "connections inside the function."
        ) from error


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
