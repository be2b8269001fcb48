"""What a `resume` folder says about its runs, in bounded memory. No result is unpickled."""

import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..journal import live_run, records
from ..journal.records import DAMAGE, FAILURE, RESULT, TASK
from ..statistics import Statistics
from .cost import Peaks, advice, cost_of
from .old_secrets import HYDRA_FUNCTION
from .run_history import Facts, RunHistory

_FAILURE_FIELDS = "index", "item", "error", "host", "trace", "output", "peak_memory", "run"
# Failures are kept up to this size of their records. After that only those with a new error are, and the rest counted.
_FAILURE_BYTES = 16 << 20
_MOST_ERRORS = 200
_LISTED = 20
_ITEMS_SHOWN = 3
_OTHER_ERRORS = "other errors"
_COMMAND_FUNCTION = "nodewise.run_command"


class History:
    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self.folder = folder
        self.failures: dict[bytes, Facts] = {}  # These items have had no result since.
        # The latest run's further failures are counted by their error.
        self.unlisted: Counter[str] = Counter()
        self._failure_bytes = 0
        # This comes first, or a run that ends while it is being read would seem to have been interrupted.
        is_live = live_run.live_owner(paths[-1])
        self.runs = [self._read(path) for path in paths]
        if is_live and not self.runs[-1].progress.get("end"):
            self.runs[-1].state = "running"

    def _read(self, path: Path) -> RunHistory:
        run = RunHistory(path)
        self.unlisted.clear()
        for kind, offset, body in records.read(path):
            if kind in (TASK, RESULT):
                run.add_result(body)
                self.failures.pop(body[records.KEY], None)
            elif kind == DAMAGE:
                run.add_damage(offset)
            else:
                self._read_note(run, kind, body)
        run.finish()
        if run.state == "finished":
            # The earlier failures that it did not meet again are no longer among the items.
            self.failures = {key: facts for key, facts in self.failures.items() if facts["run"] == run.number}
        self._failure_bytes = sum(facts["size"] for facts in self.failures.values())
        return run

    def _read_note(self, run: RunHistory, kind: int, body: bytes) -> None:
        facts = records.facts(body)
        if not facts:
            return
        run.add_note(kind, facts)
        if kind == FAILURE:
            self._add_failure(facts | {"run": run.number, "size": len(body)})

    def _add_failure(self, facts: Facts) -> None:
        key = bytes.fromhex(facts["key"])
        if key in self.failures:
            self._failure_bytes -= self.failures.pop(key)["size"]
        self._failure_bytes += facts["size"]
        if self._failure_bytes > _FAILURE_BYTES:
            error = _without_item(facts)
            if error in self.unlisted:
                self.unlisted[error] += 1
                return
            if len(self.unlisted) >= _MOST_ERRORS:
                self.unlisted[_OTHER_ERRORS] += 1
                return
            self.unlisted[error] = 0  # This one is kept as the example of its error.
        self.failures[key] = facts


def read(folder: Path) -> History | None:
    paths = records.paths(folder)
    return History(folder, paths) if paths else None


def describe(history: History) -> Facts:
    """As JSON data. The counts are about the latest run's items."""
    latest = history.runs[-1]
    statistics = latest.statistics
    failures = _listed_failures(history)
    running_tasks = _running_tasks(latest)
    running = 0
    seconds_left = None
    if latest.state == "running":
        running = latest.progress.get("running") or 0
        longest = max((task["seconds"] for task in running_tasks), default=0.0)
        seconds_left = statistics.seconds_left(latest.seconds, longest)
    slowest = _notable(history, "tasks", "seconds", "peak_memory")
    longest_task = slowest[0]["seconds"] if slowest else 0.0
    return {
        "kind": "map",
        "folder": str(history.folder),
        "function": _signature(history),
        "state": latest.state,
        "total": statistics.total,
        "done": statistics.succeeded + statistics.skipped,
        "failed": len(failures) + history.unlisted.total(),
        "remaining": statistics.remaining,
        "running": running,
        "recorded": sum(run.statistics.succeeded for run in history.runs),
        "watched": _watched(history),
        "per_second": statistics.rate(latest.seconds),
        "seconds_left": seconds_left,
        "running_tasks": running_tasks,
        "errors": _groups(failures, history.unlisted),
        "failures": failures,
        "cost": cost_of([run.statistics for run in history.runs]),
        "next_time": advice([(run.statistics, run.peaks) for run in history.runs], longest_task),
        "slowest": slowest,
        "largest": _notable(history, "largest", "peak_memory", "seconds"),
        "runs": [_describe_run(run) for run in history.runs],
    }


def describe_unstarted(folder: Path, function: Facts | None, total: int) -> Facts:
    """The same for a detached map that has no journal yet."""
    lists = "running_tasks", "errors", "failures", "slowest", "largest", "runs"
    return {
        "kind": "map",
        "folder": str(folder),
        "function": _signature_of(function),
        "state": "queued",
        "total": total,
        "remaining": total,
        **dict.fromkeys(["done", "failed", "running", "recorded"], 0),
        "watched": {"fully": 0, "partly": 0, "not": 0, "unwatched": []},
        "per_second": None,
        "seconds_left": None,
        "cost": cost_of([]),
        "next_time": advice([(Statistics(), Peaks())], 0.0),
        **{name: [] for name in lists},
    }


def _watched(history: History) -> Facts:
    """How many recorded results had their tasks watched, and what kept the others from that."""
    watched = [run for run in history.runs if run.header.get("version") not in (1, 2)]
    partly = sum(run.progress.get("partly_watched") or 0 for run in watched)
    return {
        "fully": sum(run.statistics.succeeded for run in watched) - partly,
        "partly": partly,
        "not": sum(run.statistics.succeeded for run in history.runs if run not in watched),
        "unwatched": sorted({name for run in watched for name in run.progress.get("unwatched") or ()}),
    }


def _listed_failures(history: History) -> list[Facts]:
    """The latest run's come first."""
    failures = sorted(history.failures.values(), key=lambda failure: (-failure["run"], failure["index"]))
    return [{name: failure.get(name) for name in _FAILURE_FIELDS} for failure in failures]


def _running_tasks(run: RunHistory) -> list[Facts]:
    if run.state == "finished":
        return []
    return [
        {
            "index": index,
            "item": None if index is None else item,
            "host": host,
            "seconds": round(run.seconds - start, 3),
        }
        for start, index, item, host in run.running.values()
    ]


def _without_item(failure: Facts) -> str:
    """Its error, without the item's own text."""
    error = str(failure["error"])
    item = failure["item"]
    if not item or item not in error:
        return error
    return re.sub(rf"(?<!\w)(?<!status ){re.escape(item)}(?!\w)", "ITEM", error)


def _groups(failures: list[Facts], unlisted: Counter[str]) -> list[Facts]:
    """Commonest first. Errors are alike if they are equal, or differ only by naming their items."""
    equal = Counter(failure["error"] for failure in failures)
    members_of: dict[str, list[Facts]] = {error: [] for error, count in unlisted.items() if count}
    for failure in failures:
        error = failure["error"] if equal[failure["error"]] > 1 else _without_item(failure)
        members_of.setdefault(error, []).append(failure)
    groups: list[Facts] = []
    for error, members in members_of.items():
        count = len(members) + unlisted[error]
        if members and count == 1:
            error = members[0]["error"]  # An error that stands alone may name its item.
        hosts = sorted({member["host"] for member in members} - {""})
        groups.append({"error": error, "count": count, "hosts": hosts, "examples": members[:_ITEMS_SHOWN]})
    return sorted(groups, key=lambda group: -group["count"])


def _signature(history: History) -> str:
    """That of the latest run whose header is whole, such as `__main__.fetch(..., token=...)`."""
    headers = [run.header for run in history.runs if run.header]
    return _signature_of(headers[-1]["function"] if headers else None)


def _signature_of(function: Facts | None) -> str:
    if not function:
        return "unknown"
    name = str(function.get("name", "unknown"))
    if function.get("title"):
        return str(function["title"])
    if name == _COMMAND_FUNCTION:
        return "a shell command"
    if name == HYDRA_FUNCTION:
        return "a Hydra sweep"
    given = [f"{argument}=..." if argument else "..." for argument in function.get("given", ())]
    return f"{name}({', '.join(given)})" if given else name


def _notable(history: History, which: str, measure: str, other_measure: str) -> list[Facts]:
    """The tasks of all runs that are highest by this measure."""
    rows: list[list[Any]] = []
    for run in history.runs:
        rows += run.notable.get(which) or []
    rows.sort(reverse=True)
    tasks = []
    for value, index, item, host, *more in rows[:_LISTED]:
        other_value = more[0] if more else 0  # The rows of format 1 have no memory.
        tasks.append({measure: value, "index": index, "item": item, "host": host, other_measure: other_value})
    return tasks


def _describe_run(run: RunHistory) -> Facts:
    statistics = run.statistics
    began = run.header.get("began")
    if began:
        began = datetime.fromtimestamp(began, UTC).isoformat(timespec="seconds")
    busy = statistics.share_busy()
    return {
        "run": run.number,
        "state": run.state,
        "began": began,
        "seconds": round(run.seconds, 3),
        "done": statistics.succeeded,
        "failed": statistics.failed,
        "nodes": statistics.hosts(),
        "set_aside": sorted({pool.host for pool in statistics.pools.values() if pool.set_aside}),
        "cores": statistics.most_cores(),
        "busy": None if busy is None else round(busy, 4),
        "peak_memory": run.peak_memory,
        "damaged_at": run.damage,
    }
