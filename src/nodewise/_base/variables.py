"""Reads environment variables, with errors that name the variable and its value."""

import os
import re
from collections.abc import Mapping

from . import arguments
from .errors import BadValue

Env = Mapping[str, str]


def text(env: Env, *names: str) -> str | None:
    """The first of these variables that is set. An empty one counts as unset."""
    for name in names:
        value = env.get(name, "").strip()
        if value:
            return value
    return None


def shown(env: Env, name: str) -> str:
    value = env.get(name, "")
    if re.fullmatch(r"[!-~]{1,80}", value):
        return f"{name}={value}"
    return f"{name}={value[:80]!r}"


def number(env: Env, name: str, least: int = 0) -> int | None:
    value = text(env, name)
    if value is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", value) or int(value) < least:
        raise BadValue(f"{shown(env, name)} is not a whole number from {least} up. Correct it, or unset it.")
    return int(value)


def seconds(name: str, default: float) -> float:
    """A length of time from this process's environment."""
    value = text(os.environ, name)
    if value is None:
        return float(default)
    try:
        return arguments.seconds(float(value), name, positive=True)
    except ValueError:
        raise BadValue(
            f"{shown(os.environ, name)} is not a positive number of seconds. "
            f"Correct it, or unset it to get {default:g}."
        ) from None
