"""Keeps the runs of a resumed Hydra sweep out of each other's output folders.

Hydra names a run's folder after its place in the sweep. A resumed sweep skips the runs that have finished, so when
the places shift, a new run would write over the output of one that is not repeated. So a run keeps its first number
for good, and a ledger in the `resume` folder remembers it. The ledger holds digests, and no setting.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import count, filterfalse
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from .._base import files
from .._base.errors import BadValue
from .._base.own_folders import make_own_folder, refuse_foreign
from .._base.text import printable
from .journal.keys import encode

_LEDGER = "nodewise-sweep.json"
_MARK = "nodewise sweep 1"
_LARGEST_LEDGER = 256 << 20
_LONGEST_SETTINGS = 16 << 20


class SweepRun(NamedTuple):
    settings: str  # its whole configuration, as Hydra saves it
    overrides: list[str]
    place: int  # in this sweep
    folder_at: Callable[[int], Path | None]  # under a number; None if all runs share one, or it is not known
    saved_in: str | None  # the part of its folder in which Hydra saves the configuration


@dataclass
class Entry:
    number: int
    overrides: str
    folder: str = ""
    replaced: int = 0  # how often the same run under edited settings has taken its folder


class SweepLedger:
    """One sweep's view of it. A sweeper may launch its runs in several batches."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _LEDGER
        self._entries: dict[str, Entry] = {}
        self._swept: set[str] = set()  # the digests of the overrides of this sweep's runs

    def assign(self, runs: list[SweepRun]) -> list[Entry]:
        """Give each run its number, and record that before any of them starts."""
        self._entries = self._read()
        before = self._as_bytes()
        self._swept.update(_digest(sorted(run.overrides)) for run in runs)
        taken = {entry.number for entry in self._entries.values()}
        owners: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._entries.values():
            owners[entry.folder].append(entry)

        seen: Counter[str] = Counter()
        entries = []
        lowest_free = 0
        found = _unlisted_folders(runs[0], taken) if runs else {}
        for run in runs:
            seen[run.settings] += 1
            key = _digest((run.settings, seen[run.settings]))
            if key not in self._entries:
                number = found.get(_digest(run.settings), run.place)
                while number in taken or _holds_another(run, number):
                    number = lowest_free
                    lowest_free += 1
                taken.add(number)
                self._entries[key] = Entry(number, _digest(sorted(run.overrides)))
            entries.append(self._entries[key])
        for run, entry in zip(runs, entries, strict=True):
            self._claim(run.folder_at(entry.number), entry, owners, entries)

        if self._as_bytes() != before:
            self._write()
        return entries

    def _claim(
        self, folder: Path | None, entry: Entry, owners: dict[str, list[Entry]], batch: list[Entry]
    ) -> None:
        """A folder whose name has no number in it may be that of an earlier run."""
        if folder is None or entry.folder == _digest(folder):
            return
        others = [other for other in owners[_digest(folder)] if other.folder == _digest(folder)]
        names = {other.overrides for other in others}
        # A folder that several runs of one sweep have in common is shared on purpose.
        if len(names) == 1 and names.isdisjoint(self._swept) and files.names_in(folder):
            raise BadValue(
                printable(f"{folder} holds the output of an earlier run with other overrides. ")
                + "Put ${hydra.job.num} into hydra.sweep.subdir, choose another hydra.sweep.dir, or move that "
                "folder. Nothing was run."
            )
        for other in others:
            if other.overrides == entry.overrides and not any(other is each for each in batch):
                other.folder = ""
                other.replaced += 1
        entry.folder = _digest(folder)
        owners[entry.folder].append(entry)

    def _read(self) -> dict[str, Entry]:
        refuse_foreign(self._path)
        if not files.exists(self._path):
            return {}
        try:
            with self._path.open("rb") as file:
                stored = json.loads(file.read(min(self._path.stat().st_size, _LARGEST_LEDGER)))
            return {key: Entry(**fields) for key, fields in stored[_MARK].items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise BadValue(
                printable(f"{self._path} is damaged, or is not nodewise's record of a sweep. ")
                + "Move it away, or resume in another folder."
            ) from None

    def _as_bytes(self) -> bytes:
        return json.dumps({_MARK: {key: asdict(entry) for key, entry in self._entries.items()}}).encode()

    def _write(self) -> None:
        """`_read` has proved that a file of this name is ours."""
        try:
            make_own_folder(self._path.parent)
            files.replace(self._path, self._as_bytes(), synced=True)
        except OSError as error:
            raise BadValue(
                printable(f"Cannot write {self._path}: {error.strerror}. ")
                + "Give resume a folder that you can write to."
            ) from None


def _holds_another(run: SweepRun, number: int) -> bool:
    """Whether this number leads to files that are not provably this run's, and another number would avoid them."""
    folder = run.folder_at(number)
    if folder is None or not files.names_in(folder) or folder == run.folder_at(number + 1):
        return False
    return _saved_settings(run, folder) != run.settings


def _unlisted_folders(run: SweepRun, taken: set[int]) -> dict[str, int]:
    """The numbers of folders that the ledger does not know, by the digest of the configuration that each holds.

    A sweep that began without the ledger left them, and an unfinished run may have its checkpoints there.
    """
    found: dict[str, int] = {}
    for number in filterfalse(taken.__contains__, count()):
        folder = run.folder_at(number)
        if folder is None or not files.names_in(folder) or folder == run.folder_at(number + 1):
            break
        found.setdefault(_digest(_saved_settings(run, folder)), number)
    return found


def _saved_settings(run: SweepRun, folder: Path) -> str | None:
    if run.saved_in is None:
        return None
    try:
        with (folder / run.saved_in / "config.yaml").open(encoding="utf-8", errors="replace") as file:
            return file.read(_LONGEST_SETTINGS)
    except OSError:
        return None


def _digest(value: object) -> str:
    return xxh3_128_hexdigest(encode(value))
