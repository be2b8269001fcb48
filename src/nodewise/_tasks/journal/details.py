"""What format 3 records beside a result, as a MessagePack map. A reader passes over keys that it does not know."""

import os
from typing import Any, NamedTuple

import msgspec

from ..reads.uses import Use

# Details of up to this size can only name one set of uses.
ONE_SET = 6

_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode


class Details(NamedTuple):
    sets: list[int]  # These are the numbers of sets of uses, which are stored once in the same journal.
    own: list[Use]  # These are the item's own files, and the task's outputs.

    def pack(self) -> bytes:
        fields = {"s": self.sets, "u": _stored(self.own)}
        present = {key: value for key, value in fields.items() if value}
        return _encode(present) if present else b""


def unpack(data: bytes) -> Details:
    fields = _decode(data) if data else {}
    return Details(fields.get("s", []), _loaded(fields.get("u", [])))


def pack_set(number: int, uses: list[Use]) -> bytes:
    return _encode([number, _stored(uses)])


def unpack_set(data: bytes) -> tuple[int, list[Use]]:
    number, uses = _decode(data)
    return number, _loaded(uses)


def _stored(uses: list[Use]) -> list[Any]:
    """A path need not be valid UTF-8."""
    return [(kind, os.fsencode(name), state) for kind, name, state in uses]


def _loaded(rows: list[Any]) -> list[Use]:
    return [(kind, os.fsdecode(name), state) for kind, name, state in rows]
