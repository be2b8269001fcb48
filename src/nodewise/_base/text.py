"""Warnings, and values as short text that is safe to show."""

import logging
import os
import reprlib
from collections.abc import Iterable, Sequence
from itertools import groupby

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


def warn(message: str) -> None:
    """Messages quote users' paths and exceptions, so none may steer the terminal."""
    log.warning("nodewise: %s", printable(message, keep="\n\t"))


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def label(item: object) -> str:
    try:
        return clip(os.fsdecode(item) if isinstance(item, str | os.PathLike) else _short.repr(item), _LONGEST)
    except Exception:
        return f"a {type(item).__name__}"


def error_line(error: BaseException) -> str:
    """Its type and message. Our own messages need no type."""
    name = "" if type(error).__module__.startswith("nodewise") else type(error).__name__
    try:
        return ": ".join(filter(None, [name, clip(str(error), _LONGEST_ERROR)]))
    except Exception:
        return name


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-(most // 2) :]}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1.0 s"
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    power = min(max(0, int(count).bit_length() - 1) // 10, 5)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Such as `rank 3 on node2`, or `ranks 0-2, 5 on node1, node3`. `hosts` has every rank's, or is empty."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}{'-' if run[2:] else ', '}{run[-1]}" for run in runs]
    where = f" on {listed(list(dict.fromkeys(hosts[rank] for rank in ranks)))}" if hosts and ranks else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(spans, 20)}{where}"


def table(rows: Iterable[Iterable[str]]) -> list[str]:
    """Lines with the cells in columns."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
