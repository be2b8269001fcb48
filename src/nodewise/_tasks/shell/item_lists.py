"""Reads a list of items in whichever way it was saved."""

import os
import re
from collections.abc import Sequence
from typing import IO

from ..._base.errors import BadValue
from ..._base.processes import as_bytes
from ..._base.text import byte_size, clip, printable, warn
from .template import Item

# The first of these that fits is taken. The first two fit only a text that begins with their byte-order mark.
_UNMARKED = ["utf_16_le", "utf_16_be"]
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", *_UNMARKED]
# Not `splitlines`, which also splits at characters that a name may hold. A run of \r is searched only once.
_LINE_END = r"(?<!\r)\r*\n|\r"

MOST_ITEMS, _MOST_BYTES = 10_000_000, 1 << 30
_CHUNK = 1 << 20  # far more than the longest argument that a program can be given
_LONGEST_VALUE = (128 << 10) - 1  # in bytes, which is all that Linux lets one argument have


def check_sizes(items: Sequence[Item]) -> None:
    for number, item in enumerate(items, 1):
        for value in [item] if isinstance(item, str) else item.values():
            # No character has more than four bytes, so few values need to be measured.
            if len(value) > _LONGEST_VALUE // 4 and len(as_bytes(value)) > _LONGEST_VALUE:
                raise BadValue(
                    f"Item {number:,} ({clip(value, 60)!r}) has {byte_size(len(as_bytes(value)))}, and a value must "
                    "be under 128 KiB to be a program's argument. Put it in a file, and give that file's name."
                )


def read(file: IO[bytes]) -> bytes:
    """All of it, unless it plainly is not a list."""
    chunks, lines, problem = [], 0, ""
    try:
        while not problem and (chunk := file.read(_CHUNK)):
            chunks.append(chunk)
            ends = chunk.count(b"\n") or chunk.count(b"\r") or chunk.count(b"\0")
            lines += ends
            if len(chunk) == _CHUNK and (not ends or not chunk.strip(b"\0")):
                problem = "a mebibyte with no end of a line, or of nothing but NUL bytes"
            elif lines > MOST_ITEMS or len(chunks) * _CHUNK > _MOST_BYTES:
                problem = f"over {MOST_ITEMS:,} lines or {byte_size(_MOST_BYTES)}"
        if not problem:
            return b"".join(chunks)
    except MemoryError:
        problem = "more than this process has memory for"
    except OSError as error:
        raise BadValue(f"Cannot read {printable(file.name)}: {error.strerror}.") from None
    chunks.clear()
    raise BadValue(f"{printable(file.name)} holds {problem}. Give a list of items, or split a long one.")


def parse(data: bytes, source: str, null: bool = False) -> list[str]:
    """One item for each line that is not blank, or with `null` for each part between NUL bytes."""
    if null:
        return [os.fsdecode(part) for part in data.split(b"\0") if part]
    # A line that names a file byte for byte is passed on as it is, whatever the rest is in.
    parts, files = re.split(f"({_LINE_END})".encode(), data), {}
    for index, part in enumerate(parts):
        if not part.isascii() and os.path.lexists(part):
            files[index // 2 + 1], parts[index] = os.fsdecode(part), b" "
    text, items = to_text(b"".join(parts), source), []
    for number, line in enumerate(re.split(_LINE_END, text), 1):
        line = line.lstrip("\ufeff")  # joined files have a mark on later lines too
        if "\0" in line:
            raise BadValue(
                f"Line {number} of {source} holds a NUL byte. If NULs separate the items, add -0; otherwise save "
                "the list as UTF-8 text."
            )
        if (line := files.get(number, line)).strip():
            items.append(line)
    if padded := next((item for item in items if item != item.strip() and not os.path.lexists(item)), None):
        warn(
            f"{printable(source)} has items with spaces around them, such as {clip(padded, 200)!r}. They are kept."
        )
    return items


def to_text(data: bytes, source: str) -> str:
    from charset_normalizer import from_bytes

    # Its own `best` prefers what looks like prose, and so misreads short lists of names.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    texts = {name: data.decode(name) for match in matches for name in match.could_be_from_charset}
    # Almost any even number of bytes is some UTF-16, so without a mark it must show a line end.
    fitting = [
        name for name in _ENCODINGS if name in texts and (name not in _UNMARKED or "\n" in texts[name])
    ]
    best = min(fitting, key=lambda name: "\0" in texts[name], default=None)
    if not best or texts[best].startswith(("ÿþ", "þÿ")):  # UTF-16's mark, read as Windows-1252
        raise BadValue(
            f"{source} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it is cut short. It begins with "
            f"{data[:40]!r}. Save it as UTF-8, or separate the items with NULs and add -0 to pass their bytes on "
            "as they are."
        )
    if best == "cp1252":
        lines = enumerate(re.split(_LINE_END, texts[best]), 1)
        number, line = next(((number, line) for number, line in lines if not line.isascii()), (1, ""))
        warn(
            f"{printable(source)} is not UTF-8, so it is read as Windows-1252: line {number} is "
            f"{clip(line, 200)!r}. If that is wrong, save it as UTF-8."
        )
    return texts[best].removesuffix("\x1a")  # old editors end a file with Ctrl-Z
