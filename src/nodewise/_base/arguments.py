"""Checks what users pass: counts, times and paths. And imports what they may not have installed."""

import importlib
import math
import operator
import os
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import BadValue, MissingExtra
from .text import label, printable, warn

LONGEST_TIME = 1e9  # seconds. That is over 30 years, and locks and sockets refuse a much longer timeout.


def unusable(name: str, value: object, wanted: str) -> BadValue:
    shown = repr(value[:100]) if isinstance(value, str) else label(value)
    return BadValue(f"{name}={printable(shown)} cannot be used. Give {wanted}.")


def whole_number(value: Any, name: str, least: int, most: int = 2**63 - 1, wanted: str = "") -> int:
    """The one check of a count. NumPy's and torch's integers pass, and True does not."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise unusable(name, value, wanted or f"a whole number from {least} up")
    if number > most:
        raise unusable(name, value, wanted or f"at most {most}")
    return number


def seconds(value: Any, name: str, *, positive: bool = False, endless: bool = False) -> float:
    """The one check of a length of time. NumPy's numbers pass, and True does not.

    Zero passes unless the time must be `positive`, and infinity only if it may be `endless`. The result is a plain
    float of at most `LONGEST_TIME`, so use it in place of the value.
    """
    wanted = "a positive number of seconds" if positive else "a number of seconds, from 0 up"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise unusable(name, value, wanted)
    try:
        length = float(value)
    except OverflowError:
        length = math.inf
    is_long_enough = length > 0 if positive else length >= 0  # NaN is neither
    if not is_long_enough or (length == math.inf and not endless):
        raise unusable(name, value, wanted)
    return min(length, LONGEST_TIME)


def optional_seconds(value: Any, name: str, *, positive: bool = False, endless: bool = False) -> float | None:
    """`seconds`, for an argument in which None means no limit."""
    if value is None:
        return None
    return seconds(value, name, positive=positive, endless=endless)


def is_path(value: object) -> bool:
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fsdecode(value)
    return bool(text) and "\0" not in text


def user_path(value: Any, name: str, *, was_literal: bool = False) -> Path:
    """The absolute path that a user means, with `~` expanded.

    `was_literal` is for arguments whose data may lie in a folder that is really named `~`. If it does, that wins.
    """
    if not is_path(value):
        raise BadValue(f"{name} was given {value!r:.100}, which is not a path. Give a str or a Path.")
    text = os.fsdecode(value)
    literal = Path(text).absolute()
    expanded = Path(os.path.expanduser(text)).absolute()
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
