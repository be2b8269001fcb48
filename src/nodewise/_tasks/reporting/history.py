"""What a `resume` folder says about its runs, in bounded memory. No result is unpickled."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..._base.redaction import secrets_in, without_secrets
from ..journal import live_run, records
from ..journal.records import (
    DAMAGE,
    FAILURE,
    HEADER,
    NODE,
    PROGRESS,
    RESULT,
    RESULT_FIELDS,
    SLOW,
    TASK,
    TASK_FIELDS,
    WORKING,
)

_FAILURE_FIELDS = "index", "item", "error", "host", "trace", "output", "peak_memory", "run"
# Failures are kept up to this size of their records. After that only those with a new error are, and the rest counted.
_FAILURE_BYTES, _MOST_ERRORS = 16 << 20, 200
_LISTED, _ITEMS_SHOWN = 20, 3
_OTHER_ERRORS = "other errors"
_HYDRA, _HYDRA_RUN = "hydra_plugins.nodewise_launcher._run", "a run of the sweep"
_COMMAND = "nodewise.run_command"

Facts = dict[str, Any]
# A task's start, seconds, node, worker, index (None in format 1) and peak memory.
Task = tuple[float, float, int, int, int | None, int]


@dataclass
class PoolHistory:
    """What one pool did."""

    host: str = "unknown"
    workers: int = 1
    threads: int = 1
    set_aside: bool = False
    tasks: int = 0
    seconds: float = 0.0


@dataclass
class RunHistory:
    path: Path
    number: int
    header: Facts = field(default_factory=dict)
    progress: Facts = field(default_factory=dict)
    pools: dict[int, PoolHistory] = field(default_factory=lambda: defaultdict(PoolHistory))
    notable: Facts = field(default_factory=dict)  # its slowest and its largest tasks
    running: dict[object, list[Any]] = field(default_factory=dict)
    damage: list[int] = field(default_factory=list)
    succeeded: int = 0
    failed: int = 0
    peak: int = 0
    first: float = math.inf
    last: float = 0.0
    state: str = "interrupted"
    secrets: set[str] | None = None  # only if its header has the field `shown`, which holds values

    def add(self, task: Task) -> None:
        start, seconds, node, _, index, peak = task
        pool = self.pools[node]
        pool.tasks += 1
        pool.seconds += seconds
        self.first, self.last = min(self.first, start), max(self.last, start + seconds)
        self.peak = max(self.peak, peak)
        self.running.pop(index, None)

    def tasks(self) -> Iterator[tuple[Task, Facts | None]]:
        """Reads the journal again. A task that failed comes with its failure."""
        for kind, _, body in records.read(self.path):
            if kind in (TASK, RESULT):
                yield _success(body), None
            elif kind == FAILURE and (facts := records.facts(body))["node"] is not None:
                yield _failure(facts), self.without_values(kind, facts)

    def without_values(self, kind: int, facts: Facts) -> Facts:
        """A note as it may be shown. A journal whose header has `shown` was written with no care for secrets."""
        if self.secrets is None:
            return facts
        if kind == FAILURE:
            for name in "error", "trace", "output":
                facts[name] = facts[name] and without_secrets(facts[name], {}, self.secrets)
        if self.header["function"].get("name") == _HYDRA:
            # Its items were labelled with all their overrides.
            self._hide_items(kind, facts)
        return facts

    def _hide_items(self, kind: int, facts: Facts) -> None:
        if kind == FAILURE:
            secrets = secrets_in("", facts["item"])
            for name in "error", "trace", "output":
                facts[name] = facts[name] and without_secrets(facts[name], {}, secrets)
            facts["item"] = _HYDRA_RUN
            facts["output"] = re.sub("(?<=with overrides: ).*", "***", facts["output"] or "")
        elif kind in (SLOW, WORKING):
            for task in [*facts["tasks"], *(facts["largest"] or ())]:
                task[2] = _HYDRA_RUN

    def share_busy(self) -> float | None:
        pools = self.pools.values()
        offered = (self.last - self.first) * sum(each.workers * each.threads for each in pools)
        busy = sum(each.seconds * each.threads for each in pools)
        return round(min(1.0, busy / offered), 4) if offered > 0 else None


def _success(body: bytes) -> Task:
    if body[0] == TASK:
        return TASK_FIELDS.unpack_from(body)[2:8]
    start, seconds, node, worker = RESULT_FIELDS.unpack_from(body)[2:]
    return start, seconds, node, worker, None, 0


def _failure(facts: Facts) -> Task:
    return (
        facts["start"],
        facts["seconds"],
        facts["node"],
        facts["worker"],
        facts["index"],
        facts["peak_memory"] or 0,
    )


class History:
    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self.folder = folder
        self.failures: dict[bytes, Facts] = {}  # of items that have no result since
        self.unlisted: Counter[str] = Counter()  # the latest run's further failures, by their error
        self._failure_bytes = 0
        # First, or a run that ends while it is being read would seem to have been interrupted.
        live = live_run.live_owner(paths[-1], 3 * live_run.BEAT_SECONDS)
        self.runs = [self._read(path) for path in paths]
        if live and not self.runs[-1].progress.get("end"):
            self.runs[-1].state = "running"

    def _read(self, path: Path) -> RunHistory:
        run, failures = RunHistory(path, records.number(path)), self.failures
        self.unlisted.clear()
        for kind, offset, body in records.read(path):
            if kind in (TASK, RESULT):
                run.succeeded += 1
                run.add(_success(body))
                failures.pop(body[1:17], None)
            elif kind == DAMAGE:
                run.damage += [offset] * (len(run.damage) < _LISTED)
            elif facts := records.facts(body):
                self._note(run, kind, run.without_values(kind, facts), len(body))
        run.state = run.progress.get("end") or run.state
        if run.state == "finished":  # earlier failures that it did not meet are no longer among the items
            self.failures = {key: facts for key, facts in failures.items() if facts["run"] == run.number}
        self._failure_bytes = sum(facts["size"] for facts in self.failures.values())
        return run

    def _note(self, run: RunHistory, kind: int, facts: Facts, size: int) -> None:
        if kind == HEADER:
            run.header = {name: facts[name] for name in ("function", "began")}
            if shown := (facts["function"] or {}).get("shown"):
                run.secrets = secrets_in("", shown)
        elif kind == PROGRESS:
            run.progress = facts
        elif kind == SLOW:
            run.notable = facts
        elif kind == WORKING:
            run.running = {
                ("setup", at) if task[1] is None else task[1]: task for at, task in enumerate(facts["tasks"])
            }
        elif kind == NODE:
            pool = run.pools[facts["node"]]
            pool.host, pool.workers, pool.threads = facts["host"], facts["workers"], facts["threads"]
            pool.set_aside = bool(facts["set_aside"])
        elif kind == FAILURE:
            run.failed += 1
            if facts["node"] is not None:
                run.add(_failure(facts))
            self._add_failure(facts | {"run": run.number, "size": size})

    def _add_failure(self, facts: Facts) -> None:
        key = bytes.fromhex(facts["key"])
        self._failure_bytes += facts["size"] - self.failures.pop(key, {"size": 0})["size"]
        if self._failure_bytes > _FAILURE_BYTES:
            if (error := _without_item(facts)) in self.unlisted or len(self.unlisted) >= _MOST_ERRORS:
                self.unlisted[error if error in self.unlisted else _OTHER_ERRORS] += 1
                return
            self.unlisted[error] = 0
        self.failures[key] = facts


def read(folder: Path) -> History | None:
    paths = records.paths(folder)
    return History(folder, paths) if paths else None


def _without_item(failure: Facts) -> str:
    """Its error, without the item's own text."""
    error, item = str(failure["error"]), failure["item"]
    if not item or item not in error:
        return error
    return re.sub(rf"(?<!\w)(?<!status ){re.escape(item)}(?!\w)", "ITEM", error)


def _groups(failures: list[Facts], unlisted: Counter[str]) -> list[Facts]:
    """Commonest first. Errors are alike if they are equal, or differ only by naming their items."""
    equal = Counter(failure["error"] for failure in failures)
    groups: dict[str, list[Facts]] = defaultdict(list, {error: [] for error in +unlisted})
    for failure in failures:
        groups[failure["error"] if equal[failure["error"]] > 1 else _without_item(failure)].append(failure)
    described = [
        {
            "error": error if len(members) + unlisted[error] > 1 or not members else members[0]["error"],
            "count": len(members) + unlisted[error],
            "hosts": sorted({member["host"] for member in members} - {""}),
            "examples": members[:_ITEMS_SHOWN],
        }
        for error, members in groups.items()
    ]
    return sorted(described, key=lambda group: -group["count"])


def describe(history: History) -> Facts:
    """As JSON data. The counts are about the latest run's items."""
    latest = history.runs[-1]
    function = next((run.header["function"] for run in history.runs[::-1] if run.header), None) or {}
    total, running = latest.progress.get("total"), latest.state == "running"
    done = latest.succeeded + (latest.progress.get("skipped") or 0)
    remaining = None if total is None else max(0, total - done - latest.failed)
    now = max(latest.progress.get("at") or 0, latest.last)
    rate = (latest.succeeded + latest.failed) / (now - latest.first) if now > latest.first else None
    failures = sorted(history.failures.values(), key=lambda failure: (-failure["run"], failure["index"]))
    failures = [{name: failure.get(name) for name in _FAILURE_FIELDS} for failure in failures]
    active = [
        {
            "index": index,
            "item": None if index is None else item,
            "host": host,
            "seconds": round(now - start, 3),
        }
        for start, index, item, host in (latest.running.values() if latest.state != "finished" else ())
    ]
    left = remaining / rate if running and rate and remaining is not None else None
    usual = sum(pool.seconds for pool in latest.pools.values()) / max(1, latest.succeeded + latest.failed)
    if left is not None and active and active[0]["seconds"] > max(left, 5 * usual, 5):
        left = None  # the pace so far says nothing of a task that has taken so much longer than the others
    return {
        "kind": "map",
        "folder": str(history.folder),
        "function": _signature(function),
        "state": latest.state,
        "total": total,
        "done": done,
        "failed": len(failures) + history.unlisted.total(),
        "remaining": remaining,
        "running": (latest.progress.get("running") or 0) if running else 0,
        "recorded": sum(run.succeeded for run in history.runs),
        "per_second": rate,
        "seconds_left": left,
        "running_tasks": active,
        "errors": _groups(failures, history.unlisted),
        "failures": failures,
        "slowest": _notable(history, "tasks", "seconds", "peak_memory"),
        "largest": _notable(history, "largest", "peak_memory", "seconds"),
        "runs": [_describe_run(run) for run in history.runs],
    }


def _signature(function: Facts) -> str:
    """Such as `__main__.fetch(..., token=...)`."""
    name = str(function.get("name", "unknown"))
    if title := function.get("title"):
        return str(title)
    if name == _COMMAND:
        return "a shell command"
    if name == _HYDRA:
        return "a Hydra sweep"
    given = [f"{argument}=..." if argument else "..." for argument in function.get("given", ())]
    return f"{name}({', '.join(given)})" if given else name


def _notable(history: History, which: str, measure: str, other: str) -> list[Facts]:
    tasks = sorted((task for run in history.runs for task in run.notable.get(which) or ()), reverse=True)
    names = measure, "index", "item", "host", other
    return [dict(zip(names, [*task, 0], strict=False)) for task in tasks[:_LISTED]]


def _describe_run(run: RunHistory) -> Facts:
    began = run.header.get("began")
    return {
        "run": run.number,
        "state": run.state,
        "began": began and datetime.fromtimestamp(began, UTC).isoformat(timespec="seconds"),
        "seconds": round(max(run.progress.get("at") or 0, run.last), 3),
        "done": run.succeeded,
        "failed": run.failed,
        "nodes": sorted({pool.host for pool in run.pools.values()}),
        "set_aside": sorted({pool.host for pool in run.pools.values() if pool.set_aside}),
        "cores": sum(pool.workers * pool.threads for pool in run.pools.values()),
        "busy": run.share_busy(),
        "peak_memory": run.peak,
        "damaged_at": run.damage,
    }
