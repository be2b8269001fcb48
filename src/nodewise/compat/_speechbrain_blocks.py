"""Blocks in which neither our collectives nor SpeechBrain's own wait for other ranks.

SpeechBrain's internals, such as `fetch`, go on using the original module whatever the script imports. Each
side must know when the other has sent a rank off by itself, or that rank waits for peers that never come.
"""

import sys
from contextlib import ContextDecorator, ExitStack
from typing import ClassVar, Self

import nodewise as nw

_ORIGINAL = "speechbrain.utils.distributed"


class Unsynchronised(ContextDecorator):
    open: ClassVar[list[ExitStack]] = []

    def __enter__(self) -> Self:
        stack = ExitStack()
        stack.enter_context(nw.alone())
        original = sys.modules.get(_ORIGINAL)
        if original:
            stack.enter_context(original.MainProcessContext())
        Unsynchronised.open.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        Unsynchronised.open.pop().close()


def is_unsynchronised() -> bool:
    original = sys.modules.get(_ORIGINAL)
    depths = [getattr(original, name, 0) for name in ("MAIN_PROC_ONLY", "NODE_ONCE_ONLY")]
    return bool(Unsynchronised.open) or any(depths)
