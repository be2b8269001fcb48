"""The limit on a hang. It is a number of seconds, infinity for `off`, or None if the user has set none."""

import math
import os

from .._base import arguments
from .._base.errors import BadValue
from .._base.variables import shown, text

IDLE_BY_DEFAULT = 1800.0  # seconds

_VARIABLE = "NODEWISE_STALL_AFTER"


def check(value: object, name: str) -> float | None:
    """What the user has given to `nw.spawn`."""
    if isinstance(value, str) and value == "off":
        return math.inf
    return arguments.optional_seconds(value, name, positive=True)


def parse(word: str | None, name: str) -> float | None:
    """What the user has typed."""
    if word is None:
        return None
    if word.strip().lower() == "off":
        return math.inf
    try:
        return check(float(word), name)
    except ValueError:
        raise arguments.unusable(name, word, "a positive number of seconds, or off") from None


def stall_limit(given: float | None = None) -> float | None:
    if given is not None:
        return given
    try:
        return parse(text(os.environ, _VARIABLE), _VARIABLE)
    except BadValue:
        raise BadValue(
            f"{shown(os.environ, _VARIABLE)} is not a positive number of seconds, nor off. Correct it, or unset it."
        ) from None


def is_set(limit: float | None) -> bool:
    return limit is not None and limit < math.inf


def idle_limit(limit: float | None) -> float:
    """The seconds of idleness that make a hang. With `off` that is only reported."""
    return IDLE_BY_DEFAULT if limit is None or limit == math.inf else limit
