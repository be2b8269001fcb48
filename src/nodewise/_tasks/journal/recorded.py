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
from .records import CHANGED, DAMAGE, HEADER, RESULT, TASK, Place
from .staleness import Cause, Changes, Doubt, Finding, Fingerprint, differences
from .tracking import PATHLESS, Stamps, Tracker, stamps


@dataclass
class _Run:
    header: dict[str, Any] = field(default_factory=dict)
    rewritten: list[str] = field(default_factory=list)
    results: int = 0
    is_plain: bool = True  # none of its results has an alias, or names a file
    finding: Finding | None = None  # about its code
    is_own: bool = False  # it is an earlier attempt of this job
    overtaken_by: int = 0  # the number of the latest run after it that had other code, if any

    @property
    def fingerprint(self) -> Fingerprint | None:
        if not self.header.get("fingerprint"):
            return None
        parts, files = self.header["fingerprint"]
        return Fingerprint(parts, {name: files[name] for name in files.keys() - self.rewritten})

    @property
    def is_stale(self) -> bool:
        return bool(self.finding and self.finding[0] is Cause.CODE)


class Recorded:
    def __init__(self, folder: Path, paths: list[Path], tracker: Tracker, on_change: str | None) -> None:
        self.places: dict[bytes, Place] = {}  # of each key's newest result
        self.changes = Changes(folder, on_change, tracker.spelling)
        self.reader = records.JournalReader(folder)
        self._folder, self._tracker, self._on_change = folder, tracker, on_change
        self._older: dict[bytes, list[Place]] = {}
        self._aliases: dict[bytes, Place] = {}
        self._runs = {records.number(path): self._scan(path) for path in paths}
        self._compare()

    def _scan(self, path: Path) -> _Run:
        run, number, damage = _Run(), records.number(path), []
        places: dict[bytes, Place] = {}
        aliases: dict[bytes, Place] = {}
        for kind, offset, body in records.read(path):
            if kind in (TASK, RESULT):
                places[body[1:17]] = place = records.place(number, offset)
                if records.has_extras(body):
                    run.is_plain = False
                    if alias := records.alias(body):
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
        self.places = self.places | places if self.places else places
        self._aliases |= aliases
        return run

    def _compare(self) -> None:
        """Judge each run's code, newest first."""
        ours, name, me = self._tracker.fingerprint, function_name(self._tracker.fn), owner.attempt()
        for run in self._runs.values():
            run.is_own = owner.was_requeued(run.header.get("owner") or {}, me)
        attempts = [run.fingerprint for run in self._runs.values() if run.is_own and run.fingerprint]
        following, other = None, 0
        for number, run in reversed(self._runs.items()):
            if run.results and (theirs := run.header["function"].get("name")) != name:
                raise self._refusal(f"{theirs}, not of {name}")
            # Format 1 has no fingerprint. Its results count as those of the first run that reused them.
            following = run.fingerprint or following
            changed = differences(following, ours) if following else []
            if changed and following:
                excused = any(not differences(following, attempt) for attempt in attempts)
                run.finding = Doubt.ATTEMPT if excused else Cause.CODE, changed
            elif run.results and not run.fingerprint:
                run.finding = self._compare_format_1(run.header["function"])
            run.overtaken_by = other
            if run.is_stale:
                other = other or number

    def _compare_format_1(self, theirs: dict[str, Any]) -> Finding | None:
        ours = format_1.identify(self._tracker.fn, self._tracker.setup)
        if theirs.get("arguments") != ours["arguments"]:
            if not self._on_change:
                raise self._refusal(f"{ours['name']} with other arguments")
            return Cause.CODE, [f"the arguments of {ours['name']}"]
        if theirs.get("source") != ours["source"]:
            if self._on_change in ("rerun", "error"):
                return Cause.CODE, [f"the source of {ours['name']}"]
            return Doubt.RELEASED, [ours["name"]]
        return (
            (Doubt.OPAQUE, [f"{kind} given to {ours['name']}" for kind in ours["opaque"]])
            if ours["opaque"]
            else None
        )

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
        key, alias = key[:16], key[16:]
        if (newest := self.places.get(key)) is None:
            newest = self._aliases.get(alias) or self.places.get(alias)
            if newest is None:
                return None
        else:
            alias, run = b"", self._runs[records.run_of(newest)]
            if run.is_plain and not run.finding and type(item) in PATHLESS:
                return newest  # with no look at the disk, since there may be millions
        first: tuple[Finding, float] | None = None
        for place in (newest, *self._older.get(key, ())):
            finding, seconds = self._judge(item, place, place == newest, bool(alias))
            if not finding:
                return place
            if isinstance(finding[0], Doubt):
                self.changes.add(finding, seconds)
                return place
            first = first or (finding, seconds)
        assert first
        if first[0][0] is Cause.OUTPUT and self._tracker.remakes_outputs:
            self.changes.add((Doubt.REMADE, first[0][1]), 0)
            return None
        self.changes.add(*first)
        return newest if self.changes.keeps else None

    def find_next(self, item: Any, key: bytes) -> Place | None:
        """`find`, in a stream. `on_change` must decide without knowing the items to come."""
        found = self.changes.found
        place = self.find(item, key)
        if self.changes.found > found:
            self.changes.decide(
                so_far=True, ahead=self._stale_by_code if self.changes.has(Cause.CODE) else (0, 0)
            )
        return place

    def _judge(
        self, item: Any, place: Place, is_newest: bool, by_alias: bool
    ) -> tuple[Finding | None, float]:
        run = self._runs[records.run_of(place)]
        seconds, details = self.reader.details(place)
        finding = run.finding
        if details is None:  # format 1
            return finding, seconds
        before: Stamps = {}
        made: Stamps = {}
        if details:
            before, made = json.loads(details)
        overtaken = run.overtaken_by or not is_newest
        if made:
            present = stamps(made, folders=True)
            # Otherwise only its absence counts, because a later stage may change an output in place.
            lost = [
                path for path in made if path not in present or (overtaken and present[path] != made[path])
            ]
            if lost and (not run.is_stale or (self._tracker.remakes_outputs and self.changes.keeps)):
                return (Cause.OUTPUT, lost), seconds
        if run.is_stale:
            return finding, seconds
        now = {} if type(item) in PATHLESS else self._tracker.inputs(item)
        if by_alias and _has_moved(item, before, now):
            return finding, seconds
        if by_alias:
            return (Doubt.ATTEMPT if run.is_own else Cause.ITEM, [label(item)]), seconds
        if changed := [path for path in now if now[path] != before.get(path)]:
            return (Cause.INPUT, changed), seconds
        if not finding and (gone := [path for path in before if path not in now and path not in made]):
            finding = Doubt.NO_INPUT, gone
        if not finding and not is_newest and not made and run.overtaken_by:
            finding = Doubt.REVERTED, [f"run {run.overtaken_by}"]
        return finding, seconds

    @functools.cached_property
    def _stale_by_code(self) -> tuple[int, float]:
        """How many keys have only results of other code, and the seconds that those took."""
        stale = {number for number, run in self._runs.items() if run.is_stale}
        places = [
            place
            for key, place in (self.places.items() if stale else ())
            if stale.issuperset(map(records.run_of, [place, *self._older.get(key, ())]))
        ]
        return len(places), sum(self.reader.details(place)[0] for place in places)


def _has_moved(item: Any, before: Stamps, now: Stamps) -> bool:
    """Whether the item is the recorded file under another path."""
    is_same = (
        isinstance(item, str | os.PathLike) and bool(now) and list(now.values()) == list(before.values())
    )
    return is_same and all(not os.path.exists(old) or os.path.samefile(old, item) for old in before)
