"""Finds a project's Python files, the nearest first. The search is bounded, because every submission makes it."""

import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from ..._base.debug import swallow
from ..._base.home import home

_MOST_NAMES = 50_000  # that are looked at, outside a git checkout
_GIT_PATIENCE = 10  # seconds. A checkout may be a whole home, with its data.
_DATA_FOLDER = 1000  # A folder with this many names, and no Python among them, holds data.
_SKIPPED = re.compile(r"\.|(site|dist)-packages$|node_modules$|__pycache__$")
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_OWN_PACKAGE = Path(__file__).resolve().parents[2]


class ProjectSearch:
    def __init__(self) -> None:
        self.roots: list[Path] = []
        self.is_partial = False  # whether there may be Python files under the roots that were not found
        self._found: dict[Path, None] = {}  # This serves as a set that keeps its order.
        self._visited: set[Path] = set()
        self._names_left = _MOST_NAMES
        self._state_folder = str(home())

    @property
    def files(self) -> list[Path]:
        """nodewise's own are left out, because all its processes must be of one version."""
        return [path for path in self._found if not path.is_relative_to(_OWN_PACKAGE)]

    def add_project(self, folder: Path) -> None:
        """The git checkout that this folder is in, or else what is below it."""
        top = next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)
        if top is None or _is_ignored(folder) or not self._add_checkout(top, folder):
            self._walk(folder)

    def add_library(self, folder: Path) -> None:
        if not any(folder.is_relative_to(root) for root in self.roots):
            self._walk(folder)

    def _add_checkout(self, top: Path, near: Path) -> bool:
        """Its files, committed or not, except those that git ignores. False if git cannot tell."""
        if top in self.roots:
            return True
        listing = _git(top, "ls-files", "-coz", "--exclude-standard")
        if not listing or listing.returncode:
            return False
        self.roots.append(top)
        names = [os.fsdecode(name) for name in listing.stdout.split(b"\0") if name]
        code = [top / name for name in names if name.endswith(".py") and "site-packages/" not in name]
        code.sort(key=lambda path: (not path.is_relative_to(near), len(path.parts)))
        self._found.update(dict.fromkeys(code))
        # A submodule, another checkout and a link to a folder are each listed as one name.
        others = [top / name for name in names if "." not in os.path.basename(name)]
        for path in others[:_MOST_NAMES]:
            if os.path.islink(path):
                if _holds_code(path):
                    self._walk(path)
            elif os.path.exists(path / ".git"):
                self._add_checkout(path, path)
        return True

    def _walk(self, top: Path) -> None:
        if top not in self.roots:
            self.roots.append(top)
        waiting = deque([top])
        while waiting:
            folder = waiting.popleft()
            real = Path(os.path.realpath(folder))
            if real in self._visited:
                continue
            if self._names_left <= 0 and folder != top:
                self.is_partial = True
                return
            self._visited.add(real)
            entries = self._entries(folder, is_top=folder == top)
            if folder == top or not any(entry.name in _OF_AN_ENVIRONMENT for entry in entries):
                waiting += self._take(entries)

    def _take(self, entries: Iterable[os.DirEntry[str]]) -> list[Path]:
        """Returns the folders to go on with. A link is followed only to code, because most lead to data."""
        folders = []
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.endswith(".py"):
                self._found[Path(entry.path)] = None
            elif _SKIPPED.match(entry.name) or entry.path == self._state_folder:
                continue
            elif entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and _holds_code(entry.path)):
                folders.append(Path(entry.path))
        return folders

    def _entries(self, folder: Path, is_top: bool) -> list[os.DirEntry[str]]:
        entries: list[os.DirEntry[str]] = []
        with swallow(OSError), os.scandir(folder) as listing:
            entries += islice(listing, _DATA_FOLDER)
            if is_top or any(entry.name.endswith(".py") for entry in entries):
                entries += islice(listing, _MOST_NAMES)
            if next(listing, None):
                self.is_partial = True
        self._names_left -= len(entries)
        return entries


def own_libraries() -> list[Path]:
    """The user's folders on this Python's path: the script's, those of PYTHONPATH, and editable installs."""
    installed = [Path(os.path.realpath(prefix)) for prefix in (sys.prefix, sys.base_prefix)]
    folders = []
    for entry in filter(None, sys.path):
        folder = Path(os.path.realpath(entry))
        is_installed = any(map(folder.is_relative_to, installed)) or "-packages" in entry
        if is_installed or folder == _OWN_PACKAGE.parent:
            continue
        with swallow(OSError):
            if folder.is_dir() and folder.stat().st_uid == os.geteuid():
                folders.append(folder)
    return folders


def _holds_code(folder: str | Path) -> bool:
    with swallow(OSError), os.scandir(folder) as listing:
        return any(entry.name.endswith(".py") for entry in islice(listing, _DATA_FOLDER))
    return False


def _is_ignored(folder: Path) -> bool:
    check = _git(folder, "check-ignore", "-q", ".")
    return bool(check and check.returncode == 0)


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes] | None:
    with swallow(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["git", *words], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_PATIENCE
        )
    return None
