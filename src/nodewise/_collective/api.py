"""Barrier, broadcast and gather, for Python objects."""

import operator
from typing import TypeVar

from .._base.arguments import optional_seconds
from .._base.errors import BadValue
from .alone import is_alone
from .protocol.call import count_call
from .session import current

T = TypeVar("T")


def barrier(*, timeout: float | None = None) -> None:
    """Wait until every rank has called this.

    Raises `RankLost` if one is gone, and a `TimeoutError` on all ranks if `timeout` seconds pass on any.
    """
    timeout = optional_seconds(timeout, "timeout")
    if not is_alone():
        session = current(timeout=timeout)
        if session.tree:
            session.call("barrier", timeout=timeout).round()
    count_call()


def broadcast(value: T, src: int = 0) -> T:
    """Every rank calls this, and gets rank `src`'s value. Raises `RankLost` if a rank is gone."""
    session = current()
    source = operator.index(src) if hasattr(src, "__index__") else -1
    if not 0 <= source < session.world_size:
        raise BadValue(f"src={src!r} is not a rank. Give a number from 0 to {session.world_size - 1}.")
    if session.tree:
        call = session.call(f"broadcast(src={source})")
        if session.rank == source:
            call.share(value, [])
        else:
            [value] = call.share(None, [source], offer=False)
    count_call()
    return value


def all_gather(value: T) -> list[T]:
    """Every rank calls this, and gets all their values in rank order. Raises `RankLost` if a rank is gone."""
    values: list[T] = current().exchange("all_gather", value)
    count_call()
    return values
