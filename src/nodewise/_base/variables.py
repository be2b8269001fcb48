"""Reads environment variables, with errors that name the variable and its value, and sees who else reads them."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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


def watch_lookups(notice: Callable[[str, bool], object]) -> Callable[[], None]:
    """Call `notice` with each name that is looked up in `os.environ`. Returns what ends that.

    `notice` also learns whether the environment is being copied, which looks up every name in turn. The frame above
    its own is that of the look-up, and the one above that has asked.
    """
    plain = type(os.environ)
    being_copied: deque[str] = deque()

    class Watched(plain):  # type: ignore[misc,valid-type]
        def __iter__(self) -> Iterator[str]:
            nonlocal being_copied
            being_copied = deque(super().__iter__())
            names: Iterator[str] = super().__iter__()
            return names

        def __getitem__(self, name: str) -> Any:
            is_copy = bool(being_copied) and being_copied[0] == name
            if is_copy:
                being_copied.popleft()
            if isinstance(name, str):
                notice(name, is_copy)
            return super().__getitem__(name)

    def end() -> None:
        os.environ.__class__ = plain

    os.environ.__class__ = Watched
    return end
