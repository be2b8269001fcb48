"""What has changed since results were recorded, and what `on_change` does about it."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..._base.errors import NodewiseError
from ..._base.text import counted, duration, listed, printable, warn

RERUN_SECONDS = 600  # This much recorded task time is repeated without asking.
_MOST_NAMES = 1000
_OUTCOMES = {"keep": "They are reused, as asked", "accept": "They count as current from now on, as asked"}


class Fingerprint(NamedTuple):
    """Both are keyed by names for the user to read."""

    parts: dict[str, list[str]]  # A part is unchanged if any one of its digests is.
    files: dict[str, str]  # One of these counts only if both runs have it.


class Renewed(NamedTuple):
    """The parts of a fingerprint that may be new at each start, and a digest of the program that makes them."""

    names: list[str]
    program: str
    settings_files: dict[str, str]  # Their digests. One counts only if both runs have it.

    def explains(self, changed: list[str], theirs: dict[str, Any]) -> bool:
        """Whether these parts differ only because the same program has started again. Format 2 knows no program."""
        their_files = theirs.get("settings_files", {})
        if any(their_files.get(path, digest) != digest for path, digest in self.settings_files.items()):
            return False
        return set(changed) <= set(self.names) and theirs.get("program") in (None, self.program)


def differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """The names of what has changed. A part that came or went is named only if no other explains it."""
    shared = [name for name in new.parts if name in old.parts]
    names = [name for name in shared if set(new.parts[name]).isdisjoint(old.parts[name])]
    if not names and len(old.parts.keys() | new.parts.keys()) > len(shared):
        versioned = "version" in old.parts or "version" in new.parts
        names = ["version"] if versioned else sorted(old.parts.keys() ^ new.parts.keys())
    edited = [name for name, digest in new.files.items() if old.files.get(name, digest) != digest]
    return names + [name for name in edited if not any(name in part for part in names)]


class Change(enum.Enum):
    """Why a recorded result is stale."""

    CODE = "{names} changed"
    INPUT = "the input {names} changed"
    FOLDER = "the folder {names} gained or lost files"
    PROGRAM = "the program {names} changed"
    VARIABLE = "the variable {names} changed"
    PACKAGE = "the version of {names} changed"
    OUTPUT = "the output {names} went missing or was overwritten"
    DAMAGED = "{names} is lost"
    ITEM = "key= gives {names} the key of a different, recorded item"


class Doubt(enum.Enum):
    """What the user should know about results for which `on_change` has no say."""

    ATTEMPT = (
        "{names} changed since an earlier attempt of this job, which affects {results}. They are kept, so that "
        "the job can finish."
    )
    RELEASED = (
        "the source of {names} (or of its setup, or a value that it carries) has changed since {results} were "
        "recorded by nodewise 0.1. They are kept. For new ones, use another folder."
    )
    OPAQUE = "cannot tell whether the {names} is the same as in earlier runs. Their results are kept."
    NO_INPUT = "{names} no longer exists, which concerns {results}. They are kept."
    REMADE = "the output {names} went missing or was overwritten, which affects {results}. They run again."
    REVERTED = (
        "reusing {results} from before {names}, which had other code. Files that tasks wrote without returning "
        "their paths may still be from that run, since nodewise 0.2 did not watch them."
    )


class Objection(NamedTuple):
    """What stands against reusing a result."""

    kind: Change | Doubt
    names: Iterable[str]


class Changes:
    """Counts what is found, and tells the user."""

    def __init__(self, folder: Path, on_change: str | None, spelling: str) -> None:
        self.keeps = on_change in ("keep", "accept")
        self._folder = folder
        self._on_change = on_change
        self._spelling = spelling
        self._names: dict[Change | Doubt, dict[str, None]] = defaultdict(dict)
        self._counts: Counter[Change | Doubt] = Counter()
        self._stale = 0
        self._seconds = 0.0
        self.found = 0
        self._told: Counter[Change | Doubt] = Counter()

    def add(self, objections: list[Objection], seconds: float) -> None:
        """All that stands against one result."""
        self.found += 1
        kinds = list(dict.fromkeys(kind for kind, _ in objections))
        self._counts.update(kinds)
        if any(isinstance(kind, Change) for kind in kinds):
            self._stale += 1
            self._seconds += seconds
        for kind, names in objections:
            if len(self._names[kind]) < _MOST_NAMES:
                self._names[kind].update(dict.fromkeys(names))

    def has(self, kind: Change) -> bool:
        return self._counts[kind] > 0

    def decide(
        self, so_far: bool = False, ahead: tuple[int, float] = (0, 0.0), is_dry_run: bool = False
    ) -> None:
        """Raises if the run must stop, and otherwise says what is new.

        In a stream, only the items `so_far` are known, and each kind is told once. `ahead` has the count and the
        seconds of the results that are known to be stale, whether or not their items come.
        """
        seconds = max(self._seconds, ahead[1])
        causes = [kind for kind in Change if self._counts[kind]]
        stops = self._on_change == "error" or (not self._on_change and seconds > RERUN_SECONDS)
        if causes and stops:
            rerun, keep, accept = map(self._spelling.format, ["rerun", "keep", "accept"])
            raise NodewiseError(
                f"In {self._summary(causes, so_far, ahead)}. Give {rerun} to run them again, {keep} to reuse "
                f"them this once, or {accept} to count them as current from now on, as after an edit that only "
                "mends failed items. NODEWISE_ON_CHANGE takes the same values. "
                "Nothing was deleted."
            )
        news = [
            kind
            for kind, count in self._counts.items()
            if count > self._told[kind] and not (so_far and self._told[kind])
        ]
        if any(isinstance(kind, Change) for kind in news):
            outcome = _OUTCOMES.get(self._on_change or "", "They run again")
            if is_dry_run:
                outcome = "They would be reused" if self.keeps else "They would run again"
            warn(f"in {self._summary(causes, so_far, ahead)}. {outcome}.")
        for kind in news:
            self._told[kind] = max(self._counts[kind], ahead[0] if kind is Change.CODE else 0)
            if isinstance(kind, Doubt):
                results = "some results" if so_far else counted(self._counts[kind], "result")
                warn(printable(f"in {self._folder}, {self._words(kind, results)}"))

    def _words(self, kind: Change | Doubt, results: str = "") -> str:
        names = list(self._names[kind])
        return str(kind.value).format(names=listed(names, 8 if kind is Change.CODE else 3), results=results)

    def _summary(self, causes: list[Change], so_far: bool, ahead: tuple[int, float]) -> str:
        count, seconds = self._stale, self._seconds
        bound = "at least " if so_far else ""
        if ahead[0] >= count:
            (count, seconds), bound = ahead, "up to "
        what = ", and ".join(map(self._words, causes))
        affected = f"{bound}{counted(count, 'recorded result')} ({duration(seconds)} of task time)"
        return printable(f"{self._folder}, {what}. That affects {affected}")
