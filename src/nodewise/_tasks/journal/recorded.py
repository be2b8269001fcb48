"""Which results of earlier runs still hold."""

import functools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..._base.errors import BadValue
from ..._base.text import label, printable
from ..._lease import owner
from ..reads import uses
from ..reads.present import Present
from ..reads.uses import Use
from . import details, format_1, format_2, records
from .earlier_runs import EarlierRun, EarlierRuns, uses_in
from .judging import Judge, Rules
from .keys import function_name
from .records import (
    KEY_SIZE,
    Place,
)
from .staleness import Change, Changes, Doubt, Fingerprint, Objection, differences
from .tracking import Tracker


class Accepted(NamedTuple):
    """A stale result that is to be recorded as current, with its uses as they are now."""

    key: bytes  # Its alias follows, if it has one.
    seconds: float
    sets: list[list[Use]]
    own: list[Use]
    place: Place


class Recorded:
    def __init__(
        self, folder: Path, paths: list[Path], tracker: Tracker, on_change: str | None, rules: Rules
    ) -> None:
        self.changes = Changes(folder, on_change, tracker.spelling)
        self.reader = records.JournalReader(folder)
        self.present = Present()
        # These are the contents of the outputs of the results that are reused.
        self.made: dict[str, bytes] = {}
        self.accepted: deque[Accepted] = deque()  # The journal takes them from here.
        self._redo = rules.redo
        self._own_since = rules.own_since
        self._has_version = rules.has_version
        self._judge = Judge(self.present, rules, self._all_uses)
        self._folder = folder
        self._tracker = tracker
        self._on_change = on_change
        earlier = EarlierRuns(folder, paths, self.present.folder)
        self.places = earlier.places
        self.listed = earlier.listed
        self.grown = earlier.grown
        self._older = earlier.older
        self._aliases = earlier.aliases
        self._runs = earlier.runs
        self._judge.shared.update(earlier.shared)
        self._compare()

    def _compare(self) -> None:
        """Judge each run's code, newest first."""
        name = function_name(self._tracker.fn)
        me = owner.attempt()
        for number, run in self._runs.items():
            is_of_this_start = self._own_since is not None and number >= self._own_since
            run.is_own = is_of_this_start or owner.was_requeued(run.header.get("owner") or {}, me)
        attempts = [run for run in self._runs.values() if run.is_own]
        fingerprint = None
        overtaken_by = 0
        for number, run in reversed(self._runs.items()):
            if run.results and run.header["function"].get("name") != name:
                raise self._refusal(f"{run.header['function'].get('name')}, not of {name}")
            # Format 1 has no fingerprint. Its results count as those of the first run that reused them.
            fingerprint = run.fingerprint or fingerprint
            if fingerprint:
                run.objection = self._compare_fingerprint(fingerprint, attempts)
            if not run.objection and run.results and not run.fingerprint:
                run.objection = self._compare_format_1(run.header["function"])
            run.overtaken_by = overtaken_by
            if run.is_stale and not overtaken_by:
                overtaken_by = number

    def _compare_fingerprint(self, theirs: Fingerprint, attempts: list[EarlierRun]) -> Objection | None:
        """What held for one of this job's earlier `attempts` still does, if only values are new at each start."""
        parts, files = self._tracker.fingerprint
        changed = differences(theirs, Fingerprint(parts, files | self._tracker.released_files(theirs.files)))
        if not changed:
            return None
        renewed = None if self._on_change else self._tracker.renewed
        for attempt in attempts:
            has_held = attempt.fingerprint and not differences(theirs, attempt.fingerprint)
            if has_held and renewed and renewed.explains(changed, attempt.header["function"]):
                return Objection(Doubt.ATTEMPT, changed)
        return Objection(Change.CODE, changed)

    def _compare_format_1(self, theirs: dict[str, Any]) -> Objection | None:
        ours = format_1.identify(self._tracker.fn, self._tracker.setup)
        name = ours["name"]
        if theirs.get("arguments") != ours["arguments"]:
            if not self._on_change:
                raise self._refusal(f"{name} with other arguments")
            return Objection(Change.CODE, [f"the arguments of {name}"])
        if theirs.get("source") != ours["source"]:
            if self._on_change in ("rerun", "error"):
                return Objection(Change.CODE, [f"the source of {name}"])
            return Objection(Doubt.RELEASED, [name])
        if ours["opaque"]:
            return Objection(Doubt.OPAQUE, [f"{kind} given to {name}" for kind in ours["opaque"]])
        return None

    def _refusal(self, whose: str) -> BadValue:
        return BadValue(
            printable(
                f"{self._folder} holds the results of {whose}. Resume in another folder, or delete that one."
            )
        )

    @property
    def has_redo(self) -> bool:
        return self._redo is not None

    def sound_runs(self) -> list[int]:
        """Those against whose code nothing stands."""
        return [number for number, run in self._runs.items() if run.header and not run.is_stale]

    def find_all(self, items: list[Any], keys: list[bytes]) -> list[Place | None]:
        """`find` for each item. There may be millions, so none is looked at if nothing can stand against any."""
        runs = [run for run in self._runs.values() if run.results]
        if not self._redo and all(map(self._is_sound, runs)) and max(map(len, keys), default=0) == KEY_SIZE:
            return list(map(self.places.get, keys))
        return list(map(self.find, items, keys))

    def _is_sound(self, run: EarlierRun) -> bool:
        """Whether all its results hold, whatever their items."""
        if not run.is_plain or run.objection:
            return False
        has_item_code = any(kind == uses.ITEM_CODE for found in run.sets.values() for kind, _, _ in found)
        return not has_item_code and not any(self._verdict(run, number) for number in run.sets)

    def find(self, item: Any, key: bytes) -> Place | None:
        """The result to reuse for this item, if any. What stands against one is added to `changes`.

        After its own 16 bytes, `key` may have an alias: the key that `key=` alone gives.
        """
        own_key, alias = key[:KEY_SIZE], key[KEY_SIZE:]
        newest = self.places.get(own_key)
        by_alias = newest is None
        newest = newest or self._aliases.get(alias) or self.places.get(alias)
        if newest is None:
            return None
        # What an earlier attempt of this job has run is not run again, or the job might never finish.
        if self._redo and self._redo(item) and not self._runs[records.run_of(newest)].is_own:
            return None
        return self._choose(item, key, [newest, *self._older.get(own_key, ())], by_alias)

    def _choose(self, item: Any, key: bytes, places: list[Place], by_alias: bool) -> Place | None:
        """The newest of these results that is not stale. If all are, `on_change` decides about the newest."""
        newest = places[0]
        stale = []
        for place in places:
            seconds, recorded = self.reader.details(place)
            objections = self._objections(item, place, recorded, place == newest, by_alias)
            changes = [each for each in objections if isinstance(each.kind, Change)]
            if not changes:
                if objections:
                    self.changes.add(objections, seconds)
                return self._result_at(place)
            stale.append((changes, seconds, recorded))
        changes, seconds, recorded = stale[0]
        wanted = self._tracker.must_make(item)
        is_lost = any(kind is Change.OUTPUT for kind, _ in changes) and wanted and not os.path.lexists(wanted)
        if is_lost and (self.changes.keeps or all(kind is Change.OUTPUT for kind, _ in changes)):
            self.changes.add([Objection(Doubt.REMADE, [str(wanted)])], 0)
            return None
        self.changes.add(changes, seconds)
        if self._on_change == "accept":
            self._accept(item, key, newest, seconds, recorded)
        return self._result_at(newest) if self.changes.keeps else None

    def _result_at(self, place: Place) -> Place:
        return self.reader.original(place) if place in self._runs[records.run_of(place)].accepted else place

    def find_next(self, item: Any, key: bytes) -> Place | None:
        """`find`, in a stream. `on_change` must decide without knowing the items to come."""
        found = self.changes.found
        place = self.find(item, key)
        if self.changes.found > found:
            ahead = self._stale_by_code if self.changes.has(Change.CODE) else (0, 0.0)
            self.changes.decide(so_far=True, ahead=ahead)
        return place

    def _objections(
        self, item: Any, place: Place, recorded: bytes | None, is_newest: bool, by_alias: bool
    ) -> list[Objection]:
        """All that stands against the result at this place, which has these details."""
        run = self._runs[records.run_of(place)]
        found = [run.objection] if run.objection else []
        if recorded is None:  # Format 1 knows nothing of files.
            return found
        if run.was_watched:
            sets, own = details.unpack(recorded)
            for number in sets:
                found += self._verdict(run, number)
                found += self._edited_item_code(item, run.sets.get(number, []))
            found += self._judge.of_own(item, own, run.old_folder)
            has_moved = by_alias and _has_moved(item, own)
            if not found:
                self.made.update(
                    (name, uses.contents(state)) for kind, name, state in own if kind == uses.OUTPUT
                )
        else:
            read, made = format_2.files_in(recorded)
            of_files = format_2.objections(recorded, bool(run.overtaken_by) or not is_newest)
            found += [each for each in of_files if not any(map(self._judge.is_ignored, each.names))]
            has_moved = by_alias and _has_moved_unwatched(item, read)
            if not found and not is_newest and not made and run.overtaken_by:
                found.append(Objection(Doubt.REVERTED, [f"run {run.overtaken_by}"]))
        if has_moved:
            return [each for each in found if each.kind is not Doubt.NO_INPUT]
        if by_alias:
            found.append(Objection(Doubt.ATTEMPT if run.is_own else Change.ITEM, [label(item)]))
        return found

    def _verdict(self, run: EarlierRun, number: int) -> list[Objection]:
        """What stands against one of the run's sets of uses."""
        if number not in run.sets:
            return [Objection(Change.DAMAGED, ["the list of what the task used"])]
        if number not in run.verdicts:
            found = self._judge.of_set(run.sets[number], run.old_folder)
            # A batch script may give a variable a new value at each start. After an edit, that may be the cause.
            renewed = self._tracker.renewed
            is_edited = renewed and not renewed.explains([], run.header["function"])
            if run.is_own and not self._on_change and not is_edited:
                found = [
                    each._replace(kind=Doubt.ATTEMPT) if each.kind is Change.VARIABLE else each
                    for each in found
                ]
            run.verdicts[number] = found
        return run.verdicts[number]

    def _edited_item_code(self, item: Any, found: list[Use]) -> list[Objection]:
        """An item's code has a set to itself."""
        if self._has_version or not found or found[0][0] != uses.ITEM_CODE:
            return []
        now = self._tracker.item_code(item)
        edited = [name for _, name, state in found if name in now and now[name].encode() != state]
        return [Objection(Change.CODE, edited)] if edited else []

    def _accept(self, item: Any, key: bytes, place: Place, seconds: float, recorded: bytes | None) -> None:
        run = self._runs[records.run_of(place)]
        sets = []
        if run.was_watched:
            numbers, own = details.unpack(recorded or b"")
            found = [run.sets[number] for number in numbers if number in run.sets]
            sets = [
                self._judge.renewed(each, run.old_folder) for each in found if each[0][0] != uses.ITEM_CODE
            ]
        else:
            read, made = format_2.files_in(recorded or b"")
            own = [(uses.FILE, path, uses.UNSTEADY) for path in read]
            own += [(uses.OUTPUT, path, uses.UNSTEADY) for path in made]
        sets.append(
            [(uses.ITEM_CODE, name, each.encode()) for name, each in self._tracker.item_code(item).items()]
        )
        own = self._judge.renewed(own, run.old_folder)
        self.accepted.append(Accepted(key, seconds, sets, own, self._result_at(place)))

    def _all_uses(self) -> Iterator[Use]:
        # The resume folder is the map's own work too.
        yield uses.BYPRODUCT, str(records.path_of(self._folder, 0)), b""
        for number in self._runs:
            yield from uses_in(records.path_of(self._folder, number))

    @functools.cached_property
    def _stale_by_code(self) -> tuple[int, float]:
        """How many keys have only results of other code, and the seconds that those took."""
        stale_runs = {number for number, run in self._runs.items() if run.is_stale}
        count = 0
        total_seconds = 0.0
        for key, newest in self.places.items():
            places = [newest, *self._older.get(key, ())]
            if stale_runs.issuperset(map(records.run_of, places)):
                seconds, _ = self.reader.details(newest)
                count += 1
                total_seconds += seconds
        return count, total_seconds


def _has_moved(item: Any, own: list[Use]) -> bool:
    """Whether the item is the recorded file under another path."""
    read = [(name, state) for kind, name, state in own if kind == uses.FILE]
    return len(read) == 1 and _took_the_place_of(item, read[0][0]) and uses.is_unchanged(item, read[0][1])


def _has_moved_unwatched(item: Any, read: format_2.Stamps) -> bool:
    if len(read) != 1 or not _took_the_place_of(item, next(iter(read))):
        return False
    return list(format_2.stamps([item]).values()) == list(read.values())


def _took_the_place_of(item: Any, old: str) -> bool:
    if not isinstance(item, str | os.PathLike) or not os.path.isfile(item):
        return False
    return not os.path.exists(old) or os.path.samefile(old, item)
