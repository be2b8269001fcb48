"""A run's items in its journal, so that a later process can join them to the results.

An item that is large, or may hold a secret, is stored only as the text by which `nodewise status` would name it.
"""

import dataclasses
import datetime
import enum
import numbers
import pathlib
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128

from ..._base import pickling
from ..._base.debug import swallow
from ..._base.pickling import NUMBERS, PROTOCOL
from ..._base.text import redacted_label
from .records import ITEMS
from .tracking import Tracker

_AT_ONCE = 2000
_LARGEST = 4096  # bytes of one item's pickle, or characters of its text
_SIMPLE = (
    numbers.Number,
    str,
    bytes,
    type(None),
    range,
    pathlib.PurePath,
    enum.Enum,
    datetime.date,
    datetime.timedelta,
)

# A number or a text stands for itself. Any other item has its text, and then its pickle or None.
Stored = Any


def digest(keys: list[bytes]) -> str:
    whole = xxh3_128()
    for start in range(0, len(keys), _AT_ONCE):
        whole.update(b"".join(keys[start : start + _AT_ONCE]))
    return whole.hexdigest()


def stored(item: Any, tracker: Tracker) -> Stored:
    if type(item) in NUMBERS:
        return item
    if type(item) is str:
        return (
            tracker.redacted_item(item)
            if len(item) <= _LARGEST
            else redacted_label(item, tracker.redacted_item)
        )
    text = redacted_label(item, tracker.redacted_item)
    with swallow(Exception):
        data = pickling.plain(item, _LARGEST)
        if _hides_nothing(item):
            # Only its pickle has every text as it is, and only its repr has each beside its name.
            readable = f"{data.decode(errors='replace')}\n{'' if _is_array(item) else repr(item)}"
            if tracker.redacted_item(readable) == readable:
                return text, data
    return text, None


def _hides_nothing(value: Any) -> bool:
    """Whether its text shows all of it. Any other object may hold settings that are not for the journal."""
    kind = type(value)
    if kind is dict:
        return all(map(_hides_nothing, [*value, *value.values()]))
    if kind in (list, tuple, set, frozenset) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return all(map(_hides_nothing, value))
    if dataclasses.is_dataclass(kind):
        shown = {field.name for field in dataclasses.fields(kind) if field.repr}
        is_usual = hasattr(kind.__repr__, "__wrapped__") and shown.issuperset(getattr(value, "__dict__", ()))
        return is_usual and all(_hides_nothing(getattr(value, name)) for name in shown)
    if _is_array(value):
        return not value.dtype.hasobject
    return isinstance(value, _SIMPLE)


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy"


def packed(items: list[Any], tracker: Tracker) -> Iterator[bytes]:
    """Bodies of the kind ITEMS."""
    for start in range(0, len(items), _AT_ONCE):
        some = items[start : start + _AT_ONCE]
        if not _stand_for_themselves(some, tracker):
            some = [stored(item, tracker) for item in some]
        yield _body(start, some)


def packed_stream(waiting: deque[tuple[int, Stored]]) -> Iterator[bytes]:
    """Takes them from the left, while another thread may be adding more."""
    while waiting:
        some = [waiting.popleft() for _ in range(min(len(waiting), _AT_ONCE))]
        yield _body(some[0][0], [item for _, item in some])


def unpacked(body: bytes) -> Iterator[tuple[int, Any]]:
    """Each item, with its index."""
    first, some = pickle.loads(body[1:])
    return enumerate(map(_loaded, some), first)


def _stand_for_themselves(items: list[Any], tracker: Tracker) -> bool:
    """There may be millions, so they are looked at together."""
    kinds = set(map(type, items))
    if kinds != {str}:
        return kinds <= NUMBERS
    if max(map(len, items)) > _LARGEST:
        return False
    text = "\n".join(items)
    return tracker.redacted_item(text) == text


def _body(first: int, items: list[Stored]) -> bytes:
    return bytes([ITEMS]) + pickle.dumps((first, items), PROTOCOL)


def _loaded(item: Stored) -> Any:
    if type(item) is not tuple:
        return item
    text, data = item
    if data:
        with swallow(Exception):  # This process may lack its class.
            return pickle.loads(data)
    return text
