"""Jobs in words: the text of `nodewise jobs` and `nodewise status JOB`, and the phrases that a job's page shares."""

import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from .._base.text import counted, duration, listed, printable, table
from .._jobs.record import Event
from .._jobs.report import first_line
from .plots import number_text

Facts = dict[str, Any]

PARTS = {
    "data": "waiting for data",
    "compute": "computing",
    "others": "waiting for the others",
    "unsplit": "computing or waiting",
    "paused": "saving, or in once",
}
ATTEMPT_COLUMNS = ["attempt", "began", "lasted", "ranks", "from step", "saves", "end"]

_EVENTS_SHOWN = 20
_RANKS_SHOWN = 8
_VALUES_LISTED = 3  # in a row of `nodewise jobs`


class RankTime(NamedTuple):
    """Where one rank's time went."""

    rank: int
    host: str
    shares: dict[str, float]  # It has each part that was measured in this job.
    ratio: float  # This is the share of its own work, divided by the median rank's.


def render_list(jobs: Sequence[Facts]) -> str:
    if not jobs:
        return "You have no recent job."
    rows = [["id", "name", "state", "attempts", "step", "logged", "map", "reason"]]
    for job in jobs:
        values = [f"{name}={number_text(value)}" for name, value in job["last_logged"].items()]
        known = [job["id"], job["name"], job["state"], str(job["attempts"]), progress_of(job)]
        rows.append([*known, listed(values, _VALUES_LISTED), job.get("map") or "", job["reason"] or ""])
    for column in map(rows[0].index, ["logged", "map"]):
        if not any(row[column] for row in rows[1:]):
            for row in rows:
                del row[column]
    return "\n".join(table(rows))


def render(facts: Facts) -> str:
    lines = [f"job {facts['id']} {facts['name']}", headline(facts)]
    lines += _logged_lines(facts)
    if facts["attempts"]:
        lines += ["", *table([ATTEMPT_COLUMNS, *attempt_rows(facts)])]
        lines += _event_lines(facts)
        lines += _rank_lines(facts)
    elif facts["logged"] or facts["maps"]:
        lines += ["", f"`nodewise logs {facts['id']}` shows its output."]
    else:
        lines += ["", f"It has recorded no attempt. `nodewise logs {facts['id']}` shows its output."]
    return "\n".join(map(printable, lines))


def _logged_lines(facts: Facts) -> list[str]:
    lines = []
    if facts["skipped"]:
        lines.append(f"Skipped steps: {listed([str(step) for step in facts['skipped']], _EVENTS_SHOWN)}")
    rows = [["logged", "last value", "at step"]]
    for name, points in facts["logged"].items():
        step, value = points[-1]
        rows.append([name, number_text(value), f"{step:,}"])
    if facts["logged"]:
        lines += ["", *table(rows)]
    return lines


def _event_lines(facts: Facts) -> list[str]:
    events = [Event(**event) for attempt in facts["attempts"] for event in attempt["events"]]
    if not events:
        return []
    return ["", *(f"{clock(event.time)}  {first_line(event)}" for event in events[-_EVENTS_SHOWN:])]


def _rank_lines(facts: Facts) -> list[str]:
    ranks = busiest(facts["ranks"])
    if not ranks:
        return []
    rows = [["rank", "host", *measured_parts(facts["ranks"]).values()]]
    for rank in ranks[:_RANKS_SHOWN]:
        shares = [f"{share:.0%}" for share in rank.shares.values()]
        rows.append([str(rank.rank), rank.host, *shares])
    lines = ["", *table(rows)]
    if len(ranks) > _RANKS_SHOWN:
        lines.append(f"These are the {_RANKS_SHOWN} busiest of {len(ranks):,}. --json has them all.")
    return lines


def measured_parts(ranks: Sequence[Facts]) -> dict[str, str]:
    """On GPUs, computing is not always told apart from waiting for the others."""
    parts = dict(PARTS)
    if not any(rank.get("unsplit") for rank in ranks):
        del parts["unsplit"]
    elif not any(rank["compute"] for rank in ranks):
        del parts["compute"]
    return parts


def busiest(ranks: Sequence[Facts]) -> list[RankTime]:
    """The ranks, by the share of their own work. The others wait for those that come first."""
    if not ranks:
        return []
    parts = measured_parts(ranks)
    all_shares = [_shares(rank, parts) for rank in ranks]
    median = statistics.median_low(map(_own_work, all_shares))
    times = []
    for rank, shares in zip(ranks, all_shares, strict=True):
        ratio = _own_work(shares) / median if median else 1.0
        times.append(RankTime(rank["rank"], rank["host"], shares, ratio))
    return sorted(times, key=lambda rank: -rank.ratio)


def _shares(rank: Facts, parts: dict[str, str]) -> dict[str, float]:
    total = sum(rank.get(part, 0) for part in parts) or 1
    return {part: rank.get(part, 0) / total for part in parts}


def _own_work(shares: dict[str, float]) -> float:
    """The most that it can be, so that no rank seems slow for what was not measured."""
    return shares["data"] + shares.get("compute", 0) + shares.get("unsplit", 0)


def clock(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).astimezone().strftime("%a %d %b %H:%M:%S")


def headline(facts: Facts) -> str:
    parts = []
    if facts["attempts"]:
        parts.append(f"{counted(len(facts['attempts']), 'attempt')} in {duration(facts['seconds'])}")
    progress = progress_of(facts)
    if progress:
        parts.append(progress)
    if facts["maps"] > 1:
        parts.append(counted(facts["maps"], "map"))
    if facts["goodput"] is not None:
        parts.append(f"goodput {facts['goodput']:.0%}")
    line = str(facts["state"])
    if facts["reason"]:
        line += f" ({facts['reason']})"
    if parts:
        line += f": {', '.join(parts)}"
    return line


def progress_of(job: Facts) -> str:
    step = job["step"]
    if step is None:
        return ""
    if step != job["tasks_done"]:
        return f"step {step:,}"
    if job["tasks_total"] is None:
        return f"{step:,} tasks"
    return f"{step:,}/{job['tasks_total']:,} tasks"


def ending_of(attempt: Facts, is_live: bool) -> str:
    cause = first_line(Event(**attempt["cause"])) if attempt["cause"] else ""
    if attempt["outcome"] == "unfinished":
        return f"stopped in good order. {cause}" if cause else "stopped in good order"
    if cause:
        return cause
    if attempt["outcome"]:
        return str(attempt["outcome"])
    return "running" if is_live else "ended without a word"


def is_live(facts: Facts, number: int) -> bool:
    """Whether the attempt with this number, counted from 1, is the one that is running."""
    return bool(facts["state"] == "RUNNING" and number == len(facts["attempts"]))


def attempt_rows(facts: Facts) -> list[list[str]]:
    """The cells under ATTEMPT_COLUMNS."""
    rows = []
    for number, attempt in enumerate(facts["attempts"], 1):
        began = clock(attempt["started"])
        lasted = duration(max(0, attempt["seen"] - attempt["started"]))
        ranks = str(len(attempt["hosts"]) or "-")
        resumed = "-" if attempt["resumed"] is None else f"{attempt['resumed']:,}"
        ending = ending_of(attempt, is_live(facts, number))
        rows.append([str(number), began, lasted, ranks, resumed, _saves(attempt["saves"]), ending])
    return rows


def _saves(saves: Sequence[Facts]) -> str:
    if not saves:
        return "none"
    return f"{len(saves)}, up to step {saves[-1]['step']:,}"
