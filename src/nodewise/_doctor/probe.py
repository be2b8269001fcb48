"""Runs a probe that may hang or raise, and words its failure so that it can be shown to anyone."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from .._base.redaction import without_secrets
from .._base.text import error_line

T = TypeVar("T")

_NAME = "nodewise-probe"


def attempt(probe: Callable[[], T], patience: float) -> T | str:
    """The probe's result, or why there is none. One that is stuck, on a dead mount say, is left behind."""
    outcome: list[T | str] = []

    def run() -> None:
        try:
            outcome.append(probe())
        except Exception as error:
            outcome.append(worded(error))

    thread = threading.Thread(target=run, name=_NAME, daemon=True)
    thread.start()
    thread.join(patience)
    return outcome[0] if outcome else f"no answer within {patience:g} s"


def any_stuck() -> bool:
    return any(thread.name == _NAME for thread in threading.enumerate())


def worded(error: BaseException) -> str:
    return " ".join(without_secrets(error_line(error), os.environ).split())[:1000]
