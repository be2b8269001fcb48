"""What one journal says about its run, in bounded memory. No result is unpickled."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..journal import records
from ..journal.records import FAILURE, HEADER, NODE, PROGRESS, RESULT, SLOW, TASK, WORKING
from ..statistics import PoolStatistics, Statistics
from .cost import Peaks
from .old_secrets import OldSecrets

_MOST_DAMAGE = 20  # So many damaged places are listed.

Facts = dict[str, Any]
# These are the fields of an `EndedTask`. A plain tuple is quicker to make, and there may be millions.
_TaskFields = tuple[float, float, int, int, int | None, int]


class EndedTask(NamedTuple):
    start: float
    seconds: float
    node: int
    worker: int
    index: int | None  # type: ignore[assignment]  # Format 1 has none.
    peak_memory: int


def _fields_of_result(body: bytes) -> _TaskFields:
    if body[0] == TASK:
        _, _, start, seconds, node, worker, index, peak, _, _ = records.TASK_FIELDS.unpack_from(body)
        return start, seconds, node, worker, index, peak
    _, _, start, seconds, node, worker = records.RESULT_FIELDS.unpack_from(body)
    return start, seconds, node, worker, None, 0


def _fields_of_failure(facts: Facts) -> _TaskFields:
    peak = facts["peak_memory"] or 0
    return facts["start"], facts["seconds"], facts["node"], facts["worker"], facts["index"], peak


class RunHistory:
    """What one journal says. It feeds the same `Statistics` as the run did, so both give the same figures."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = records.number(path)
        self.statistics = Statistics()
        self.state = "interrupted"
        self.header: Facts = {}
        self.progress: Facts = {}
        self.notable: Facts = {}  # These are its slowest and its largest tasks.
        self.running: dict[object, list[Any]] = {}
        self.damage: list[int] = []
        self.peak_memory = 0
        self.peaks = Peaks()
        self._old_secrets: OldSecrets | None = None
        # For each pool whose notes do not say when it came and went, the time of its first note.
        self._undated: dict[int, float] = {}

    @property
    def seconds(self) -> float:
        """The latest time that the journal tells of."""
        return max(self.progress.get("at") or 0.0, self.statistics.last)

    def add_result(self, body: bytes) -> None:
        self.statistics.succeeded += 1
        self._add_task(_fields_of_result(body))

    def add_damage(self, offset: int) -> None:
        if len(self.damage) < _MOST_DAMAGE:
            self.damage.append(offset)

    def add_note(self, kind: int, facts: Facts) -> None:
        """Afterwards `facts` is fit to be shown."""
        self._remove_secrets(kind, facts)
        if kind == HEADER:
            self._add_header(facts)
        elif kind == PROGRESS:
            self.progress = facts
        elif kind == SLOW:
            self.notable = facts
        elif kind == WORKING:
            self._add_running(facts["tasks"])
        elif kind == NODE:
            self._add_pool(facts)
        elif kind == FAILURE:
            self.statistics.failed += 1
            if facts["node"] is not None:  # An item that could not be sent has never run.
                self._add_task(_fields_of_failure(facts))

    def finish(self) -> None:
        """Call this after the last record."""
        progress = self.progress
        statistics = self.statistics
        self.state = progress.get("end") or self.state
        statistics.total = progress.get("total")
        statistics.skipped = progress.get("skipped") or 0
        if progress.get("first") is not None:
            # The run's own totals also cover the tries that were repeated or stopped, which have no record.
            statistics.first = progress["first"]
            statistics.last = progress["last"]
            statistics.core_seconds = progress["core_seconds"]
            statistics.memory_seconds = progress["memory_seconds"] or statistics.memory_seconds
        self._date_pools()

    def tasks(self) -> Iterator[tuple[EndedTask, Facts | None]]:
        """Reads the journal again. A task that failed comes with its failure."""
        for kind, _, body in records.read(self.path):
            if kind in (TASK, RESULT):
                yield EndedTask._make(_fields_of_result(body)), None
            elif kind == FAILURE:
                facts = records.facts(body)
                if facts["node"] is not None:
                    self._remove_secrets(kind, facts)
                    yield EndedTask._make(_fields_of_failure(facts)), facts

    def _remove_secrets(self, kind: int, facts: Facts) -> None:
        if self._old_secrets:
            self._old_secrets.remove_from(kind, facts)

    def _add_header(self, facts: Facts) -> None:
        function = facts["function"]
        self.header = {"function": function, "began": facts["began"], "version": facts["version"]}
        if function and function.get("shown"):
            self._old_secrets = OldSecrets(function)

    def _add_running(self, rows: list[list[Any]]) -> None:
        self.running = {}
        for place, row in enumerate(rows):
            _, index, _, _ = row
            key = ("setup", place) if index is None else index
            self.running[key] = row

    def _add_task(self, fields: _TaskFields) -> None:
        start, seconds, node, _, index, peak_memory = fields
        self.statistics.add_tasks(self._pool(node), 1, start, start + seconds, seconds)
        if peak_memory:
            self.peak_memory = max(self.peak_memory, peak_memory)
            self.statistics.memory_seconds += seconds * peak_memory
            self.peaks.add(peak_memory)
        self.running.pop(index, None)

    def _add_pool(self, facts: Facts) -> None:
        pool = self._pool(facts["node"])
        pool.host = facts["host"]
        pool.workers = facts["workers"]
        pool.threads = facts["threads"]
        pool.cpus = facts["cpus"] or 0
        pool.memory = facts["memory"] or 0
        pool.packs = bool(facts["packs"])
        pool.set_aside = bool(facts["set_aside"])
        if facts["joined"] is None:
            self._undated.setdefault(pool.number, self.seconds)
        else:
            pool.joined = min(pool.joined, facts["joined"])
            pool.left = facts["left"]

    def _pool(self, number: int) -> PoolStatistics:
        """Its note may have been lost to damage, so a task is enough to make it known."""
        pools = self.statistics.pools
        name = str(number)
        if name not in pools:
            pools[name] = PoolStatistics(number)
        return pools[name]

    def _date_pools(self) -> None:
        """An undated pool came with its first task. It left with its last one, if another pool came after that."""
        pools = self.statistics.pools.values()
        latest_arrival = max((pool.joined for pool in pools if pool.tasks), default=-math.inf)
        for number, noted in self._undated.items():
            pool = self._pool(number)
            if not pool.tasks:
                pool.joined = noted
            elif pool.joined < pool.last <= latest_arrival:
                pool.left = pool.last
