"""Reads the stacks that `faulthandler` writes, and puts equal ones together. Pure.

A dump has a section for each thread, with the main thread last and each thread's innermost frame first:

    Thread 0x00007f2c5a1fe6c0 (most recent call first):
      File "/usr/lib/python3.11/threading.py", line 995 in _bootstrap

    Current thread 0x00007f2c5b2e1740 (most recent call first):
      File "train.py", line 12 in step
      File "train.py", line 31 in <module>

After a crash, a line before them gives the signal, and a line after them lists the extension modules.
From Python 3.14 on, the titles have the threads' names, and after a crash a last section has the stack in C.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# How the main thread's section ends: in a script, in `python -m`, or where a very deep stack is cut off.
_LAST_LINES = " in <module>\n", " in _run_module_as_main\n", "\n  ...\n"


class _Section(NamedTuple):
    title: str
    frames: list[str]


def _sections(dump: str) -> list[_Section]:
    """The titles lose their threads' addresses and names, so that equal stacks are equal text."""
    sections: list[_Section] = []
    for line in dump.splitlines():
        if not line.strip() or line.startswith("Extension modules:"):
            continue
        if sections and line.startswith(" "):
            sections[-1].frames.append(line)
        else:
            sections.append(_Section(re.sub(r" 0x[0-9a-f]+( \[.*\])?", "", line), []))
    return [section for section in sections if "C stack trace" not in section.title]


def _is_in(frame: str, paths: Sequence[str]) -> bool:
    return any(path in frame for path in paths)


def of_main_thread(dump: str, started_by: Sequence[str] = ()) -> str:
    """Its frames, with the most recent call last. Those in the paths `started_by`, and their callers, are left out."""
    sections = _sections(dump)
    if not sections:
        return ""
    frames = []
    for frame in sections[-1].frames:
        if _is_in(frame, started_by):
            break
        frames.append(frame)
    return "\n".join(reversed(frames))


def of_all_threads(dump: str, hidden: Sequence[str] = ()) -> str:
    """Every section, in the dump's own order, without the frames in the paths that are `hidden`.

    A thread that has no others is left out, unless it is the main one.
    """
    sections = _sections(dump)
    texts = []
    for section in sections:
        frames = [frame for frame in section.frames if not _is_in(frame, hidden)]
        if frames or not section.frames or section is sections[-1]:
            texts.append("\n".join([section.title, *frames]))
    return "\n\n".join(texts)


def is_whole(dump: str) -> bool:
    """Whether it has reached the main thread's outermost frame. A dump is written a few bytes at a time."""
    return dump.endswith(_LAST_LINES)


def grouped(stacks: Iterable[tuple[T, str]]) -> list[tuple[str, list[T]]]:
    """Each distinct stack, with those who are in it. The rarest comes last, since it is the likeliest to be stuck."""
    groups: dict[str, list[T]] = {}
    for who, stack in stacks:
        groups.setdefault(stack, []).append(who)
    return sorted(groups.items(), key=lambda group: len(group[1]), reverse=True)
