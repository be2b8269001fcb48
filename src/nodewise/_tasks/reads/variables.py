"""Which variables the user's code or a library reads, or a script names. Values are never taken here."""

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..._base.libraries import is_library_file
from ..._base.variables import watch_lookups
from .packages import package_of
from .places import describes_the_place, may_shape_results
from .uses import ARGV

_NAMED = re.compile(
    r"""(?:\$\{?[#!]?(?:ENV\{|\{?oc\.env:)?["']?|\b(?:environ(?:\.get)?|getenv|ENVIRON|ENV)\s*[\[(]\s*\\?["']"""
    r"""|\bprocess\.env\.|\bprintenv\s+)([A-Za-z_]\w*)"""
)
_GO_BETWEENS = {"os", "collections.abc", "_collections_abc", "posixpath"}
_PARSERS = {"argparse", "optparse", "click", "typer", "fire", "absl", "docopt", "tyro", "jsonargparse"}
_MOST_SETTINGS = 20

read: set[str] = set()  # The watcher empties it after each task.
by_libraries: set[str] = set()  # A library keeps what it has looked up, so these count for all later tasks.


def named_in(text: str) -> set[str]:
    """Those that the text of a command or a script may read. A name that is never set does no harm."""
    return {name for name in _NAMED.findall(text) if not describes_the_place(name)}


def record() -> None:
    """From now on, `read` gets what the user's code looks up in `os.environ` and `sys.argv`."""
    watch_lookups(_note_lookup)
    sys.argv = _Argv(sys.argv)


def that_count(names: set[str]) -> list[str]:
    """Of some that libraries have looked up. Whoever goes through most of the environment is making a report of it."""
    are_set = names.intersection(os.environ)
    is_report = len(are_set) > max(len(os.environ) / 2, _MOST_SETTINGS)
    return sorted(filter(may_shape_results, names - are_set if is_report else names))


def _file_of(frame: FrameType | None) -> str:
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame.f_code.co_filename if frame else __file__


def _note_lookup(name: str, is_copy: bool) -> None:
    """Copying the environment is no use of any name."""
    if is_copy or name in read:
        return
    file = _file_of(sys._getframe(2))
    if not is_library_file(file):
        read.add(name)
    elif name not in by_libraries and package_of(file):
        by_libraries.add(name)


class _Argv(list[str]):
    def __getitem__(self, at: Any) -> Any:
        if at != 0:
            self._note()
        return super().__getitem__(at)

    def __iter__(self) -> Iterator[str]:
        self._note()
        return super().__iter__()

    def __len__(self) -> int:
        self._note()
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        self._note()
        return super().__contains__(word)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.copy(),)

    @staticmethod
    def _note() -> None:
        caller = sys._getframe(2)
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if package in _PARSERS or not is_library_file(_file_of(caller)):
            read.add(ARGV)
