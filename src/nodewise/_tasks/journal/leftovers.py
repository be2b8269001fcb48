"""The results that a worker keeps for a later driver, and how that driver knows a task for the same one."""

import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from ..._base.pickling import PROTOCOL
from ..messages import ITEM, PAYLOAD, Outcome, Slots, Task
from ..reads import trailer, uses
from ..reads.present import Present, Surroundings
from . import driver_folder
from .records import KEY_SIZE


class Kept(NamedTuple):
    """What one node of a worker job tells a new driver."""

    run: int  # The driver of this journal gave the workers their function.
    names: frozenset[bytes]  # of its tasks
    nodes: int  # The job has this many.
    first_start: float = math.inf  # of any task, by its own clock


class Leftovers(NamedTuple):
    run: int  # as in `Kept`
    job: str  # That driver ran in this job.
    slots: Slots
    now: float  # by the clock of the outcomes
    outcomes: dict[bytes, Outcome]  # Each succeeded, and is here under its task's name.
    standing: dict[bytes, bytes]


def name_of(task: Task, is_batch: bool) -> bytes:
    """An item's pickle and its index may differ between drivers. Its key, which follows the pickle, does not."""
    if not is_batch:
        return task[ITEM][-KEY_SIZE:]
    return xxh3_128_digest(b"".join(item[-KEY_SIZE:] for item in pickle.loads(task[ITEM])))


def store(folder: Path, leftovers: Leftovers) -> None:
    driver_folder.write_pickle(folder / f"{driver_folder.LEFT}{os.urandom(8).hex()}", leftovers)


def note_surroundings(folder: Path, run: int, present: Present) -> None:
    driver_folder.write_pickle(folder / f"{driver_folder.SURROUNDINGS}{run}", present.surroundings())


def surroundings_of(folder: Path, run: int) -> Surroundings | None:
    found: Surroundings | None = driver_folder.read_pickle(folder / f"{driver_folder.SURROUNDINGS}{run}")
    return found


class StandingUses:
    """A worker spells out what all its tasks use only now and then. A new driver has missed that, and is told again."""

    def __init__(self, is_batch: bool) -> None:
        self.known: dict[bytes, bytes] = {}  # by digest
        self.told: set[bytes] = set()
        self._is_batch = is_batch

    def learn(self, outcome: Outcome) -> None:
        for result in self._results(outcome):
            if _digest_in(result) not in self.known:
                _, found = trailer.split(result)
                if found and found.standing is not None:
                    self.known[found.standing_digest] = found.standing

    def spelled_out(self, outcome: Outcome) -> Outcome:
        if len(self.told) == len(self.known):
            return outcome
        return self._with_each(outcome, self._spell_out)

    def still_holds(self, outcome: Outcome, present: Present, then: Surroundings | None) -> bool:
        """Whether all that a task used is as it left it. The fingerprint answers for the modules that it imported."""
        if not then or then.folder != present.folder:
            return False
        for result in self._results(outcome):
            _, found = trailer.split(result)
            if not found or found.standing_digest not in self.known:
                return False
            sets = map(trailer.unpack_set, [self.known[found.standing_digest], *found.shared])
            for kind, name, state in [*found.own, *(use for each in sets for use in each)]:
                if kind != uses.IMPORTED and not present.holds_since(then, kind, name, state):
                    return False
        return True

    def _results(self, outcome: Outcome) -> list[bytes]:
        return list(pickle.loads(outcome[PAYLOAD])) if self._is_batch else [outcome[PAYLOAD]]

    def _with_each(self, outcome: Outcome, change: Callable[[bytes], bytes]) -> Outcome:
        results = list(map(change, self._results(outcome)))
        payload = pickle.dumps(results, PROTOCOL) if self._is_batch else results[0]
        return (*outcome[:PAYLOAD], payload, *outcome[PAYLOAD + 1 :])  # type: ignore[return-value]

    def _spell_out(self, result: bytes) -> bytes:
        digest = _digest_in(result)
        if digest in self.told or digest not in self.known:
            return result
        self.told.add(digest)
        pickled, found = trailer.split(result)
        return pickled + trailer.long(found._replace(standing=self.known[digest])) if found else result


def _digest_in(result: bytes) -> bytes:
    return result[-trailer.SHORT : -1]
