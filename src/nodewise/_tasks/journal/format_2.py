"""What only the journals of nodewise 0.2 need. They have stamps of the files that items and results name."""

import json
import os
import stat
from collections.abc import Iterable

from .staleness import Change, Doubt, Objection

Stamps = dict[str, list[int]]  # It has each file's size and its time of modification.


def files_in(details: bytes) -> tuple[Stamps, Stamps]:
    """The inputs and the outputs."""
    read, made = json.loads(details) if details else ({}, {})
    return read, made


def objections(details: bytes, is_overtaken: bool) -> list[Objection]:
    """That release let a later stage edit an output. So a change counts only if a later run may have made it."""
    read, made = files_in(details)
    now = stamps([*read, *made])
    found = []
    for path, stamp in made.items():
        if path not in now or (is_overtaken and now[path] != stamp):
            found.append(Objection(Change.OUTPUT, [path]))
    for path, stamp in read.items():
        if path not in now and path not in made:
            found.append(Objection(Doubt.NO_INPUT, [path]))
        elif now.get(path, stamp) != stamp:
            found.append(Objection(Change.INPUT, [path]))
    return found


def stamps(paths: Iterable[str]) -> Stamps:
    found = {}
    for path in paths:
        try:
            about = os.stat(path)
        except (OSError, ValueError):
            continue
        found[path] = [] if stat.S_ISDIR(about.st_mode) else [about.st_size, about.st_mtime_ns]
    return found
