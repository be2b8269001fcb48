"""In a worker: notes what a work's `setup` and each of its tasks use, and puts that behind each result."""

import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..._base import exit_hooks
from ..._base.debug import swallow
from . import events, packages, retention, trailer, uses, variables
from .events import AuditedEvents, Event, NativeEvents
from .findings import Findings, guessed
from .naming import PATHLESS, Owner, paths_in
from .openers import Openers
from .places import Places, describes_the_place
from .uses import Use

_MOST_KEPT = 1000  # Tasks that keep more files than this are collecting, and not caching.
_MOST_REMEMBERED = 100_000
_NO_COMPILER = "native code and child programs, for want of a C compiler"
_TOO_MUCH_KEPT = "files that tasks keep in memory"

_kept_in_modules: set[Use] = set()  # These count for an executor's later maps too.


@functools.cache
def source(preload: str | None) -> NativeEvents | AuditedEvents:
    """A worker has one, which all its works share."""
    variables.record()
    if preload:
        with swallow(OSError, AttributeError, ImportError):
            native = NativeEvents(preload)
            native.switch(False)
            return native
    return AuditedEvents()


def keeps_an_old_file() -> bool:
    """Whether a file has changed since this worker read it, for something that outlasts a map."""
    return not all(
        uses.is_unchanged(name, state) for kind, name, state in _kept_in_modules if kind == uses.FILE
    )


class Switch:
    """An executor's works take turns in a worker, and only some are watched.

    What the others leave behind `functools.cache` is dropped, since nobody has seen what they read for it.
    """

    def __init__(self, source: NativeEvents | AuditedEvents) -> None:
        self.source = source
        self._is_on = False
        self._misses: dict[Any, int] = {}

    def turn(self, on: bool) -> None:
        if on == self._is_on:
            return
        self._is_on = on
        self.source.switch(on)
        misses = {cached: cached.cache_info().misses for cached in retention.cached_functions()}
        for cached, count in misses.items():
            if on and count != self._misses.get(cached, 0):
                cached.cache_clear()
        self._misses = misses


class Watcher:
    """Make it before the work is loaded.

    A function may have the methods `named_inputs`, `named_outputs` and `likely_inputs`, as a shell command has.
    They take an item, and give paths. The last is asked only if a part of the task could not be watched. It may also
    have `named_variables`.
    """

    def __init__(self, source: NativeEvents | AuditedEvents) -> None:
        self._source = source
        self._pending = source.pending
        self._places = Places(os.getcwd())
        self._standing: dict[tuple[str, str], bytes] = {}  # These count for every task from now on.
        self._kept = 0
        self._packed = b""
        self._short = b""
        self._must_spell = True
        self._is_first_task = True
        self._module_count = 0
        self._of_libraries: set[str] = set()  # These variables have been dealt with.
        self._named_inputs: Callable[[Any], Iterable[str]] = paths_in
        self._pathless = PATHLESS  # Items of these types name no file.
        self._unfinished_saves = exit_hooks.pending()
        self._process = os.getpid()
        self._began = time.time_ns()  # No event that is still to be looked at is older.
        self._listings: dict[str, bytes] = {}
        self._met: set[Use] = set()
        self._fn: Any = None
        self._outline: list[Any] = []
        self._modules_outline: list[Any] = []
        self._openers = Openers(self._places)
        self._checks = source.notes_checks
        self._checks.value = 0
        self._counts_checks = 1
        source.before_open = None
        source.clear()

    def note_import(self) -> None:
        """What modules have read from variables is in their values by now, where the fingerprint sees it."""
        variables.read.clear()
        self._checks.value = 1

    def note_setup(self, fn: Callable[..., Any]) -> None:
        self._checks.value = 0
        findings = self._findings(with_libraries=True)
        findings.settle([], True)
        unwatched = findings.unwatched if self._source.sees_all else {_NO_COMPILER}
        self._stand([(uses.UNWATCHED, name, b"") for name in unwatched])
        self._stand([*findings.lasting, *findings.of_worker, *findings.of_children, *_variables_read()])
        self._stand([(uses.VARIABLE, name, b"") for name in getattr(fn, "named_variables", ())])
        self._fn = fn
        if hasattr(fn, "named_inputs"):
            self._named_inputs = fn.named_inputs
            self._pathless = set()
        # In a command's worker, only nodewise itself opens and looks for files.
        if hasattr(fn, "likely_inputs"):
            self._counts_checks = 0
        self._outline = retention.outline(fn)
        self._openers.lasting = set(self._outline)
        self._modules_outline = retention.outline_of_modules()
        self._stand(sorted(_kept_in_modules))
        self._source.clear()

    def pass_on(self) -> None:
        """After an executor's own `setup`, which serves all its maps."""
        _kept_in_modules.update((*what, state) for what, state in self._standing.items())

    def begin_parcel(self) -> None:
        self._began = time.time_ns()
        self._must_spell = True
        self._source.before_open = self._before_open if self._counts_checks else None

    def _before_open(self, path: Any, mode: Any, flags: int) -> None:
        if self._checks.value:  # A task is running.
            self._openers.before_open(path, mode, flags)

    def note_failure(self) -> None:
        """After a task has raised. The worker has then read its own log, which is no use of the next task's."""
        self._source.clear()

    def run(self, item: Any) -> tuple[Any, bytes]:
        """The result, and its trailer. Every task comes through here, so one that has used nothing leaves quickly."""
        named = () if type(item) in self._pathless else _stamped(self._named_inputs(item))
        self._checks.value = self._counts_checks
        try:
            result = self._fn(item)
            self._checks.value = 0
            if self._unfinished_saves:
                _finish_saves()
        except BaseException:
            self._look([], [], [])  # What it has loaded for good still counts for the next tasks.
            raise
        if (
            named
            or self._pending[1]
            or self._is_first_task
            or variables.read
            or len(variables.by_libraries) != len(self._of_libraries)
            or len(sys.modules) != self._module_count
        ):
            return result, self._look([item], [list(named)], [result])[0]
        if type(result) not in PATHLESS and any(self._named_outputs(item, result)):
            return result, self._look([item], [[]], [result])[0]
        return result, self._trailers([item], [set()], [])[0] if self._must_spell else self._short

    def run_batch(self, items: list[Any], call: Callable[[], list[Any]]) -> tuple[list[Any], list[bytes]]:
        items = items[:]  # The function may change its list.
        named = [[] if type(item) in self._pathless else _stamped(self._named_inputs(item)) for item in items]
        self._checks.value = self._counts_checks
        try:
            results = call()
            self._checks.value = 0
            if self._unfinished_saves:
                _finish_saves()
        except BaseException:
            self._look([], [], [])
            raise
        return results, self._look(items, named, results)

    def _look(self, items: list[Any], named: list[list[Event]], results: list[Any]) -> list[bytes]:
        """The trailers. `named` has the files that each item names, as they were before the task."""
        self._checks.value = 0
        if os.getpid() != self._process:  # The task has forked, and its child has come back here.
            return [b""] * len(items)
        findings = self._findings(with_libraries=self._is_first_task)
        self._is_first_task = False
        is_fully_watched = self._source.sees_all and not findings.unwatched
        findings.optional |= self._openers.optional
        findings.settle([event for each in named for event in each], is_fully_watched)
        in_process = [*findings.of_worker, *_variables_read()]
        short = self._places.short
        inputs = [{short(event.path) for event in each} for each in named]
        all_inputs = set().union(*inputs)
        self._note_kept([use for use in in_process if use[1] not in all_inputs])
        self._note_kept_by_openers(findings.of_worker, all_inputs)
        self._stand(findings.lasting)

        returned = [
            list(map(os.path.abspath, self._named_outputs(*pair)))
            for pair in zip(items, results, strict=True)
        ]
        outputs = findings.outputs(
            [path for each in returned for path in each],
            still_open=_open_files() if findings.written else (),
            trusts_names=not is_fully_watched or hasattr(self._fn, "named_outputs"),
        )
        # A file that is both read and returned is stored once.
        found = list(
            {*in_process, *findings.of_children} - {(uses.FILE, name, state) for _, name, state in outputs}
        )
        if self._source.sees_all:
            found += [(uses.UNWATCHED, name, b"") for name in findings.unwatched]
        found += outputs
        claims = [names.union(map(short, paths)) for names, paths in zip(inputs, returned, strict=True)]
        if not is_fully_watched:
            found += self._guesses(items, found)
        trailers = self._trailers(items, claims, found)
        self._source.clear()  # Our own reading is in the log too.
        return trailers

    def _findings(self, with_libraries: bool) -> Findings:
        has_imported = len(sys.modules) != self._module_count
        if len(self._listings) > _MOST_KEPT:
            self._listings.clear()
        findings = Findings(
            self._source.take(with_libraries or has_imported), self._places, self._listings, self._began
        )
        self._began = time.time_ns()
        if has_imported:
            self._module_count = len(sys.modules)
            findings.lasting += [(uses.PACKAGE, name, b"") for name in packages.imported()]
        if len(variables.by_libraries) != len(self._of_libraries):
            new = variables.by_libraries - self._of_libraries
            self._of_libraries |= new
            findings.lasting += [(uses.VARIABLE, name, b"") for name in variables.that_count(new)]
        return findings

    def _named_outputs(self, item: Any, result: Any) -> Iterable[str]:
        if hasattr(self._fn, "named_outputs"):
            return [*self._fn.named_outputs(item), *paths_in(result)]
        return paths_in(result)

    def _guesses(self, items: list[Any], found: list[Use]) -> list[Use]:
        if not hasattr(self._fn, "likely_inputs"):
            return []
        seen = {name for _, name, _ in found}
        guesses = []
        for event in _stamped(path for item in items for path in self._fn.likely_inputs(item)):
            name = self._places.short(event.path)
            if name not in seen and self._places.can_count(event.path):
                guesses += guessed(event.path, self._places)
        return guesses

    def _note_kept(self, kept: list[Use]) -> None:
        """These stand if the task has stored anything. What a later task reads again is plainly not stored."""
        if self._met.issuperset(kept):
            return
        before = self._outline
        self._outline = retention.outline(self._fn)
        if self._outline == before:
            return
        self._openers.lasting = set(self._outline)
        if not self._keep(kept):
            return
        before = self._modules_outline
        self._modules_outline = retention.outline_of_modules()
        if self._modules_outline != before:
            _kept_in_modules.update(kept)

    def _note_kept_by_openers(self, read: list[Use], inputs: set[str]) -> None:
        """What native code has read counts along, as a model's weights do with its settings."""
        opened, paths = self._openers.take()
        if paths:
            passed_over = inputs.union(map(self._places.short, opened - paths))
            kept = [use for use in read if use[1] not in passed_over]
            if self._keep(kept):
                _kept_in_modules.update(kept)

    def _keep(self, kept: list[Use]) -> bool:
        self._kept += sum(use[:2] not in self._standing for use in kept)
        fits = self._kept <= _MOST_KEPT
        self._stand(kept if fits else [(uses.UNWATCHED, _TOO_MUCH_KEPT, b"")])
        return fits

    def _stand(self, more: list[Use]) -> None:
        is_new = not self._packed
        for kind, name, state in more:
            known = self._standing.get((kind, name))
            if known is None or (kind == uses.FILE and uses.says_more(state, known)):
                self._standing[kind, name] = state
                is_new = True
        if is_new:
            self._packed = trailer.pack_set([(*what, state) for what, state in self._standing.items()])
            self._short = trailer.short(self._packed)
            self._must_spell = True

    def _trailers(self, items: list[Any], claims: list[set[str]], found: list[Use]) -> list[bytes]:
        """In a batch, a file that an item or its result names is that item's alone, and the rest is everyone's."""
        claimed = set().union(*claims)
        owner = Owner(items[0]) if len(items) == 1 and found else None
        own: dict[str, list[Use]] = {}
        familiar: list[Use] = []
        new: list[Use] = []
        for use in found:
            kind, name, _ = use
            is_path = kind in (uses.FILE, uses.FOLDER, uses.GUESSED, uses.OUTPUT, uses.BYPRODUCT)
            if is_path and (name in claimed or (owner and (kind == uses.OUTPUT or owner.owns(name)))):
                own.setdefault(name, []).append(use)
            elif self._standing.get((kind, name)) != use[2]:
                (familiar if use in self._met else new).append(use)
        if len(self._met) < _MOST_REMEMBERED:
            self._met.update(new)
        shared = [trailer.pack_set(each) for each in (familiar, new) if each]
        trailers = []
        for names in claims:
            mine = [use for name in (own if owner else names) for use in own.get(name, ())]
            standing = self._packed if self._must_spell else None
            self._must_spell = False
            if standing or shared or mine:
                trailers.append(trailer.long(trailer.Trailer(self._short[:-1], standing, shared, mine)))
            else:
                trailers.append(self._short)
        return trailers


def _finish_saves() -> None:
    """A checkpoint's files are the task's outputs, and they get their names in the background."""
    exit_hooks.run_before_shutdown()
    gc.collect()  # A cycle would keep the copy of the state, and the claim on its folder.


def _variables_read() -> list[Use]:
    names = [name for name in list(variables.read) if not describes_the_place(name)]
    variables.read.clear()
    return [(uses.VARIABLE, name, b"") for name in names]


def _stamped(paths: Iterable[str]) -> list[Event]:
    return [events.event_now(events.READ, os.path.abspath(path)) for path in paths if os.path.isfile(path)]


def _open_files() -> set[str]:
    """Later tasks may write more to these."""
    paths = set()
    with swallow(OSError):
        for number in os.listdir("/proc/self/fd"):
            with swallow(OSError):
                paths.add(os.readlink(f"/proc/self/fd/{number}"))
    return paths
