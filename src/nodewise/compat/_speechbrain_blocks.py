"""Blocks in which neither our collectives nor SpeechBrain's own wait for other ranks.

SpeechBrain's internals, such as `fetch`, go on using the original module whatever the script imports. Each
side must know when the other has sent a rank off by itself, or that rank waits for peers that never come.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import ClassVar, ParamSpec, Self, TypeVar

import nodewise as nw

P = ParamSpec("P")
T = TypeVar("T")

_ORIGINAL = "speechbrain.utils.distributed"


class Unsynchronised:
    open: ClassVar[list[ExitStack]] = []

    def __enter__(self) -> Self:
        stack = ExitStack()
        stack.enter_context(nw.alone())
        if original := sys.modules.get(_ORIGINAL):
            stack.enter_context(original.MainProcessContext())
        Unsynchronised.open.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        Unsynchronised.open.pop().close()

    @staticmethod
    def around(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            with Unsynchronised():
                return function(*args, **kwargs)

        return guarded


def is_unsynchronised() -> bool:
    original = sys.modules.get(_ORIGINAL)
    return bool(
        Unsynchronised.open
        or any(getattr(original, name, 0) for name in ("MAIN_PROC_ONLY", "NODE_ONCE_ONLY"))
    )
