"""Warnings, and values as short text that is safe to show."""

import copy
import logging
import os
import reprlib
from collections.abc import Callable, Iterable, Sequence

from .debug import note_swallowed

# With no logging set up, Python prints warnings to standard error, so these are never lost.
log = logging.getLogger("nodewise")

_LONGEST = 300
_LONGEST_ERROR = 20_000


class _Short(reprlib.Repr):
    def repr_bytes(self, data: bytes, level: int) -> str:
        """reprlib would spell out all of it, at up to four times its size, and only then cut that."""
        ends = data if len(data) <= 2 * _LONGEST else data[:_LONGEST] + data[-_LONGEST:]
        return self.repr_instance(ends, level)

    repr_bytearray = repr_bytes


_short = _Short()
_short.maxstring = _short.maxother = _LONGEST // 2
_short.maxdict = _short.maxlist = _short.maxtuple = _short.maxset = _short.maxfrozenset = 30
_short.maxlevel = 3
_uncut = copy.copy(_short)
_uncut.maxstring = _uncut.maxother = 10_000


def warn(message: str) -> None:
    """Messages quote users' paths and exceptions, so none may steer the terminal."""
    log.warning("nodewise: %s", printable(message, keep="\n\t"))


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def label(item: object) -> str:
    try:
        text = os.fsdecode(item) if isinstance(item, str | os.PathLike) else _short.repr(item)
    except Exception as error:
        note_swallowed(error)
        return f"a {type(item).__name__}"
    return clip(text, _LONGEST)


def redacted_label(item: object, redacted: Callable[[str], str]) -> str:
    """A label is cut only after its secrets are out, since half of one would not be recognised."""
    text = label(item)
    if "..." in text:
        try:
            is_text = isinstance(item, str | os.PathLike)
            uncut = clip(os.fsdecode(item) if is_text else _uncut.repr(item), 20_000)  # type: ignore[arg-type]
        except Exception as error:
            note_swallowed(error)
        else:
            safe = redacted(uncut)
            if safe != uncut:
                return clip(safe, _LONGEST)
    return redacted(text)


def error_line(error: BaseException) -> str:
    """Its type and message. Our own messages need no type."""
    name = "" if type(error).__module__.startswith("nodewise") else type(error).__name__
    try:
        message = clip(str(error), _LONGEST_ERROR)
    except Exception as problem:
        note_swallowed(problem)
        message = ""
    if name and message:
        return f"{name}: {message}"
    return name or message


def clip(text: str, most: int) -> str:
    """Without its middle, if it is longer than `most`."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}...{text[-half:]}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:  # Anything longer would be rounded to 1000 ms.
        return f"{seconds * 1000:.3g} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 100:
        return f"{minutes} min {seconds} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    *smaller, largest = "B", "KiB", "MiB", "GiB", "TiB", "PiB"
    for unit in smaller:
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} {largest}"


def listed(names: Sequence[str], most: int = 8) -> str:
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Such as `rank 3 on node2`, or `ranks 0-2, 5 on node1, node3`. `hosts` has every rank's, or is empty."""
    runs: list[list[int]] = []  # of ranks that follow each other
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = []
    for run in runs:
        spans.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)))
    noun = "ranks" if len(ranks) > 1 else "rank"
    text = f"{noun} {listed(spans, 20)}"
    if hosts and ranks:
        their_hosts = list(dict.fromkeys(hosts[rank] for rank in ranks))
        text += f" on {listed(their_hosts)}"
    return text


def table(rows: Iterable[Iterable[str]]) -> list[str]:
    """Lines with the cells in columns."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
