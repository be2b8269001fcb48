"""Reads a list of items in whichever way it was saved."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import IO

from ..._base.errors import BadValue
from ..._base.processes import as_bytes
from ..._base.text import byte_size, clip, printable, warn
from .decoding import LINE_END, to_text
from .template import Item, values_of

MOST_ITEMS = 10_000_000

_MOST_BYTES = 1 << 30
_CHUNK = 1 << 20  # That is far more than the longest argument that a program can be given.
_LONGEST_VALUE = (128 << 10) - 1  # Linux lets one argument have this many bytes.
_IF_NUL = "If NULs separate the items, add -0; otherwise save the list as UTF-8 text."


def check_sizes(items: Sequence[Item]) -> None:
    for number, item in enumerate(items, 1):
        for value in values_of(item):
            # No character has more than four bytes, so few values need to be measured.
            if len(value) > _LONGEST_VALUE // 4 and len(as_bytes(value)) > _LONGEST_VALUE:
                raise BadValue(
                    f"Item {number:,} ({clip(value, 60)!r}) has {byte_size(len(as_bytes(value)))}, and a value must "
                    "be under 128 KiB to be a program's argument. Put it in a file, and give that file's name."
                )


def read(file: IO[bytes]) -> bytes:
    """All of it, unless it plainly is not a list."""
    try:
        return b"".join(_chunks(file))
    except MemoryError:
        raise _no_list(file, "more than this process has memory for") from None
    except OSError as error:
        raise BadValue(f"Cannot read {printable(file.name)}: {error.strerror}.") from None


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    lines = 0
    size = 0
    while chunk := file.read(_CHUNK):
        ends = chunk.count(b"\n") or chunk.count(b"\r") or chunk.count(b"\0")
        lines += ends
        size += len(chunk)
        if len(chunk) == _CHUNK and (not ends or not chunk.strip(b"\0")):
            raise _no_list(file, "a mebibyte with no end of a line, or of nothing but NUL bytes")
        if lines > MOST_ITEMS or size > _MOST_BYTES:
            raise _no_list(file, f"over {MOST_ITEMS:,} lines or {byte_size(_MOST_BYTES)}")
        yield chunk


def _no_list(file: IO[bytes], problem: str) -> BadValue:
    return BadValue(f"{printable(file.name)} holds {problem}. Give a list of items, or split a long one.")


def parse(data: bytes, source: str, null: bool = False) -> list[str]:
    """One item for each line that is not blank, or with `null` for each part between NUL bytes."""
    if null:
        return [os.fsdecode(part) for part in data.split(b"\0") if part]
    files, rest = _take_out_files(data)
    items = []
    for place, line in enumerate(re.split(LINE_END, to_text(rest, source, _IF_NUL))):
        # Files that were joined have a byte-order mark on later lines too.
        item = files.get(place, line.lstrip("\ufeff"))
        if item.strip():
            items.append(item)
    _warn_of_spaces(items, source)
    return items


def _take_out_files(data: bytes) -> tuple[dict[int, str], bytes]:
    """A line that names a file byte for byte is passed on as it is, whatever encoding the rest is in.

    Returns those lines by their places, and the data with a blank line in each of those places.
    """
    files = {}
    parts = re.split(f"({LINE_END})".encode(), data)  # Lines and their ends alternate.
    for place, line in enumerate(parts[::2]):
        if not line.isascii() and os.path.lexists(line):
            files[place] = os.fsdecode(line)
            parts[2 * place] = b" "
    return files, b"".join(parts)


def _warn_of_spaces(items: list[str], source: str) -> None:
    for item in items:
        if item != item.strip() and not os.path.lexists(item):
            warn(
                f"{printable(source)} has items with spaces around them, such as {clip(item, 200)!r}. "
                "They are kept."
            )
            return
