"""Turns the uses that workers report into what the journal stores. Each distinct set of them is stored once."""

import os
import sys
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from operator import is_, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from ..._base import files
from ..reads import nesting, programs, trailer, uses
from ..reads.naming import PATHLESS
from ..reads.present import Present
from ..reads.uses import Use
from . import details
from .details import Details
from .records import SHARED, USES, note
from .tracking import Tracker

_REPEATED = 16  # The first sets are those of most tasks, so this many are written again at the end.
_SMALL = 1 << 16
_MOST_UNWATCHED = 20
_CODELESS = {*PATHLESS, str}
# A result gets this if the parcel's first result, which had the standing uses, has been lost. It then runs again.
_UNKNOWN: Use = uses.FILE, ".", uses.UNSTEADY

_trailer_of = itemgetter(slice(-trailer.SHORT, None))
_pickle_of = itemgetter(slice(-trailer.SHORT))


class _Set(NamedTuple):
    numbers: list[int]  # It is empty for an empty set, which is not stored.
    is_partial: bool  # Something was not watched.


class Recorder:
    """`made` has the contents of each output that this run's results have so far, reused ones too."""

    def __init__(self, tracker: Tracker, present: Present, made: dict[str, bytes]) -> None:
        self.notes: list[bytes] = []  # These must be written before the results that follow.
        self.partly_watched = 0
        self.unwatched: list[str] = []
        self._tracker = tracker
        self._present = present
        self._made = made
        self._tell_outer_task = nesting.outer_task()
        self._shared: set[str] = set()
        self._guessed: dict[str, bytes] = {}
        self._shared_scratch: set[str] = set()  # the folders in which another node has read our very files
        self._count = 0
        self._first_sets: list[bytes] = []
        self._sets: dict[bytes, _Set] = {}  # by the digest of what the worker sent
        self._by_short_trailer: dict[bytes, bytes] = {}
        self._partial_trailers: set[bytes] = set()

    def split(
        self, items: list[Any], payloads: list[bytes], from_afar: bool
    ) -> tuple[Sequence[bytes], Iterable[bytes]]:
        """The details and the pickle of each result. Only those with a new trailer need a turn of a loop."""
        trailers = list(map(_trailer_of, payloads))
        known: list[Any] = [None] * len(payloads)
        if set(map(type, items)) <= _CODELESS:
            known = list(map(self._by_short_trailer.get, trailers))
            if self._partial_trailers:
                self.partly_watched += sum(map(self._partial_trailers.__contains__, trailers))
        pickles = list(map(_pickle_of, payloads))
        for at in list(compress(count(), map(is_, known, repeat(None)))):
            known[at], pickles[at] = self._split(items[at], payloads[at], from_afar)
        return known, pickles

    def _split(self, item: Any, payload: bytes, from_afar: bool) -> tuple[bytes, bytes]:
        pickled, found = trailer.split(payload)
        if not found:
            return b"", pickled
        if found.standing is not None:
            self._note_standing(found.standing, from_afar)
        packed = list(found.shared)
        item_code = {} if type(item) in _CODELESS else self._tracker.item_code(item)
        if item_code:
            packed.append(
                trailer.pack_set([(uses.ITEM_CODE, name, each.encode()) for name, each in item_code.items()])
            )
        sets = [self._sets.get(found.standing_digest) or self._set(trailer.pack_set([_UNKNOWN]), False)]
        sets += [self._set(each, from_afar) for each in packed]
        self.partly_watched += any(each.is_partial for each in sets)
        numbers = [number for each in sets for number in each.numbers]
        return Details(numbers, self._checked(found.own, from_afar)).pack(), pickled

    def _note_standing(self, packed: bytes, from_afar: bool) -> None:
        short = trailer.short(packed)
        if short not in self._by_short_trailer:
            standing = self._set(packed, from_afar)
            self._by_short_trailer[short] = Details(standing.numbers, []).pack()
            if standing.is_partial:
                self._partial_trailers.add(short)

    def _set(self, packed: bytes, from_afar: bool) -> _Set:
        digest = trailer.digest(packed)
        if digest not in self._sets:
            found = trailer.unpack_set(packed)
            unwatched = [name for kind, name, _ in found if kind == uses.UNWATCHED]
            if unwatched:
                self.unwatched = list(dict.fromkeys([*self.unwatched, *unwatched]))[:_MOST_UNWATCHED]
                found += self._likely_inputs()
            self._sets[digest] = _Set(self._store(self._checked(found, from_afar)), bool(unwatched))
        return self._sets[digest]

    def _likely_inputs(self) -> list[Use]:
        places = self._present.places
        paths = [os.path.abspath(path) for path in self._tracker.named_files()]
        found: list[Use] = []
        for path in dict.fromkeys(paths):
            about = uses.stat_of(path)
            if about and places.can_count(path) and not path.endswith((".log", ".lock")):
                kind = uses.SCRIPT if path.endswith(".py") else uses.GUESSED
                found.append((kind, places.short(path), self._present.state(kind, path)))
                named = programs.variables_of(path, about.st_size, about.st_mtime_ns)
                found += [(uses.VARIABLE, name, b"") for name in named]
        return found

    def _store(self, found: list[Use]) -> list[int]:
        if not found:
            return []
        self._count += 1
        body = bytes([USES]) + details.pack_set(self._count, found)
        self.notes.append(body)
        if self._count <= _REPEATED and len(body) < _SMALL:
            self._first_sets.append(body)
        return [self._count]

    def accept(self, sets: list[list[Use]], own: list[Use]) -> bytes:
        """The details for an earlier result, whose uses have been brought up to date."""
        numbers = []
        for each in sets:
            digest = b"accepted" + trailer.digest(trailer.pack_set(each))
            if digest not in self._sets:
                self._sets[digest] = _Set(self._store(each), False)
            numbers += self._sets[digest].numbers
        return Details(numbers, own).pack()

    def _checked(self, found: list[Use], from_afar: bool) -> list[Use]:
        """As a later caller will see them. Variables and packages get their states here."""
        kept = []
        for kind, name, state in found:
            if kind in (uses.VARIABLE, uses.PACKAGE):
                state = self._present.state(kind, name)
            elif (from_afar and not self._can_see(kind, name, state)) or self._is_fingerprinted(kind, name):
                continue
            elif kind == uses.OUTPUT and state != uses.PRESENT:
                self._note_writer(self._made, name, state)
            elif kind == uses.GUESSED:
                self._note_writer(self._guessed, name, state)
            if self._tell_outer_task:
                self._tell_outer_task(kind, name, state)
            kept.append((uses.AS_RECORDED.get(kind, kind), name, state))
        return kept

    def _can_see(self, kind: str, name: str, state: bytes) -> bool:
        """Another node may have its own programs, and its own files under the same names."""
        if kind == uses.PROGRAM:
            return self._present.holds(kind, name, state)
        if kind in (uses.UNWATCHED, uses.BYPRODUCT):
            return True
        path = os.path.join(self._present.folder, name)
        if state == uses.ABSENT:
            return not os.path.isabs(name) or not os.path.exists(path)
        if self._present.places.is_scratch(path):
            return self._can_see_scratch(kind, path, state)
        return not os.path.isabs(name) or os.path.exists(path) or files.exists(Path(path))

    def _can_see_scratch(self, kind: str, path: str, state: bytes) -> bool:
        """Scratch may be shared too. A file that differs here is then no other file, but has just been edited."""
        folder = os.path.dirname(path)
        if kind == uses.FILE:
            if folder not in self._shared_scratch and uses.is_the_same_file(path, state):
                self._shared_scratch.add(folder)
            if state == uses.UNSTEADY or folder in self._shared_scratch:
                return os.path.exists(path)
        return self._present.holds(kind, path, state)

    def _is_fingerprinted(self, kind: str, name: str) -> bool:
        """The fingerprint knows which parts of the caller's own modules count. A pool's children run the script too."""
        if kind not in (uses.IMPORTED, uses.SCRIPT):
            return False
        modules = list(sys.modules.values()) if kind == uses.IMPORTED else [sys.modules["__main__"]]
        namespaces = [vars(module) for module in modules if type(module) is type(sys)]
        return os.path.join(self._present.folder, name) in {each.get("__file__") for each in namespaces}

    def _note_writer(self, known: dict[str, bytes], name: str, state: bytes) -> None:
        """A file that tasks leave in different states is one that they share, such as a database or a tally."""
        contents = uses.contents(state)
        if known.setdefault(name, contents) != contents and name not in self._shared:
            self._shared.add(name)
            self.notes.append(note(SHARED, {"files": [name]}))

    def last_notes(self) -> list[bytes]:
        for name in list(self._guessed):
            self._note_writer(self._guessed, name, self._present.state(uses.FILE, name))
        return self._first_sets
