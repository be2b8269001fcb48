"""Checks what users pass: counts, times and paths. And imports what they may not have installed."""

import importlib
import operator
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from .debug import swallow
from .errors import BadValue, MissingExtra
from .text import label, printable, warn


def unusable(name: str, value: object, wanted: str) -> BadValue:
    shown = repr(value[:100]) if isinstance(value, str) else label(value)
    return BadValue(f"{name}={printable(shown)} cannot be used. Give {wanted}.")


def whole_number(value: Any, name: str, least: int, most: int = 2**63 - 1, wanted: str = "") -> int:
    """NumPy's and torch's integers count, and True does not."""
    with swallow(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            if number <= most:
                return number
            wanted = wanted or f"at most {most}"
    raise unusable(name, value, wanted or f"a whole number from {least} up")


def check_timeout(timeout: object, name: str = "timeout") -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 <= timeout < 1e9):
        raise BadValue(f"{name}={timeout!r} is not a length of time. Give a number of seconds, or None.")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(text := os.fsdecode(value)) and "\0" not in text


def user_path(value: Any, name: str, *, was_literal: bool = False) -> Path:
    """The absolute path that a user means, with `~` expanded.

    `was_literal` is for arguments in which nodewise 0.1 took `~` for a folder's name. What it made there wins.
    """
    if not is_path(value):
        raise BadValue(f"{name} was given {value!r:.100}, which is not a path. Give a str or a Path.")
    text = os.fsdecode(value)
    literal, expanded = Path(text).absolute(), Path(os.path.expanduser(text)).absolute()
    if was_literal and literal != expanded and os.path.lexists(literal):
        warn(printable(f"using {literal}, which is in a folder named ~. Move it to {expanded} to use that."))
        return literal
    return expanded


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or module).partition(".")[0] != module.partition(".")[0]:
            raise
        raise MissingExtra(
            f"{needed_by} needs {module}, which is not installed. It comes with nodewise[{extra}]: "
            f'in a clone of nodewise, run: pip install ".[{extra}]"'
        ) from None
