"""How a later run recognises an item and a function. docs/journal-format.md fixes the encoding for good."""

import dataclasses
import datetime
import enum
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from xxhash import xxh3_128_digest

from ..._base.pickling import TooLarge
from ..payloads import LARGEST_ITEM

# Known by their text. Named, not imported: an item can be one only if its module is loaded already.
_TEXTUAL = {("decimal", "Decimal"), ("fractions", "Fraction"), ("uuid", "UUID")}


class NoEncoding(TypeError):
    """The value, or this part of it, has no lasting identity."""


def encode(value: Any, other: Callable[[Any], Any] | None = None) -> bytes:
    """Equal in every process and release, and different for different values.

    `other` gives a stand-in for a part that has no encoding.
    """
    if type(value) is int:
        return b"i%x;" % value
    if type(value) is str:
        _check_size(len(value))
        return _sized(b"s", value.encode("utf-8", "surrogatepass"))
    return _encode_rarer(value, other)


def _encode_rarer(value: Any, other: Callable[[Any], Any] | None) -> bytes:
    def group(tag: bytes, parts: Iterable[Any], order: Callable[..., list[bytes]] = list) -> bytes:
        return tag + b"(" + b"".join(order(encode(part, other) for part in parts)) + b")"

    match value:
        case None:
            return b"N"
        case bool():
            return b"T" if value else b"F"
        case enum.Enum():
            return group(b"e", [type(value).__qualname__, value.name])
        case int():
            return encode(int(value))
        case str():
            return encode(str.__str__(value))
        case float():
            return b"f%s;" % float(value).hex().encode()
        case bytes() | bytearray():
            _check_size(len(value))
            return _sized(b"b", bytes(value))
        case os.PathLike():
            return group(b"p", [os.fspath(value)])
        case tuple():
            return group(b"t", value)
        case list():
            return group(b"l", value)
        case Mapping():
            return group(b"d", value.items(), sorted)
        case Set():
            return group(b"u", value, sorted)
        case complex():
            return group(b"j", [value.real, value.imag])
        case range() | slice():
            return group(b"r", [type(value).__name__, value.start, value.stop, value.step])
        case datetime.date() | datetime.time():
            return group(b"w", [value.isoformat()])
        case datetime.timedelta():
            return group(b"v", [value.days, value.seconds, value.microseconds])
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return group(b"c", [kind.__qualname__, fields])
    if (kind.__module__, kind.__name__) in _TEXTUAL:
        return group(b"x", [kind.__name__, str(value)])
    if (numpy := sys.modules.get("numpy")) and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
        if kind is not numpy.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return encode(value.item())
        if not value.dtype.hasobject:
            _check_size(value.nbytes)
            return group(b"a", [value.dtype.descr, value.shape, value.tobytes()])
    if other:
        return group(b"?", [other(value)])
    raise NoEncoding(kind.__qualname__)


def _check_size(size: int) -> None:
    """Encoding copies a value several times, so one that could never be sent is refused first."""
    if size > LARGEST_ITEM:
        raise TooLarge


def _sized(tag: bytes, data: bytes) -> bytes:
    return b"%b%d:%b" % (tag, len(data), data)


class Keys:
    """Gives each item its 16 bytes. Equal items are told apart by how many came before."""

    def __init__(self) -> None:
        self._seen: dict[bytes, int] = {}

    def __call__(self, value: object) -> bytes:
        data = encode(value)
        key = xxh3_128_digest(data)
        earlier = self._seen[key] = self._seen.get(key, -1) + 1
        return xxh3_128_digest(b"%b#%d" % (data, earlier)) if earlier else key


def distinct_keys(values: list[Any]) -> list[bytes] | None:
    """What `Keys` would give, in half the time, if all values have a key and no two are equal."""
    try:
        all_whole = set(map(type, values)) == {int}
        keys = list(map(xxh3_128_digest, map(b"i%x;".__mod__ if all_whole else encode, values)))
    except (NoEncoding, RecursionError, TooLarge):
        return None
    return keys if len(set(keys)) == len(keys) else None


def function_name(fn: Callable[..., Any]) -> str:
    """A folder belongs to the function with this name."""
    return qualified_name(unwrap(fn)[0])


def argument_names(fn: Callable[..., Any]) -> list[str]:
    """Those of a partial. An argument that is given by position has an empty name."""
    _, args, keywords = unwrap(fn)
    return [*("" for _ in args), *keywords]


def unwrap(fn: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        fn, args, keywords = fn.func, fn.args + args, fn.keywords | keywords
    if isinstance(fn, operator.itemgetter | operator.attrgetter | operator.methodcaller):
        args = (repr(fn), *args)  # their name says nothing of what they do
    return fn, args, keywords


def qualified_name(fn: Any) -> str:
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    module = getattr(named, "__module__", None) or "builtins"
    # Our private modules may move between releases.
    return f"{'nodewise' if module.startswith('nodewise._') else module}.{named.__qualname__}"
