"""Reads a list of items in whichever way it was saved."""

import codecs
import os
import re

from .._errors import BadValue, printable, warn
from .text import clip

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def parse(data: bytes, source: str, null: bool = False) -> list[str]:
    """One item for each line that is not blank, or with `null` for each part between NUL bytes."""
    if null:
        return [os.fsdecode(part) for part in data.split(b"\0") if part]
    encoding = _wide_encoding(data)
    try:
        text = data.decode(encoding) if encoding else data.decode("utf-8", "surrogateescape")
    except UnicodeError as error:
        raise BadValue(f"{source} begins as {encoding}, but is not ({error}). Save it as UTF-8.") from None
    items, guessed = [], []
    # Not `splitlines`, which also splits at characters that a name may hold. Old editors end a file with Ctrl-Z.
    for number, line in enumerate(re.split(r"\r*\n|\r", text.removesuffix("\x1a")), 1):
        line = line.lstrip("\ufeff")  # joined files have a mark on later lines too
        if "\0" in line:
            raise BadValue(
                f"Line {number} of {source} holds a NUL byte. If NULs separate the items, add -0; otherwise save "
                "the list as UTF-8 text."
            )
        if not line.isascii() and re.search("[\udc80-\udcff]", line) and not os.path.lexists(line):
            line = _from_windows(line, number, source)
            guessed.append((number, line))
        if line.strip():
            items.append(line)
    if guessed:
        number, line = guessed[0]
        warn(
            printable(
                f"{source} is not UTF-8, so it is read as Windows-1252: line {number} is {clip(line, 200)!r}. "
            )
            + "If that is wrong, save it as UTF-8."
        )
    if padded := next((item for item in items if item != item.strip() and not os.path.lexists(item)), None):
        warn(
            printable(
                f"{source} has items with spaces around them, such as {clip(padded, 200)!r}. They are kept."
            )
        )
    return items


def _wide_encoding(data: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows by its line ends, and by a NUL beside most characters.
    for name, high in ("utf-16-le", data[1::2]), ("utf-16-be", data[::2]):
        if len(data) % 2 == 0 and high.count(0) > len(high) / 2 and "\n".encode(name) in data:
            return name
    return None


def _from_windows(line: str, number: int, source: str) -> str:
    data = line.encode("utf-8", "surrogateescape")
    try:
        return data.decode("cp1252")
    except UnicodeError:
        raise BadValue(
            f"Line {number} of {source} ({data[:100]!r}) is in no encoding that can be recognised. Save the list "
            "as UTF-8, or separate the items with NULs and add -0 to pass their bytes on as they are."
        ) from None
