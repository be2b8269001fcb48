"""Items, errors and times as short text that is safe to show."""

import os
import reprlib

_LONGEST = 300
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _LONGEST // 2


def label(item: object) -> str:
    try:
        return clip(os.fsdecode(item) if isinstance(item, str | os.PathLike) else _short.repr(item), _LONGEST)
    except Exception:
        return f"a {type(item).__name__}"


def describe(error: BaseException) -> str:
    name = "" if type(error).__module__.startswith("nodewise") else type(error).__name__
    try:
        return ": ".join(filter(None, [name, str(error)]))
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
