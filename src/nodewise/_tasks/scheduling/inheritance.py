"""The tasks that earlier drivers have left with the worker jobs, so that a fleet runs none of them a second time."""

import functools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._base import files
from ..._base.debug import swallow
from .. import policy
from ..journal import driver_folder, leftovers, setbacks
from ..journal.driver_folder import Succession
from ..journal.leftovers import Kept, Leftovers, StandingUses
from ..messages import ID, INDEX, SECONDS, Outcome, Report, Task
from ..reads.present import Present
from .member import Member

_LASTS = 600.0  # What no item has asked for in this many seconds is in the journal already.
_ABSENCE = 150.0  # Slurm holds a requeued driver back for two minutes.
_MOST_EACH = 100
_FIRST_EACH = 4


def reserve(workers: int, seconds: Sequence[float], nodes: int) -> int:
    """How many tasks a node should have waiting, to stay busy without a driver. Recent ones took `seconds`."""
    each = min(_MOST_EACH, _ABSENCE * len(seconds) / max(sum(seconds), 1e-9)) if seconds else _FIRST_EACH
    return max(workers, min(int(workers * each), policy.RESERVE_MOST // max(nodes, 10)))


class _Stored(NamedTuple):
    file: str
    leftovers: Leftovers


class Inheritance:
    def __init__(self, succession: Succession, is_batch: bool) -> None:
        self._succession = succession
        self._folder = Path(succession.folder)
        self._is_batch = is_batch
        self._holders: dict[bytes, str] = {}  # For each unfinished task, this has the name of its pool.
        self._finished: dict[bytes, _Stored] = {}
        self._outlasted: set[bytes] = set()
        self.outlasting: list[Task] = []  # The fleet takes these, which have outlasted a job.
        self._standing = StandingUses(is_batch)
        self._present = Present()
        self._surroundings_of = functools.cache(functools.partial(leftovers.surroundings_of, self._folder))
        self.seconds: deque[float] = deque(maxlen=200)  # Stored results took so long.
        self._files: set[str] = set()
        self.claims: dict[str, list[Task]] = {}  # These go with each pool's next order.
        self._grown_at = time.monotonic()
        self._sorted_until = -1  # This is the highest index that has been looked at since then.
        self.look_for_results()

    def __len__(self) -> int:
        return len(self._holders) + len(self._finished) + len(self._outlasted)

    @property
    def has_grown(self) -> bool:
        """Whether the next `sort_out` looks at the whole queue."""
        return self._sorted_until < 0 and len(self) > 0

    def add(self, pool: str, kept: Kept) -> None:
        if kept.run in self._succession.sound:
            self._holders |= dict.fromkeys(kept.names, pool)
            self.look_for_results()

    def look_for_results(self) -> None:
        self._grown_at = time.monotonic()
        self._sorted_until = -1
        for name in files.names_in(self._folder):
            if name.startswith(driver_folder.LEFT) and name not in self._files:
                self._files.add(name)
                left: Leftovers | None = driver_folder.read_pickle(self._folder / name)
                if left and left.run in self._succession.sound:
                    self._standing.known |= left.standing
                    self.seconds.extend(outcome[SECONDS] for outcome in left.outcomes.values())
                    self._finished |= dict.fromkeys(left.outcomes, _Stored(name, left))

    def look_for_outlasted(self) -> None:
        self._outlasted = set(setbacks.outlastings(self._folder, self._succession.sound))

    def sort_out(self, queue: deque[Task], members: Mapping[str, Member]) -> list[Report]:
        """Take those tasks out of the queue. An unfinished one goes to its pool, and the others are reported."""
        if self._files or len(self):
            self._expire()
        if not len(self):
            return []
        unseen = []
        while queue and (self._sorted_until < 0 or queue[-1][ID][INDEX] > self._sorted_until):
            unseen.append(queue.pop())
        reports: dict[str, Report] = {}
        for task in reversed(unseen):
            self._sorted_until = max(self._sorted_until, task[ID][INDEX])
            name = leftovers.name_of(task, self._is_batch)
            stored = self._finished.pop(name, None)
            member = members.get(self._holders.pop(name, ""))
            outcome = self._outcome(task, name, stored.leftovers) if stored else None
            has_outlasted = name in self._outlasted
            self._outlasted.discard(name)
            if stored and outcome:
                left = stored.leftovers
                empty = Report(left.slots, left.now, [], ended=True, name=stored.file)
                reports.setdefault(stored.file, empty).outcomes.append(outcome)
            elif member:
                member.held[task[ID]] = task
                self.claims.setdefault(member.name, []).append(task)
            elif has_outlasted:
                self.outlasting.append(task)
            else:
                queue.append(task)
        return list(reports.values())

    def _outcome(self, task: Task, name: bytes, left: Leftovers) -> Outcome | None:
        """Another job's result may have lain here for days, while its files or variables were changed."""
        outcome = left.outcomes[name]
        if left.job != self._succession.job:
            then = self._surroundings_of(left.run)
            if not self._standing.still_holds(outcome, self._present, then):
                return None
        return self._standing.spelled_out((task[ID], *outcome[1:]))

    def _expire(self) -> None:
        if time.monotonic() > self._grown_at + _LASTS:
            self._holders.clear()
            self._finished.clear()
            self._outlasted.clear()
            while self._files:
                with swallow(OSError):
                    (self._folder / self._files.pop()).unlink()
