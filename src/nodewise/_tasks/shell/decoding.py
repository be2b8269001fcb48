"""Turns the bytes of a list or a sheet into text. chardet says which encoding they are in."""

import re
from itertools import islice
from typing import Any

from ..._base.errors import BadValue
from ..._base.text import clip, printable, warn

# `splitlines` would also split at characters that a name may hold. A run of \r is searched only once.
LINE_END = r"(?<!\r)\r*\n|\r"

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_MOST_ASKED = 200  # chardet is asked about this many single lines.
# Nothing in a file proves one of these, so the user is shown what it gives.
_UNPROVEN = {"cp1252": "Windows-1252", "utf-16-le": "UTF-16", "utf-16-be": "UTF-16"}
# A name may hold a control character, and an old editor ends a file with one. chardet takes them for binary data.
_CONTROLS = bytes([*range(0x01, 0x09), *range(0x0E, 0x20)])
_CONTROLS_AS_TABS = bytes.maketrans(_CONTROLS, b"\t" * len(_CONTROLS))


def to_text(data: bytes, source: str, if_nul: str) -> str:
    """The text, which holds no NUL. `if_nul` is the advice for a file that holds one."""
    found = _detect(data)
    encoding = found["encoding"]
    if encoding is None:
        _refuse_nul(data.decode("latin-1"), source, if_nul)
        raise _not_text(data, source, f"it looks like a file of the type {found['mime_type']}")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(data, source, f"it is damaged or cut short at byte {error.start:,}") from None
    _refuse_nul(text, source, if_nul)
    if encoding == "cp1252":
        _refuse_mixture(data, source)
    if encoding in _UNPROVEN and text.encode() != data:
        _show_reading(text, source, _UNPROVEN[encoding])
    return text.removesuffix("\x1a")  # Old editors end a file with Ctrl-Z.


def _detect(data: bytes) -> Any:
    import chardet

    return chardet.detect(
        data.translate(_CONTROLS_AS_TABS),
        include_encodings=_ENCODINGS,
        max_bytes=len(data) + 1,
        compat_names=False,
        prefer_superset=False,
    )


def _refuse_mixture(data: bytes, source: str) -> None:
    """Files that were joined may differ in their encoding, and one line would then decide for all."""
    lines = ((number, line) for number, line in enumerate(data.splitlines(), 1) if not line.isascii())
    for number, line in islice(lines, _MOST_ASKED):
        if _detect(line)["encoding"] in ("utf-8", "utf-8-sig"):
            raise BadValue(
                f"Line {number} of {printable(source)} is UTF-8, but other lines are not, so some would be garbled. "
                "Save all of it as UTF-8."
            )


def _refuse_nul(text: str, source: str, advice: str) -> None:
    before, nul, _ = text.partition("\0")
    if nul:
        line = len(re.findall(LINE_END, before)) + 1
        raise BadValue(
            f"Line {line} of {printable(source)} holds a NUL byte. The file is not plain text, or it is UTF-16 "
            f"that is too short to be recognised without a byte-order mark. {advice}"
        )


def _not_text(data: bytes, source: str, cause: str) -> BadValue:
    return BadValue(
        f"{printable(source)} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: {cause}. It begins with "
        f"{data[:40]!r}. Save it as UTF-8, or separate the items with NULs and add -0 to pass their bytes on "
        "as they are."
    )


def _show_reading(text: str, source: str, encoding: str) -> None:
    """A line that is not ASCII shows best whether the encoding is the right one."""
    lines = re.split(LINE_END, text)
    place = next((place for place, line in enumerate(lines) if not line.isascii()), 0)
    warn(
        f"{printable(source)} is not UTF-8, so it is read as {encoding}: line {place + 1} is "
        f"{clip(lines[place], 200)!r}. If that is wrong, save it as UTF-8."
    )
