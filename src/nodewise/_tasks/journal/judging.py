"""Whether all that a task used is as it was. Whatever several results share is looked at once."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..reads import nesting, uses
from ..reads.naming import Owner
from ..reads.present import Present
from ..reads.uses import Use
from .staleness import Change, Doubt, Objection

_CHANGES = {
    uses.FILE: Change.INPUT,
    uses.SCRIPT: Change.INPUT,
    uses.FOLDER: Change.FOLDER,
    uses.OUTPUT: Change.OUTPUT,
    uses.PROGRAM: Change.PROGRAM,
    uses.VARIABLE: Change.VARIABLE,
    uses.PACKAGE: Change.PACKAGE,
}
_PATHS = uses.FILE, uses.SCRIPT, uses.FOLDER, uses.OUTPUT


class Rules(NamedTuple):
    """What the user has said about reuse, besides `on_change`."""

    ignore: Sequence[str] = ()
    redo: Callable[[Any], Any] | None = None
    has_version: bool = False  # Only an item's own files and the outputs count then.
    own_since: int | None = None  # The runs from this one on were earlier drivers of the same detached map.


class Judge:
    """`all_uses` gives whatever a task of any run has used."""

    def __init__(self, present: Present, rules: Rules, all_uses: Callable[[], Iterable[Use]]) -> None:
        # Several tasks write each of these files, so its contents are no task's.
        self.shared: set[str] = set()
        self._present = present
        self._patterns = [
            os.path.expanduser(pattern).removeprefix("./").rstrip("/") for pattern in rules.ignore
        ]
        self._has_version = rules.has_version
        self._all_uses = all_uses
        self._was_missed = functools.lru_cache(1024)(self._matches_a_missed)
        self._tell_outer_task = nesting.outer_task()
        self._holds_once = functools.lru_cache(1 << 17)(self._holds)

    def of_set(self, found: list[Use], old_folder: str) -> list[Objection]:
        """`old_folder` is the working folder of the run that recorded them, unless that is ours or has moved."""
        return [
            Objection(_CHANGES[kind], [name])
            for kind, name, state in found
            if (kind == uses.OUTPUT or not self._has_version)
            and not self._holds_once(kind, name, state, old_folder)
        ]

    def of_own(self, item: Any, found: list[Use], old_folder: str) -> list[Objection]:
        """An item's own input may be cleared away once it has its result, which could then not be made again.

        If only optional files are gone, it can be made again, and would differ.
        """
        changed = [use for use in found if not self._holds(*use, old_folder)]
        gone = {
            name
            for kind, name, _ in changed
            if kind != uses.OUTPUT and not os.path.exists(_where(kind, name, old_folder))
        }
        asked_for = {name for _, name, state in changed if state == uses.PRESENT}
        is_cleared = not all(self._have_others_lacked(item, name) for name in gone - asked_for)
        return [
            Objection(Doubt.NO_INPUT if is_cleared and name in gone else _CHANGES[kind], [name])
            for kind, name, _ in changed
        ]

    def _have_others_lacked(self, item: Any, name: str) -> bool:
        """Whether a task of this map has looked for such a file of its own item, and has succeeded without it."""
        if not self._missed:
            return False
        owner = Owner(item)
        return not owner.names(name) and self._was_missed(owner.pattern_of(name))

    def _matches_a_missed(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).fullmatch, self._missed))

    @functools.cached_property
    def _missed(self) -> set[str]:
        return {name for kind, name, state in self._all_uses() if kind == uses.FILE and state == uses.ABSENT}

    def is_ignored(self, name: str) -> bool:
        """A pattern may match the whole name, its last part, or a folder above it."""
        if not self._patterns:
            return False
        spellings = name, os.path.abspath(name), os.path.relpath(name), os.path.basename(name)
        return any(
            fnmatch.fnmatchcase(spelling, pattern) or fnmatch.fnmatchcase(spelling, f"{pattern}/*")
            for spelling in spellings
            for pattern in self._patterns
        )

    def renewed(self, found: list[Use], old_folder: str) -> list[Use]:
        """The same uses, as if the task had run now. An output that is gone is no longer expected."""
        fresh = []
        for kind, name, state in found:
            path = _where(kind, name, old_folder)
            if not self._holds_once(kind, name, state, old_folder):
                state = self._renewed_state(kind, path, state)
            if kind != uses.OUTPUT or state != uses.ABSENT:
                fresh.append((kind, path, state))
        return fresh

    def _renewed_state(self, kind: str, path: str, old: bytes) -> bytes:
        about = uses.stat_of(path) if kind == uses.FILE and uses.measure_in(old) else None
        if about:
            return uses.measured(uses.measure_in(old), about.st_size, about.st_mtime_ns)
        return self._present.state(kind, path)

    def _holds(self, kind: str, name: str, state: bytes, old_folder: str) -> bool:
        if self._tell_outer_task:
            self._tell_outer_task(kind, name, state)
        if kind not in _CHANGES:
            return True
        path = _where(kind, name, old_folder)
        if name in self.shared and kind in _PATHS:
            if kind != uses.OUTPUT:
                return True
            state = uses.PRESENT
        if kind == uses.FOLDER:
            return self._has_same_names(path, state) or self.is_ignored(name)
        return self._present.holds(kind, path, state) or self._is_excused(kind, name, path, state)

    def _is_excused(self, kind: str, name: str, path: str, state: bytes) -> bool:
        if kind == uses.PACKAGE:  # It may be given by the name under which it is installed.
            installed_as = [each.rpartition("-")[0] for each in state.decode().split()]
            return any(
                map(
                    self.is_ignored, [name, *installed_as, *(each.replace("_", "-") for each in installed_as)]
                )
            )
        if kind == uses.FILE and state == uses.ABSENT:  # Another of this map's tasks may have made it since.
            folder, last = os.path.split(os.path.abspath(path))
            if uses.name_digest(last) in self._own_names.get(folder, ()):
                return True
        is_scratch = kind == uses.FILE and self._present.places.is_scratch(os.path.abspath(path))
        return self.is_ignored(name) or (is_scratch and not os.path.exists(path))

    def _has_same_names(self, path: str, state: bytes) -> bool:
        now = self._present.state(uses.FOLDER, path)
        if now == state:
            return True
        if uses.ABSENT in (now, state):
            return os.path.abspath(path) in self._own_names
        differing = uses.listed_names(now) ^ uses.listed_names(state)
        differing -= self._own_names.get(os.path.abspath(path), set())
        if differing and self._patterns:
            ignored = [name for name in os.listdir(path) if self.is_ignored(os.path.join(path, name))]
            differing -= set(map(uses.name_digest, ignored))
        return not differing

    @functools.cached_property
    def _own_names(self) -> dict[str, set[bytes]]:
        """For each folder, what this map itself has put there."""
        names: dict[str, set[bytes]] = {}
        for output in (name for kind, name, _ in self._all_uses() if kind in (uses.OUTPUT, uses.BYPRODUCT)):
            folder, name = os.path.split(os.path.abspath(output))
            while name:
                is_known = folder in names
                names.setdefault(folder, set()).add(uses.name_digest(name))
                folder, name = ("", "") if is_known else os.path.split(folder)
        return names


def _where(kind: str, name: str, old_folder: str) -> str:
    """From another working folder, a task may open a file of the same name there, or the very same file."""
    if old_folder and kind in _PATHS and not os.path.lexists(name):
        return os.path.join(old_folder, name)
    return name
