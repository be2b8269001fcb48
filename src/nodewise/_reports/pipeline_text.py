"""A folder of maps in words: a line for each stage."""

from typing import Any

from .._base.text import counted, duration, printable, table


def render(facts: dict[str, Any]) -> str:
    rows = [["stage", "state", "done", "failed", "running", "ran for", "left"]]
    for stage in facts["stages"]:
        of_total = "" if stage["total"] is None else f" of {stage['total']:,}"
        left = "" if stage["seconds_left"] is None else f"about {duration(stage['seconds_left'])}"
        counts = [f"{stage['done']:,}{of_total}", f"{stage['failed']:,}", f"{stage['running']:,}"]
        rows.append([stage["folder"], stage["state"], *counts, duration(stage["seconds"]), left])
    title = f"{facts['folder']}: {counted(len(facts['stages']), 'map')}, {facts['state']}"
    return "\n".join(map(printable, [title, "", *table(rows)]))
