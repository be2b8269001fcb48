"""Carries a submitted function to its job, and its value or exception back, through two files."""

import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._base import files
from .._base.errors import BadValue, NodewiseError
from .._base.import_path import adopted_path
from .._base.pickling import by_value
from .._base.remote_errors import RemoteError
from .._base.sockets import host_name
from .._base.text import error_line
from .._devices import crossing
from . import contents

CALL, OUTCOME, COLLECTED = "call.pickle", "outcome.pickle", "collected"
EXITED = "exited"  # The function has called sys.exit. The job's status then says whether it succeeded.
_OWN_FRAMES = 2  # `main` and `_call`, which the user need not see in a traceback
_ADVICE = "Use plain data, and open files, locks and connections inside the function."


def dumps(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    try:
        return pickle.dumps(([os.path.abspath(entry) for entry in sys.path], by_value((fn, args, kwargs))))
    except Exception as error:
        name = getattr(fn, "__name__", "the function")
        raise BadValue(
            f"Cannot pickle {name} and its arguments for the job ({error_line(error)}). {_ADVICE}"
        ) from None


def main() -> None:
    """The job's command, which `nodewise._entry` calls."""
    folder = Path(sys.argv.pop(1))
    if not files.exists(folder / CALL):
        sys.exit(
            f"nodewise: {host_name()} cannot see the submitted function, in {folder}. Set NODEWISE_HOME to a "
            "folder that the nodes share with the machine that submits."
        )
    for name in OUTCOME, EXITED:  # An earlier attempt may have left them.
        (folder / name).unlink(missing_ok=True)
    try:
        _store(folder, _call(folder), None)
    except SystemExit:
        files.replace(folder / EXITED, b"", synced=True)
        raise
    except Exception as error:
        for _ in range(_OWN_FRAMES):
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        _store(folder, b"", vars(RemoteError.of(error, host=host_name(), dumps=crossing.by_value_to_cpu)))
        raise


def _call(folder: Path) -> bytes:
    path, call = pickle.loads((folder / CALL).read_bytes())
    sys.path[:] = dict.fromkeys(adopted_path(path) + sys.path)
    fn, args, kwargs = pickle.loads(call)
    value = fn(*args, **kwargs)
    try:
        return by_value(value, crossing.to_cpu)
    except Exception as error:
        raise NodewiseError(
            f"Cannot pickle the {type(value).__name__} that the function returned ({error}). {_ADVICE}"
        ) from None


def _store(folder: Path, value: bytes, error: dict[str, Any] | None) -> None:
    files.replace(folder / OUTCOME, pickle.dumps((value, error)), synced=True)


def remove(folder: Path) -> None:
    """Remove a function's files and their drafts, and nothing else: the folder's name comes from a receipt."""
    ours = rf"\.?({CALL}|{OUTCOME}|{COLLECTED}|{EXITED})(\.[0-9a-f]{{8}})?"
    contents.remove(folder, [folder / name for name in files.names_in(folder) if re.fullmatch(ours, name)])


def collect(folder: Path) -> Any:
    """The function's value, or raises its exception."""
    value, error = pickle.loads((folder / OUTCOME).read_bytes())
    result = RemoteError(**error).rebuild() if error else pickle.loads(value)
    if os.access(folder, os.W_OK):
        (folder / COLLECTED).touch()
    if error:
        raise result
    return result
