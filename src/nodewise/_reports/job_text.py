"""A job's report in words: the text of `nodewise status JOB`, and the phrases that its page shares."""

import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ..._base.text import counted, duration, printable, table
from ..record import Event
from .report import first_line

PARTS = {
    "data": "waiting for data",
    "compute": "computing",
    "others": "waiting for the others",
    "paused": "saving, or in once",
}


def shares(rank: dict[str, Any]) -> dict[str, float]:
    total = sum(rank[part] for part in PARTS) or 1
    return {part: rank[part] / total for part in PARTS}


def busiest(ranks: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], float]]:
    """The ranks, each with its own part of the time against the median's. Others wait for those that come first."""
    own = [shares(rank)["data"] + shares(rank)["compute"] for rank in ranks]
    median = statistics.median_low(own) if own else 0
    return sorted(
        zip(ranks, (part / median if median else 1 for part in own), strict=True), key=lambda pair: -pair[1]
    )


def clock(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).astimezone().strftime("%a %d %b %H:%M:%S")


def headline(facts: dict[str, Any]) -> str:
    parts = []
    if facts["attempts"]:
        parts.append(f"{counted(len(facts['attempts']), 'attempt')} in {duration(facts['seconds'])}")
    if progress := progress_of(facts):
        parts.append(progress)
    if facts["goodput"] is not None:
        parts.append(f"goodput {facts['goodput']:.0%}")
    return (
        str(facts["state"])
        + (f" ({facts['reason']})" if facts["reason"] else "")
        + (": " if parts else "")
        + ", ".join(parts)
    )


def progress_of(row: dict[str, Any]) -> str:
    if row["tasks_done"] is not None and row["step"] == row["tasks_done"]:
        return (
            f"{row['step']:,}" + ("" if row["tasks_total"] is None else f"/{row['tasks_total']:,}") + " tasks"
        )
    return "" if row["step"] is None else f"step {row['step']:,}"


def ending_of(attempt: dict[str, Any], is_live: bool) -> str:
    cause = first_line(Event(**attempt["cause"])) if attempt["cause"] else ""
    if attempt["outcome"] == "unfinished":
        return "stopped in good order" + (cause and f". {cause}")
    return str(cause or attempt["outcome"] or ("running" if is_live else "ended without a word"))


def attempt_rows(facts: dict[str, Any]) -> list[list[str]]:
    rows = [["attempt", "began", "lasted", "ranks", "from step", "saves", "end"]]
    for number, each in enumerate(facts["attempts"], 1):
        is_live = facts["state"] == "RUNNING" and number == len(facts["attempts"])
        saves = f"{len(each['saves'])}, up to step {each['saves'][-1]['step']:,}" if each["saves"] else "none"
        began = [str(number), clock(each["started"]), duration(max(0, each["seen"] - each["started"]))]
        start = "-" if each["resumed"] is None else f"{each['resumed']:,}"
        rows.append([*began, str(len(each["hosts"]) or "-"), start, saves, ending_of(each, is_live)])
    return rows


def render(facts: dict[str, Any]) -> str:
    lines = [f"job {facts['id']} {facts['name']}", headline(facts), ""]
    if not facts["attempts"]:
        lines.append(f"It has recorded no attempt. `nodewise logs {facts['id']}` shows its output.")
        return "\n".join(map(printable, lines))
    lines += table(attempt_rows(facts))
    if events := [Event(**event) for each in facts["attempts"] for event in each["events"]]:
        lines += ["", *(f"{clock(event.time)}  {first_line(event)}" for event in events[-20:])]
    if ranks := busiest(facts["ranks"]):
        rows = [
            [str(rank["rank"]), rank["host"], *(f"{share:.0%}" for share in shares(rank).values())]
            for rank, _ in ranks[:8]
        ]
        lines += ["", *table([["rank", "host", *PARTS.values()], *rows])]
        lines += [f"These are the 8 busiest of {len(ranks):,}. --json has them all."] if ranks[8:] else []
    return "\n".join(map(printable, lines))
