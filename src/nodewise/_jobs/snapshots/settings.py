"""Finds the settings that a program reads without being told to, such as Hydra's conf/ or a config.yaml beside it.

They are known by their names and places, because runs write files of the same formats, and those must stay live.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ..._base.debug import swallow
from .hook import SETTINGS_ENDINGS

_NAME = re.compile(r"(?<![a-z])(conf(ig(uration)?)?s?|cfgs?|settings|h?params)(?![a-z])", re.IGNORECASE)
# A job needs the latest of these, and they are not to be copied.
_PRIVATE = re.compile(r"^\.|\.env$|secret|credential|passw|token(?!iz)", re.IGNORECASE)
_MOST_PLACES, _MOST_NAMES = 100, 2000
_LARGEST = 256 << 10


def settings_in(places: Iterable[Path]) -> Iterator[Path]:
    """`places` are the folders that hold the code, the nearest first."""
    for place in islice(dict.fromkeys(places), _MOST_PLACES):
        named = [entry for entry in _entries(place) if _NAME.search(entry.name)]
        for entry in islice(_with_all_below(named), _MOST_NAMES):
            with swallow(OSError):
                if entry.name.endswith(SETTINGS_ENDINGS) and entry.stat().st_size <= _LARGEST:
                    yield Path(entry.path)


def _with_all_below(entries: list[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    for entry in entries:  # The list grows.
        yield entry
        if os.path.isdir(entry):
            entries += _entries(Path(entry.path))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with swallow(OSError), os.scandir(folder) as listing:
        entries = [entry for entry in islice(listing, _MOST_NAMES) if not _PRIVATE.search(entry.name)]
        return sorted(entries, key=lambda entry: entry.name)
    return []
