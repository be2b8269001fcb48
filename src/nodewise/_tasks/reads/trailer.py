"""How a task's uses travel to the caller: behind the pickle of its result, where `pickle.loads` does not look.

The trailer ends with the digest of the worker's *standing* uses, which hold for all its tasks, and a letter. After most
quick tasks that is all of it.
"""

import marshal
import pickle
import struct
from typing import NamedTuple

from xxhash import xxh3_64_digest

from .uses import Use

SHORT = 9  # the size of a trailer that has no more than that
_SIZE = struct.Struct("<Q")
_IS_SHORT = b"S"
_IS_LONG = b"L"


class Trailer(NamedTuple):
    standing_digest: bytes
    standing: bytes | None  # They are spelled out once in each parcel of tasks, and whenever they grow.
    shared: list[bytes]  # These sets of uses are likely to be those of other tasks too.
    own: list[Use]


def pack_set(uses: list[Use]) -> bytes:
    """Equal sets give equal bytes, which later versions of marshal do not promise."""
    return marshal.dumps(sorted(uses), 2)


def unpack_set(data: bytes) -> list[Use]:
    uses: list[Use] = marshal.loads(data)
    return uses


def digest(packed: bytes) -> bytes:
    return xxh3_64_digest(packed)


def short(standing: bytes) -> bytes:
    return digest(standing) + _IS_SHORT


def long(trailer: Trailer) -> bytes:
    digest, *rest = trailer
    data = marshal.dumps(rest)
    return data + _SIZE.pack(len(data)) + digest + _IS_LONG


def split(payload: bytes) -> tuple[bytes, Trailer | None]:
    """The pickle, and its trailer if it has one."""
    if payload.endswith(pickle.STOP):
        return payload, None
    digest = payload[-SHORT:-1]
    if payload.endswith(_IS_SHORT):
        return payload[:-SHORT], Trailer(digest, None, [], [])
    end = len(payload) - SHORT - _SIZE.size
    (size,) = _SIZE.unpack_from(payload, end)
    return payload[: end - size], Trailer(digest, *marshal.loads(payload[end - size : end]))
