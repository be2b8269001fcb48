"""The results of earlier runs, and which of them still hold. Only where each lies is kept in memory."""

import functools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._base.errors import BadValue
from ..._base.text import label, printable, warn
from ..._lease import owner
from . import format_1, records
from .keys import function_name
from .records import CHANGED, DAMAGE, HEADER, KEY, KEY_SIZE, RESULT, TASK, Place
from .staleness import Change, Changes, Doubt, Fingerprint, Objection, differences
from .tracking import PATHLESS, Stamps, Tracker, stamps


@dataclass
class _EarlierRun:
    header: dict[str, Any] = field(default_factory=dict)
    rewritten: list[str] = field(default_factory=list)
    results: int = 0
    is_plain: bool = True  # None of its results has an alias, or names a file.
    objection: Objection | None = None  # This is what stands against its code.
    is_own: bool = False  # It is an earlier attempt of this job.
    overtaken_by: int = (
        0  # This is the number of the latest run after it that had other code, if there is one.
    )

    @property
    def fingerprint(self) -> Fingerprint | None:
        if not self.header.get("fingerprint"):
            return None
        parts, files = self.header["fingerprint"]
        return Fingerprint(parts, {name: files[name] for name in files.keys() - self.rewritten})

    @property
    def is_stale(self) -> bool:
        return bool(self.objection and self.objection.kind is Change.CODE)


class Recorded:
    def __init__(self, folder: Path, paths: list[Path], tracker: Tracker, on_change: str | None) -> None:
        self.places: dict[bytes, Place] = {}  # Each key's newest result lies there.
        self.changes = Changes(folder, on_change, tracker.spelling)
        self.reader = records.JournalReader(folder)
        self._folder = folder
        self._tracker = tracker
        self._on_change = on_change
        self._older: dict[bytes, list[Place]] = {}
        self._aliases: dict[bytes, Place] = {}
        self._runs = {records.number(path): self._scan(path) for path in paths}
        self._compare()

    def _scan(self, path: Path) -> _EarlierRun:
        run = _EarlierRun()
        number = records.number(path)
        damage = []
        places: dict[bytes, Place] = {}
        aliases: dict[bytes, Place] = {}
        for kind, offset, body in records.read(path):
            if kind in (TASK, RESULT):
                place = records.place(number, offset)
                places[body[KEY]] = place
                if records.has_extras(body):
                    run.is_plain = False
                    alias = records.alias(body)
                    if alias:
                        aliases[alias] = place
            elif kind == HEADER:
                run.header = records.facts(body)
            elif kind == CHANGED:
                run.rewritten += records.facts(body)["files"]
            elif kind == DAMAGE:
                damage.append(offset)
        if damage:
            warn(
                f"{printable(str(path))} is damaged in {len(damage)} place(s), first at byte {damage[0]}. "
                "The items that were recorded there run again; all others are kept."
            )
        if places and not isinstance(run.header.get("function"), dict):
            warn(
                printable(
                    f"{path} has lost its header, which says whose results it holds. Its items run again."
                )
            )
            return run
        run.results = len(places)
        for key in places.keys() & self.places.keys():
            self._older.setdefault(key, []).insert(0, self.places[key])
        if self.places:
            self.places |= places
        else:
            self.places = places  # A copy of millions of places would double the memory.
        self._aliases |= aliases
        return run

    def _compare(self) -> None:
        """Judge each run's code, newest first."""
        name = function_name(self._tracker.fn)
        me = owner.attempt()
        for run in self._runs.values():
            run.is_own = owner.was_requeued(run.header.get("owner") or {}, me)
        attempts = [run.fingerprint for run in self._runs.values() if run.is_own and run.fingerprint]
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

    def _compare_fingerprint(self, theirs: Fingerprint, attempts: list[Fingerprint]) -> Objection | None:
        """`attempts` has the fingerprints of this job's earlier attempts, whose code is excused."""
        changed = differences(theirs, self._tracker.fingerprint)
        if not changed:
            return None
        is_excused = any(not differences(theirs, attempt) for attempt in attempts)
        return Objection(Doubt.ATTEMPT if is_excused else Change.CODE, changed)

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

    def find(self, item: Any, key: bytes) -> Place | None:
        """The result to reuse for this item, if any. What stands against one is added to `changes`.

        After its own 16 bytes, `key` may have an alias: the key that `key=` alone gives.
        """
        alias = key[KEY_SIZE:]
        key = key[:KEY_SIZE]
        newest = self.places.get(key)
        if newest is not None:
            run = self._runs[records.run_of(newest)]
            if run.is_plain and not run.objection and type(item) in PATHLESS:
                return newest  # The disk is not looked at, since there may be millions.
            return self._choose(item, [newest, *self._older.get(key, ())], by_alias=False)
        newest = self._aliases.get(alias) or self.places.get(alias)
        if newest is None:
            return None
        return self._choose(item, [newest], by_alias=True)

    def _choose(self, item: Any, places: list[Place], by_alias: bool) -> Place | None:
        """The newest of these results that is not stale. If all are, `on_change` decides about the newest."""
        newest = places[0]
        stale = []
        for place in places:
            seconds, details = self.reader.details(place)
            objection = self._judge(
                item, self._runs[records.run_of(place)], details, place == newest, by_alias
            )
            if not objection:
                return place
            if isinstance(objection.kind, Doubt):
                self.changes.add(objection, seconds)
                return place
            stale.append((objection, seconds))
        objection, seconds = stale[0]
        if objection.kind is Change.OUTPUT and self._tracker.remakes_outputs:
            self.changes.add(Objection(Doubt.REMADE, objection.names), 0)
            return None
        self.changes.add(objection, seconds)
        return newest if self.changes.keeps else None

    def find_next(self, item: Any, key: bytes) -> Place | None:
        """`find`, in a stream. `on_change` must decide without knowing the items to come."""
        found = self.changes.found
        place = self.find(item, key)
        if self.changes.found > found:
            ahead = self._stale_by_code if self.changes.has(Change.CODE) else (0, 0.0)
            self.changes.decide(so_far=True, ahead=ahead)
        return place

    def _judge(
        self, item: Any, run: _EarlierRun, details: bytes | None, is_newest: bool, by_alias: bool
    ) -> Objection | None:
        """What stands against one result of this run, which has these details about its files."""
        if details is None:  # Format 1 knows nothing of files.
            return run.objection
        read: Stamps = {}
        made: Stamps = {}
        if details:
            read, made = json.loads(details)
        lost = _lost_outputs(made, is_overtaken=bool(run.overtaken_by) or not is_newest)
        if lost and (not run.is_stale or (self._tracker.remakes_outputs and self.changes.keeps)):
            return Objection(Change.OUTPUT, lost)
        if run.is_stale:
            return run.objection
        now = {} if type(item) in PATHLESS else self._tracker.inputs(item)
        if by_alias:
            if _has_moved(item, read, now):
                return run.objection
            return Objection(Doubt.ATTEMPT if run.is_own else Change.ITEM, [label(item)])
        changed = [path for path in now if now[path] != read.get(path)]
        if changed:
            return Objection(Change.INPUT, changed)
        if run.objection:
            return run.objection
        gone = [path for path in read if path not in now and path not in made]
        if gone:
            return Objection(Doubt.NO_INPUT, gone)
        if not is_newest and not made and run.overtaken_by:
            return Objection(Doubt.REVERTED, [f"run {run.overtaken_by}"])
        return None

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


def _lost_outputs(made: Stamps, is_overtaken: bool) -> list[str]:
    """A later stage may change an output in place, so a change counts only if another run may have made it."""
    present = stamps(made, folders=True)
    return [path for path in made if path not in present or (is_overtaken and present[path] != made[path])]


def _has_moved(item: Any, before: Stamps, now: Stamps) -> bool:
    """Whether the item is the recorded file under another path."""
    if not isinstance(item, str | os.PathLike) or not now:
        return False
    if list(now.values()) != list(before.values()):
        return False
    return all(not os.path.exists(old) or os.path.samefile(old, item) for old in before)
