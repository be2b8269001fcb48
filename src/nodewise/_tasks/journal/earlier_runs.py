"""Reads the journals of earlier runs. Of each result, only where it lies is kept in memory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._base.text import printable, warn
from .. import sizes
from ..messages import Size
from ..reads.uses import OUTPUT, PRESENT, Use
from . import details, format_2, records
from .records import (
    ACCEPTED,
    CHANGED,
    DAMAGE,
    EXTRA_SIZES,
    GROWN,
    HEADER,
    KEY,
    LISTED,
    RESULT,
    SHARED,
    TASK,
    USES,
    Place,
)
from .staleness import Change, Fingerprint, Objection

# A result with one of these has no alias, and its details name one set of uses at most.
_PLAIN_SIZES = {b"\0" + size.to_bytes(4, "little") for size in range(details.ONE_SET + 1)}


@dataclass
class EarlierRun:
    header: dict[str, Any] = field(default_factory=dict)
    rewritten: list[str] = field(default_factory=list)
    results: int = 0
    is_plain: bool = True  # None of its results has an alias, or files of its own.
    sets: dict[int, list[Use]] = field(default_factory=dict)
    # These are the verdicts on those of its sets that were looked at.
    verdicts: dict[int, list[Objection]] = field(default_factory=dict)
    accepted: set[Place] = field(default_factory=set)  # These point to the result of an earlier run.
    old_folder: str = ""  # This was its working folder, unless that is ours or has moved with the journal.
    objection: Objection | None = None  # This is what stands against its code.
    is_own: bool = False  # It is an earlier attempt of this job.
    overtaken_by: int = 0  # This is the number of the latest run after it that had other code, if any.

    @property
    def fingerprint(self) -> Fingerprint | None:
        if not self.header.get("fingerprint"):
            return None
        parts, files = self.header["fingerprint"]
        return Fingerprint(parts, {name: files[name] for name in files.keys() - self.rewritten})

    @property
    def was_watched(self) -> bool:
        return self.header["version"] not in (1, 2)

    @property
    def is_stale(self) -> bool:
        return bool(self.objection and self.objection.kind is Change.CODE)


class EarlierRuns:
    def __init__(self, folder: Path, paths: list[Path], working_folder: str) -> None:
        self._folder = folder
        self._working_folder = working_folder
        self.places: dict[bytes, Place] = {}  # Each key's newest result lies there.
        self.older: dict[bytes, list[Place]] = {}  # These are its other results, newest first.
        self.aliases: dict[bytes, Place] = {}
        self.listed: dict[str, int] = {}  # This has the run that holds each list of items, by its digest.
        self.grown: dict[bytes, Size] = {}  # These items have outgrown a job, and were given this much.
        self.shared: set[str] = set()  # Several tasks have written each of these files.
        self.runs = {records.number(path): self._scan(path) for path in paths}

    def _scan(self, path: Path) -> EarlierRun:
        run = EarlierRun()
        number = records.number(path)
        damage = []
        places: dict[bytes, Place] = {}
        aliases: dict[bytes, Place] = {}
        for kind, offset, body in records.read(path):
            if kind == TASK and body[EXTRA_SIZES] in _PLAIN_SIZES:  # There may be millions of these.
                places[body[KEY]] = records.place(number, offset)
            elif kind in (TASK, RESULT, ACCEPTED):
                place = records.place(number, offset)
                places[body[KEY]] = place
                if kind == ACCEPTED:
                    run.accepted.add(place)
                if kind != RESULT:
                    run.is_plain = False
                    aliases[records.alias(body)] = place
            elif kind == DAMAGE:
                damage.append(offset)
                run.is_plain = False  # A set of uses may be lost.
            else:
                self._read_note(run, kind, body)
        aliases.pop(b"", None)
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
            self.older.setdefault(key, []).insert(0, self.places[key])
        if self.places:
            self.places |= places
        else:
            self.places = places  # A copy of millions of places would double the memory.
        self.aliases |= aliases
        return run

    def _read_note(self, run: EarlierRun, kind: int, body: bytes) -> None:
        if kind == HEADER:
            run.header = records.facts(body)
            theirs = run.header["folder"] or self._working_folder
            has_moved = run.header["resume"] == os.path.relpath(self._folder, self._working_folder)
            run.old_folder = "" if theirs == self._working_folder or has_moved else theirs
        elif kind == USES:
            number, found = details.unpack_set(body[1:])
            run.sets[number] = found
        elif kind == SHARED:
            self.shared.update(records.facts(body)["files"])
        elif kind == LISTED:
            listed = records.facts(body)
            self.listed[listed["items"]] = listed["run"]
        elif kind == GROWN:
            facts = records.facts(body)
            key = bytes.fromhex(facts["key"])
            growth = Size(memory=facts["memory"], seconds=facts["seconds"])
            self.grown[key] = sizes.at_least(growth, self.grown.get(key, Size()))
        elif kind == CHANGED:
            run.rewritten += records.facts(body)["files"]


def outputs_in(journal: Path, *kinds: str) -> Iterator[str]:
    """The names of the files that the tasks of one run have written."""
    return (name for kind, name, _ in uses_in(journal) if kind in kinds)


def uses_in(journal: Path) -> Iterator[Use]:
    """What the tasks of one run have used. Of format 2, it gives only the outputs, and without their states."""
    version = None
    for kind, _, body in records.read(journal):
        found: list[Use] = []
        if kind == HEADER:
            version = records.facts(body)["version"]
        elif kind == USES:
            _, found = details.unpack_set(body[1:])
        elif kind in (TASK, ACCEPTED) and version:
            head = records.head_of(body)
            if head.pickle_offset > len(body):  # Only the beginning of a very large record has been read.
                continue
            recorded = body[head.pickle_offset - head.details_size : head.pickle_offset]
            if version == 2:
                found = [(OUTPUT, name, PRESENT) for name in format_2.files_in(recorded)[1]]
            else:
                found = details.unpack(recorded).own
        yield from found
