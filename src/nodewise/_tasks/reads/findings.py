"""Turns the events of one task into its uses. This runs when the task has ended."""

import functools
import importlib.util
import os
import re
import shutil
import stat
from collections.abc import Iterable

from ..._base.debug import swallow
from . import events, programs, uses, variables
from .events import Event
from .naming import words_in
from .packages import package_of
from .places import Places, is_bystander, may_shape_results
from .uses import ABSENT, PRESENT, UNSTEADY, Use

_INTERPRETER = re.compile(r"python[0-9.]*t?")
_CLOCK_TICK = 20_000_000  # A file's times lag by up to half as many nanoseconds.
_CHECKS = {events.FOUND, events.ASKED, events.SIZED, events.TIMED, events.MISSED}

_which = functools.cache(shutil.which)
_named_in = functools.lru_cache(64)(variables.named_in)


class Findings:
    """`listings` has the state in which this worker first saw each folder, so that a growing one is stored once.

    `began` is a time before the task's start, in nanoseconds.
    """

    def __init__(
        self, found: Iterable[Event], places: Places, listings: dict[str, bytes], began: int
    ) -> None:
        # These are loaded for good, so they count for the worker's later tasks too.
        self.lasting: list[Use] = []
        self.of_children: list[Use] = []
        self.of_worker: list[Use] = []
        self.unwatched: set[str] = set()
        self.written: set[str] = set()
        self._places = places
        self._listings = listings
        self._began = began
        self._read: dict[str, Event] = {}
        self._checked: dict[str, Event] = {}
        self.optional: set[str] = set()  # The task was ready for these to be missing.
        self._measured: dict[str, Event] = {}
        self._starts: list[Event] = []
        self._appended: set[str] = set()
        self._renamed = ""
        for event in found:
            self._add(event)

    def _add(self, event: Event) -> None:
        kind = event.kind
        if kind == events.INLINE_CODE:
            self._add_variables(_named_in(event.path))
        elif kind == events.ELSEWHERE:
            self.unwatched.add(event.path)
        elif kind == events.PACKAGE:
            self.of_children.append((uses.PACKAGE, event.path, b""))
        elif kind in _CHECKS:
            self._add_check(_normal(event.path), event)
        elif kind == events.ARGUMENTS:
            self._starts.append(event)
        elif kind == events.VARIABLE and event.is_own:
            variables.by_libraries.add(event.path)
        elif kind == events.VARIABLE:
            self._add_variables(filter(may_shape_results, [event.path]))
        elif kind == events.PROGRAM_ON_PATH:
            path = _which(event.path)
            if path:
                self._add_program(events.event_now(events.PROGRAM, _normal(os.path.abspath(path))))
        else:
            self._add_file(event._replace(path=_normal(event.path)))

    def _add_check(self, path: str, event: Event) -> None:
        self._checked[path] = event  # The last counts, as after waiting for a file.
        if event.kind == events.ASKED:
            self.optional.add(path)
        elif event.kind in (events.SIZED, events.TIMED):
            earlier = self._measured.get(path, event)
            self._measured[path] = (
                event._replace(kind=events.TIMED) if earlier.kind == events.TIMED else event
            )

    def _add_file(self, event: Event) -> None:
        kind, _, _, _, path = event
        if kind == events.PROGRAM:
            self._add_program(event)
        elif kind == events.TOUCH and path in self._read:  # The task itself has renewed its input's time.
            self._measured.pop(path, None)
            self._read[path] = events.event_now(self._read[path].kind, path)._replace(is_own=event.is_own)
        elif kind in (events.WRITE, events.TOUCH):
            self.written.add(path)
        elif kind == events.APPEND:
            self._appended.add(path)
        elif kind == events.RENAMED_FROM:
            self._renamed = path
        elif kind == events.RENAMED_TO:
            inside = (
                [each for each in self.written if each.startswith(f"{self._renamed}/")]
                if os.path.isdir(path)
                else []
            )
            self.written.update([path, *(path + each.removeprefix(self._renamed) for each in inside)])
        elif "-packages/" in path and not os.path.basename(path).endswith("-packages"):
            package = package_of(path)
            if package and not event.is_own:
                self.of_children.append((uses.PACKAGE, package, b""))
        else:
            self._add_read(event)

    def _add_read(self, event: Event) -> None:
        if event.kind == events.MODULE and "/__pycache__/" in event.path:
            with swallow(ValueError):
                source = events.event_now(event.kind, importlib.util.source_from_cache(event.path))
                event = source._replace(is_own=event.is_own)
        first = self._read.setdefault(event.path, event)
        if event.kind == events.UPDATE or (event.kind == events.READ and first.kind == events.MODULE):
            self._read[event.path] = first._replace(kind=event.kind)

    def _add_program(self, event: Event) -> None:
        path = event.path
        name = os.path.basename(path)
        if not programs.can_be_watched(path):
            self.unwatched.add(name)
        if _INTERPRETER.fullmatch(name):
            return  # Its packages count, and its version does not.
        if _which(name) == path:
            self.of_children.append((uses.PROGRAM, name, program_state(path, self._places)))
            if not self._places.is_system(path):
                self._add_variables(programs.variables_of(path, event.size, event.time))
        else:
            self._read.setdefault(path, event._replace(kind=events.READ, is_own=False))

    def _add_variables(self, names: Iterable[str]) -> None:
        self.of_children += [(uses.VARIABLE, name, b"") for name in names]

    def settle(self, named: Iterable[Event], is_fully_watched: bool) -> None:
        """Look at what was read. `named` has the files that the item names, as they were before the task."""
        for event in named:
            if event.path not in self._read and not is_fully_watched:  # It may have been written unseen.
                event = event._replace(kind=events.UPDATE)
            self._read.setdefault(event.path, event)
        named_paths = {event.path for event in named}
        for start in self._starts if self.unwatched else ():
            self._settle_arguments(start)
        folders = tuple(f"{path}/" for path in self.written if os.path.isdir(path))
        for path, event in self._read.items():
            is_made_here = path in self.written or path in self._appended or path.startswith(folders)
            if not is_made_here and (path in named_paths or self._places.can_count(path)):
                self._settle_read(event)
        self.optional -= named_paths
        for path in (self._checked.keys() | self.optional) - self.written - self._appended:
            if not path.startswith(folders) and self._places.may_be_optional(path):
                self._settle_check(path, is_fully_watched)

    def _settle_arguments(self, start: Event) -> None:
        """The files that a program which was not watched was given. One that has changed since is its output."""
        folder, program, *arguments = start.path.split(events.SEPARATOR)
        words = {word for each in arguments for word in words_in(each)} if program in self.unwatched else ()
        for path in {_normal(os.path.join(folder, word)) for word in words} - self._read.keys():
            is_new = path not in self.written and path not in self._appended
            about = uses.stat_of(path) if is_new and self._places.can_count(path) else None
            if about and stat.S_ISREG(about.st_mode):
                if about.st_ctime_ns >= start.time:
                    self.written.add(path)
                else:
                    self.of_children += guessed(path, self._places)

    def _settle_check(self, path: str, is_fully_watched: bool) -> None:
        """The task has asked whether this exists, or for its size or time."""
        event = self._checked.get(path) or self._read.get(path)
        if not event:
            return
        states = []
        if event.kind != events.MISSED:
            states = self._states_of_found(path)
        elif path not in self._read and (
            not os.path.exists(path) or (is_fully_watched and os.path.isfile(path))
        ):
            states = [ABSENT]  # Otherwise the task has made it unseen.
        found = self.of_worker if event.is_own else self.of_children
        found += [(uses.FILE, self._places.short(path), state) for state in states]

    def _states_of_found(self, path: str) -> list[bytes]:
        """What the task has learnt of a file, beyond what it has read in it or in the listing of its folder."""
        read, measure = self._read.get(path), self._measured.get(path)
        states = []
        if measure and measure.kind == events.TIMED:
            states.append(uses.measured(uses.TIMED, measure.size, measure.time))
        elif measure and not read:
            states.append(uses.measured(uses.SIZED, measure.size, 0))
        if read:
            must_exist = path in self.optional and read.size >= 0
        else:
            folder = self._read.get(os.path.dirname(path))
            is_listed = folder and folder.kind == events.LIST and not is_bystander(os.path.basename(path))
            must_exist = path in self.optional if measure and not is_listed else not is_listed
        if must_exist:
            states.append(PRESENT)
        return states if states and os.path.isfile(path) else []  # The task may have removed it.

    def _settle_read(self, event: Event) -> None:
        path = event.path
        about = uses.stat_of(path)
        if about is None and event.size >= 0:
            return  # The task has removed it.
        is_steady = about is None or (about.st_size, about.st_mtime_ns) == (event.size, event.time)
        if event.kind == events.UPDATE and not is_steady:
            self.written.add(path)
            return
        kind = uses.FILE
        if event.kind == events.LIST:
            kind = uses.FOLDER
            state = self._listing(event, is_steady)
        else:
            if event.kind == events.MODULE:
                kind = uses.IMPORTED if event.is_own else uses.SCRIPT
            state = uses.state_of(path, about, kind != uses.FILE) if is_steady else UNSTEADY
            if not event.is_own:
                self._add_variables(programs.variables_of(path, event.size, event.time))
        use = kind, self._places.short(path), state
        if not event.is_own:
            self.of_children.append(use)
        elif event.kind in (events.MODULE, events.SHARED_LIBRARY):
            self.lasting.append(use)
        else:
            self.of_worker.append(use)

    def _listing(self, event: Event, is_steady: bool) -> bytes:
        if event.size < 0:
            return ABSENT
        if event.path not in self._listings:
            names = []
            seen_until = 0 if is_steady else self._seen_until(event)
            with swallow(OSError), os.scandir(event.path) as entries:
                for entry in entries:
                    with swallow(OSError):  # The task has not seen what came after it had looked.
                        if is_steady or not _came_after(entry, seen_until):
                            names.append(entry.name)
            self._listings[event.path] = uses.listing(names)
        return self._listings[event.path]

    def _seen_until(self, listing: Event) -> int:
        """A file of this age was there when a folder was listed, which has changed since.

        The folder's time is that of its newest file's creation, and the file may have been written for long after that.
        So the task's start is the better mark, unless the change shows that the disk's clock is behind ours.
        """
        about = uses.stat_of(listing.path)
        began = self._began - _CLOCK_TICK
        return max(listing.time, began) if about and about.st_mtime_ns >= began else listing.time

    def outputs(self, named: Iterable[str], still_open: Iterable[str], trusts_names: bool) -> list[Use]:
        """`named` has the paths in the result. An untouched one need only exist, unless `trusts_names`."""
        places = self._places
        paths = {path for path in self.written if places.can_count(path) and not places.is_byproduct(path)}
        paths.update(named)
        found = []
        for path in paths:
            about = uses.stat_of(path)
            is_known = path in self.written or (
                path not in self._appended and (trusts_names or path in self._read)
            )
            if about:
                state = uses.state_of(path, about) if is_known and path not in still_open else PRESENT
                found.append((uses.OUTPUT, places.short(path), state))
        if self._listings:
            others = (self.written | self._appended) - paths
            found += [(uses.BYPRODUCT, places.short(path), b"") for path in others if os.path.lexists(path)]
        return found


def guessed(path: str, places: Places) -> list[Use]:
    """The uses of a file that a program which was not watched may have read."""
    about = uses.stat_of(path)
    if not about:
        return []
    is_script = path.endswith(".py")
    state = uses.state_of(path, about, is_script)
    named = programs.variables_of(path, about.st_size, about.st_mtime_ns)
    use = uses.SCRIPT if is_script else uses.GUESSED, places.short(path), state
    return [use, *((uses.VARIABLE, variable, b"") for variable in named)]


def program_state(path: str | None, places: Places) -> bytes:
    """All the system's programs are alike, so that neither an update nor another node is a change."""
    if path is None:
        return ABSENT
    return PRESENT if places.is_system(path) else uses.state_of(path, uses.stat_of(path))


def _came_after(entry: os.DirEntry[str], time: int) -> bool:
    about = entry.stat(follow_symlinks=False)
    return about.st_ctime_ns > time and not stat.S_ISDIR(about.st_mode)


def _normal(path: str) -> str:
    """Links are kept, so that pointing one elsewhere is a change. Only `..` cannot be resolved without them."""
    before, up, after = path.rpartition("/../")
    if up:
        path = os.path.join(os.path.realpath(before + up), after)
    return os.path.normpath(path)
