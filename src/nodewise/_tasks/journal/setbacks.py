"""What has gone wrong under a map's earlier drivers. Without it, a task might never run out of tries."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..messages import Slots
from . import driver_folder, records
from .driver_folder import OUTLASTED
from .records import FAILURE, TRIED, Place


class Setbacks:
    """Those in the journals of these runs, by the items' keys."""

    def __init__(self, folder: Path, runs: Iterable[int] = ()) -> None:
        self.tries: dict[bytes, list[int]] = {}  # how each ended
        self.failures: dict[bytes, Place] = {}  # These are final.
        for run in runs:
            for kind, offset, body in records.read(records.path_of(folder, run)):
                if kind == TRIED:
                    facts = records.facts(body)
                    self.tries[bytes.fromhex(facts["key"])] = facts["tries"]
                elif kind == FAILURE:
                    self.failures[bytes.fromhex(records.facts(body)["key"])] = records.place(run, offset)


class EarlierFailure(NodewiseError):
    """An item's error, as an earlier driver has recorded it."""

    def __init__(self, message: str, facts: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.facts = dict(facts or {})
        if self.facts.get("trace"):
            self.add_note(self.facts["trace"])


class Outlasting(NamedTuple):
    """A task has had the whole time of a worker job, and has neither finished nor saved.

    The job notes that itself if it has no driver, as is usual when both have the same time limit.
    """

    run: int  # The driver of this journal gave the workers their function.
    job: str
    limit: float
    slots: Slots
    start: float
    seconds: float

    def store(self, folder: Path, task: bytes) -> None:
        with swallow(OSError):
            driver_folder.write_pickle(folder / f"{OUTLASTED}{task.hex()}-{self.job}", self)


def outlastings(folder: Path, sound: list[int], task: bytes = b"") -> dict[bytes, list[Outlasting]]:
    """Those of this task, or of all, by the task's name."""
    found: dict[bytes, list[Outlasting]] = {}
    for name in files.names_in(folder):
        if name.startswith(OUTLASTED + task.hex()):
            each = driver_folder.read_pickle(folder / name)
            if each and each.run in sound:
                found.setdefault(bytes.fromhex(name.split("-")[1]), []).append(each)
    return found


def forget_outlastings(folder: Path, task: bytes) -> None:
    driver_folder.remove(folder, OUTLASTED + task.hex())
