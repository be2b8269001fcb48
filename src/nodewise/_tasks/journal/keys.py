"""How a later run recognises an item and a function. docs/developers/journal-format.md fixes the encoding for good."""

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

# These are known by their text. They are not imported, since an item can be one only if its module is loaded.
_TEXTUAL = {("decimal", "Decimal"), ("fractions", "Fraction"), ("uuid", "UUID")}

StandIn = Callable[[Any], Any]


class NoEncoding(TypeError):
    """The value, or this part of it, has no lasting identity."""


def encode(value: Any, other: StandIn | None = None) -> bytes:
    """Equal in every process and release, and different for different values.

    `other` gives a stand-in for a part that has no encoding.
    """
    # The two commonest kinds of item come first, because there may be millions.
    if type(value) is int:
        return b"i%x;" % value
    if type(value) is str:
        _check_size(len(value))
        return _sized(b"s", value.encode("utf-8", "surrogatepass"))
    encoded = _encode_scalar(value) or _encode_builtin(value, other) or _encode_object(value, other)
    if encoded:
        return encoded
    if other:
        return _group(b"?", [other(value)], other)
    raise NoEncoding(type(value).__qualname__)


def _encode_scalar(value: Any) -> bytes | None:
    """The order matters, since a bool is an int, and an enum's member may be an int or text."""
    match value:
        case None:
            return b"N"
        case bool():
            return b"T" if value else b"F"
        case enum.Enum():
            return _group(b"e", [type(value).__qualname__, value.name], None)
        case int():
            return encode(int(value))
        case str():
            return encode(str.__str__(value))
        case float():
            return b"f%s;" % float(value).hex().encode()
        case bytes() | bytearray():
            _check_size(len(value))
            return _sized(b"b", bytes(value))
    return None


def _encode_builtin(value: Any, other: StandIn | None) -> bytes | None:
    """Python's own kinds of value that have parts."""
    match value:
        case os.PathLike():
            return _group(b"p", [os.fspath(value)], other)
        case tuple():
            return _group(b"t", value, other)
        case list():
            return _group(b"l", value, other)
        case Mapping():
            return _group(b"d", value.items(), other, is_ordered=False)
        case Set():
            return _group(b"u", value, other, is_ordered=False)
        case complex():
            return _group(b"j", [value.real, value.imag], other)
        case range() | slice():
            return _group(b"r", [type(value).__name__, value.start, value.stop, value.step], other)
        case datetime.date() | datetime.time():
            return _group(b"w", [value.isoformat()], other)
        case datetime.timedelta():
            return _group(b"v", [value.days, value.seconds, value.microseconds], other)
    return None


def _encode_object(value: Any, other: StandIn | None) -> bytes | None:
    """A dataclass, a value that is known by its text, or one of NumPy's."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return _group(b"c", [kind.__qualname__, fields], other)
    if (kind.__module__, kind.__name__) in _TEXTUAL:
        return _group(b"x", [kind.__name__, str(value)], other)
    numpy = sys.modules.get("numpy")
    if not numpy:
        return None
    is_scalar = isinstance(value, numpy.generic)
    if is_scalar and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return encode(value.item())
    if (is_scalar or kind is numpy.ndarray) and not value.dtype.hasobject:
        _check_size(value.nbytes)
        return _group(b"a", [value.dtype.descr, value.shape, value.tobytes()], other)
    return None


def _group(tag: bytes, parts: Iterable[Any], other: StandIn | None, is_ordered: bool = True) -> bytes:
    encoded = [encode(part, other) for part in parts]
    if not is_ordered:
        encoded.sort()
    return b"%b(%b)" % (tag, b"".join(encoded))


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
        earlier = self._seen.get(key, 0)
        self._seen[key] = earlier + 1
        return xxh3_128_digest(b"%b#%d" % (data, earlier)) if earlier else key


def distinct_keys(values: list[Any]) -> list[bytes] | None:
    """What `Keys` would give, in half the time, if all values have a key and no two are equal."""
    encoder: Callable[[Any], bytes] = encode
    if set(map(type, values)) == {int}:
        encoder = b"i%x;".__mod__  # It gives the same, without a call into Python for each.
    try:
        keys = list(map(xxh3_128_digest, map(encoder, values)))
    except (NoEncoding, RecursionError, TooLarge):
        return None
    return keys if len(set(keys)) == len(keys) else None


def function_name(fn: Callable[..., Any]) -> str:
    """A folder belongs to the function with this name."""
    return qualified_name(unwrap(fn)[0])


def argument_names(fn: Callable[..., Any]) -> list[str]:
    """Those of a partial. An argument that is given by position has an empty name."""
    _, args, keywords = unwrap(fn)
    return [""] * len(args) + list(keywords)


def unwrap(fn: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        args = fn.args + args
        keywords = fn.keywords | keywords
        fn = fn.func
    if isinstance(fn, operator.itemgetter | operator.attrgetter | operator.methodcaller):
        args = (repr(fn), *args)  # Their name says nothing of what they do.
    return fn, args, keywords


def qualified_name(fn: Any) -> str:
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    module = getattr(named, "__module__", None) or "builtins"
    if module.startswith("nodewise._"):
        module = "nodewise"  # Our private modules may move between releases.
    return f"{module}.{named.__qualname__}"
