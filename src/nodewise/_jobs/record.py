"""The record of a job: its attempts, why each ended, its saves, and where the ranks' time went.

Each launch in a job writes a file of its own, and replaces it whole, so no file ever has two writers. Times are
seconds since the epoch on the writer's clock. They are for showing, and order nothing across requeues.
"""

import itertools
import os
import re
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from .._base.debug import swallow
from .._base.errors import NodewiseError
from .._base.files import names_in, replace
from .._base.home import home
from .._base.redaction import secrets_in, without_secrets
from .._base.text import clip, printable
from .._schedulers import current
from . import contents

VERSION = 1
# In bytes. Beyond this, a file's oldest attempts lose their details, and then their place.
LARGEST = 1 << 20
MOST_FILES = 200
MOST_ENTRIES = 500  # saves, and events, of one attempt
WENT_BACK, SKIPPED = "went back", "skipped"

_MOST_ARGUMENTS = 1000  # that are searched for secrets
_NAME = re.compile(r"record-(\d+)-(\d+)-\w+\.json")

# A file with a value beyond these is damaged. It could not be shown as a date, or added up.
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Seconds = Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]


class Event(msgspec.Struct):
    """Something that happened to a rank, a node or a step."""

    kind: str  # stall, straggler, lost, error, WENT_BACK or SKIPPED; as a cause also signal
    time: Time
    text: str
    rank: int | None = None
    host: str | None = None
    step: int | None = None


class Save(msgspec.Struct, array_like=True):
    step: int
    time: Time


class Split(msgspec.Struct, array_like=True):
    """One rank's seconds, from the end of the first step on."""

    data: Seconds
    compute: Seconds
    others: Seconds
    paused: Seconds  # in `once`, `first` and `ensure` bodies, saves and resumes
    unsplit: Seconds = 0  # computing or waiting for the others, on a GPU where nothing has measured which


class Attempt(msgspec.Struct, kw_only=True):
    requeue: int  # how often Slurm had requeued the job
    restart: int = 0  # how often the launcher had restarted the ranks
    started: Time
    seen: Time  # when it was last known to run, which is its end if it has an outcome
    # One of finished, unfinished, failed and interrupted. None while it runs, and if its writer was killed.
    outcome: str | None = None
    cause: Event | None = None
    hosts: list[str] = []  # by rank
    resumed: int | None = None
    first_step: Time | None = None  # when that ended
    last_progress: Time | None = None
    saves: list[Save] = []
    events: list[Event] = []
    splits: list[Split] = []  # by rank


class _File(msgspec.Struct):
    version: int
    attempts: list[Attempt] = []
    loss: Event | None = None  # from a survivor: why the attempt of another file ended
    requeue: int = 0


def event(kind: str, text: str, rank: int | None = None, host: str | None = None) -> Event:
    # A secret that was cut in two would not be found, so the text is cut to size only after the search.
    text = without_secrets(clip(text, 100_000), os.environ, _secret_arguments())
    return Event(kind, time.time(), printable(clip(text, 4000), keep="\n"), rank, host and printable(host))


def _secret_arguments() -> set[str]:
    """A launcher's own arguments hold those of its script. An option's value may be the word after it."""
    pairs = [f"{before} {word}" for before, word in itertools.pairwise(sys.argv[:_MOST_ARGUMENTS])]
    return {secret for pair in pairs for secret in secrets_in("", pair)}


def add(entries: list[Save] | list[Event], entry: Save | Event) -> None:
    """Append to an attempt's list. A full one loses every second of its entries, but not its first or last."""
    if len(entries) >= MOST_ENTRIES:
        del entries[1:-1:2]
    entries.append(entry)  # type: ignore[arg-type]


def folder(job: str | None) -> Path | None:
    """Where a job's files are. It may not exist yet. None if there is no state folder, or `job` is no id."""
    if not job or not re.fullmatch(r"[\w+-]{1,64}", job):
        return None
    root = home()
    return root / "jobs" / job if root else None


def own_folder() -> Path | None:
    """The folder of the job that this process is in."""
    job = current.own_job()
    return folder(job.number) if job else None


def requeues() -> int:
    job = current.own_job()
    return job.restarts if job else 0


def read(place: Path | None) -> list[Attempt]:
    """The attempts that are recorded in a job's folder, oldest first. Damaged files are passed over."""
    if not place:
        return []
    attempts: list[Attempt] = []
    for path in _files(place):
        with swallow(OSError, msgspec.DecodeError, RecursionError, UnicodeError):
            content = _read_file(path)
            attempts += content.attempts
            if content.loss:
                _add_loss(attempts, content.loss, content.requeue)
    return attempts


def _read_file(path: Path) -> _File:
    with path.open("rb") as file:
        data = file.read(LARGEST)
    head = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    version = msgspec.json.decode(head.get("version", b"0"), type=int)
    if version > VERSION:
        raise NodewiseError(f"{path} has format {version}, and this reads {VERSION}. Upgrade nodewise.")
    return msgspec.json.decode(data, type=_File)


def _add_loss(attempts: list[Attempt], loss: Event, requeue: int) -> None:
    """Make a survivor's word the cause of the attempt that it ended, which may have had no time to be recorded."""
    if not attempts or attempts[-1].requeue != requeue or attempts[-1].outcome == "finished":
        attempts.append(Attempt(requeue=requeue, started=loss.time, seen=loss.time))
    last = attempts[-1]
    # A writer that was cut off blames the other nodes. The survivor has had Slurm's word.
    if not last.cause or (last.cause.kind, last.cause.host) != ("lost", loss.host):
        last.outcome = "failed"
        last.cause = loss


def _files(place: Path) -> list[Path]:
    """In the order of their writing."""
    return sorted((place / name for name in names_in(place) if _NAME.fullmatch(name)), key=_numbers_of)


def _numbers_of(path: Path) -> tuple[int, int]:
    """The job's requeues when this file was begun, and how many files had been begun before it."""
    _, requeue, number, _ = path.name.split("-")
    return int(requeue), int(number)


def _new_file(place: Path) -> Path:
    """A path for a record, numbered after those that are there. The oldest are removed to make room."""
    contents.make(place)
    others = _files(place)
    for path in others[: 1 - MOST_FILES]:
        path.unlink(missing_ok=True)
    number = 0
    if others:
        _, last_number = _numbers_of(others[-1])
        number = last_number + 1
    return place / f"record-{requeues()}-{number}-{secrets.token_hex(4)}.json"


def note_loss(place: Path | None, loss: Event) -> None:
    """Say why the running attempt ended, for a writer that may have been lost with its node."""
    with swallow(OSError):
        if place:
            replace(_new_file(place), msgspec.json.encode(_File(VERSION, loss=loss, requeue=requeues())))


class Writer:
    """Writes one launch's `attempts` in a thread, so that a slow or broken disk never holds up the job."""

    def __init__(self, place: Path | None) -> None:
        self.attempts: list[Attempt] = []
        self._place = place
        self._data = b""
        self._chores: deque[Callable[[Path], None]] = deque()
        self._is_closed = False
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nodewise-record", daemon=True)
        self._thread.start()

    def write(self) -> None:
        while True:
            data = msgspec.json.encode(_File(VERSION, self.attempts))
            if len(data) <= LARGEST:
                break
            detailed = [attempt for attempt in self.attempts if attempt.hosts]
            for attempt in detailed[: len(detailed) // 2 + 1]:
                attempt.hosts = []
                attempt.splits = []
                attempt.events = []
                attempt.saves = attempt.saves[-1:]
            if len(detailed) < 2 and len(self.attempts) > 1:
                del self.attempts[: len(self.attempts) // 2]
            elif not detailed:
                return
        self._data = data
        self._changed.set()

    def soon(self, write: Callable[[Path], None]) -> None:
        """Have the thread write another part of the record. `write` gets the job's folder."""
        if write not in self._chores.copy():
            self._chores.append(write)
        self._changed.set()

    def close(self) -> None:
        self.write()
        self._is_closed = True
        self._changed.set()
        self._thread.join(5)

    def _run(self) -> None:
        path = None
        is_last = False
        while self._place and not is_last:
            self._changed.wait()
            self._changed.clear()
            is_last = self._is_closed
            while self._chores:
                with swallow(OSError):
                    self._chores.popleft()(self._place)
            with swallow(OSError):
                if self.attempts:
                    path = path or _new_file(self._place)
                    replace(path, self._data)
