"""`nodewise status` for a map, as text."""

from typing import Any

from ..._base.text import byte_size, clip, counted, duration, listed, printable

_GROUPS_SHOWN, _RUNNING_SHOWN, _OUTPUT_LINES = 20, 10, 5


def headline(facts: dict[str, Any]) -> str:
    of = "" if facts["total"] is None else f" of {facts['total']:,}"
    parts = [f"{facts['done']:,}{of} done", f"{facts['failed']:,} failed"]
    if facts["state"] == "running":
        parts.append(f"{facts['running']:,} running")
    if facts["seconds_left"] is not None:
        parts.append(f"about {duration(facts['seconds_left'])} left")
    return f"{facts['state']}: {', '.join(parts)}"


def run_line(run: dict[str, Any]) -> str:
    line = f"run {run['run']}, {run['began'] or 'undated'}, {run['state']}: {run['done']:,} done"
    line += f" and {run['failed']:,} failed" if run["failed"] else ""
    line += f" in {duration(run['seconds'])}"
    if run["busy"] is not None:
        line += f"; {counted(run['cores'], 'core')} on {counted(len(run['nodes']), 'node')}, {run['busy']:.0%} busy"
    if run["set_aside"]:
        line += f"; {listed(run['set_aside'])} set aside as broken"
    if run["damaged_at"]:
        line += f"; its journal is damaged at byte {run['damaged_at'][0]}, so some items will run again"
    return line


def running_title(facts: dict[str, Any]) -> str:
    return "Running now" if facts["state"] == "running" else "Running when it ended"


def _task(task: dict[str, Any]) -> str:
    what = "setup" if task["index"] is None else f"item {task['index']} ({clip(task['item'], 2000)})"
    return what + (f" on {task['host']}" if task["host"] else "")


def render(facts: dict[str, Any]) -> str:
    lines = [f"{facts['folder']}: {facts['function']}", headline(facts), ""]
    lines += [run_line(run) for run in facts["runs"]]
    if largest := facts["largest"]:
        lines.append(
            f"The highest peak memory was {byte_size(largest[0]['peak_memory'])}, of {_task(largest[0])}."
        )
    if running := facts["running_tasks"]:
        lines += ["", f"{running_title(facts)}, longest first:"]
        lines += [f"  {_task(task)}, for {duration(task['seconds'])}" for task in running[:_RUNNING_SHOWN]]
    if groups := facts["errors"]:
        lines += ["", "Failures:"]
    for group in groups[:_GROUPS_SHOWN]:
        lines.append(f"  {counted(group['count'], 'task')}: {group['error']}")
        for failure in group["examples"]:
            lines.append(f"    {_task(failure)}")
            lines += [
                f"      | {clip(line, 300)}"
                for line in (failure["output"] or "").splitlines()[-_OUTPUT_LINES:]
            ]
        if more := group["count"] - len(group["examples"]):
            lines.append(
                f"    and {more:,} more" + (f", on {listed(group['hosts'])}" if group["hosts"] else "")
            )
    if groups[_GROUPS_SHOWN:]:
        lines.append(f"  and {len(groups) - _GROUPS_SHOWN:,} more errors, which --json lists")
    return "\n".join(map(printable, lines))
