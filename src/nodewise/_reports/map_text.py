"""A map's report in words: the text of `nodewise status FOLDER`, and the phrases that its page shares."""

from .._base.text import byte_size, clip, counted, duration, listed, printable
from .._tasks.reporting.run_history import Facts

_GROUPS_SHOWN = 20
_RUNNING_SHOWN = 10
_OUTPUT_LINES = 5


def render(facts: Facts) -> str:
    lines = [f"{facts['folder']}: {facts['function']}", headline(facts), *_driver_lines(facts), ""]
    lines += [run_line(run) for run in facts["runs"]]
    if facts["recorded"]:
        lines.append(watched_line(facts))
    if facts["largest"]:
        largest = facts["largest"][0]
        lines.append(f"The highest peak memory was {byte_size(largest['peak_memory'])}, of {_task(largest)}.")
    lines += filter(None, [cost_line(facts), advice_line(facts)])
    if facts["running_tasks"]:
        lines += ["", f"{running_title(facts)}, longest first:"]
        for task in facts["running_tasks"][:_RUNNING_SHOWN]:
            lines.append(f"  {_task(task)}, for {duration(task['seconds'])}")
    groups = facts["errors"]
    if groups:
        lines += ["", "Failures:"]
    for group in groups[:_GROUPS_SHOWN]:
        lines += _group_lines(group)
    if len(groups) > _GROUPS_SHOWN:
        lines.append(f"  and {len(groups) - _GROUPS_SHOWN:,} more errors, which --json lists")
    return "\n".join(map(printable, lines))


def _driver_lines(facts: Facts) -> list[str]:
    driver = facts.get("driver")
    if not driver or not driver["job"]:
        return []
    waits = f", which waits ({driver['reason']})" if driver["reason"] else ""
    return [f"Its driver is job {driver['job']}{waits}.", *(driver["error"] or "").splitlines()]


def headline(facts: Facts) -> str:
    of_total = "" if facts["total"] is None else f" of {facts['total']:,}"
    parts = [f"{facts['done']:,}{of_total} done", f"{facts['failed']:,} failed"]
    if facts["state"] == "running":
        parts.append(f"{facts['running']:,} running")
    if facts["seconds_left"] is not None:
        parts.append(f"about {duration(facts['seconds_left'])} left")
    return f"{facts['state']}: {', '.join(parts)}"


def run_line(run: Facts) -> str:
    line = f"run {run['run']}, {run['began'] or 'undated'}, {run['state']}: {run['done']:,} done"
    if run["failed"]:
        line += f" and {run['failed']:,} failed"
    line += f" in {duration(run['seconds'])}"
    if run["busy"] is not None:
        cores = counted(run["cores"], "core")
        nodes = counted(len(run["nodes"]), "node")
        line += f"; {cores} on {nodes}, {run['busy']:.0%} busy"
    if run["set_aside"]:
        line += f"; {listed(run['set_aside'])} set aside as broken"
    if run["damaged_at"]:
        line += f"; its journal is damaged at byte {run['damaged_at'][0]}, so some items will run again"
    return line


def cost_line(facts: Facts) -> str:
    cost = facts["cost"]
    if not cost["core_hours_used"]:
        return ""
    line = f"Core-hours: {_hours(cost['core_hours_used'])} used, {_hours(cost['core_hours_idle'])} idle."
    if cost["gib_hours_used"] is not None:
        used, idle = _hours(cost["gib_hours_used"]), _hours(cost["gib_hours_idle"])
        line += f" Memory-hours, in GiB: {used} used, {idle} idle."
    return line


def advice_line(facts: Facts) -> str:
    advice = facts["next_time"]
    parts = []
    if advice["mem_per_task"]:
        parts.append(f"mem_per_task={_as_option(advice['mem_per_task'])}")
    if advice["mem_for_the_largest"]:
        parts.append(f"{_as_option(advice['mem_for_the_largest'])} for the few largest tasks")
    if advice["minutes"]:
        parts.append(f"jobs of at least {advice['minutes']:,} minutes")
    if advice["cores"]:
        parts.append(f"about {counted(advice['cores'], 'core')} in all")
    return f"Next time, ask for {', and '.join(parts)}." if parts else ""


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" if hours >= 0.001 else f"{hours:.5f}"


def _as_option(size: int) -> str:
    """As `mem_per_task` and sbatch take it."""
    return f"{size >> 30}G" if size % (1 << 30) == 0 else f"{size >> 20}M"


def watched_line(facts: Facts) -> str:
    watched = facts["watched"]
    line = f"Reads and writes were fully watched for {watched['fully']:,} of {counted(facts['recorded'], 'result')}."
    if watched["partly"]:
        line += f" For {watched['partly']:,}, these could not be watched: {listed(watched['unwatched'])}."
    if watched["not"]:
        line += f" An earlier release recorded {watched['not']:,}."
    return line


def running_title(facts: Facts) -> str:
    return "Running now" if facts["state"] == "running" else "Running when it ended"


def _task(task: Facts) -> str:
    what = "setup" if task["index"] is None else f"item {task['index']} ({clip(task['item'], 2000)})"
    return f"{what} on {task['host']}" if task["host"] else what


def _group_lines(group: Facts) -> list[str]:
    """One error, with its examples and the end of what each printed."""
    lines = [f"  {counted(group['count'], 'task')}: {group['error']}"]
    for failure in group["examples"]:
        lines.append(f"    {_task(failure)}")
        output = failure["output"] or ""
        lines += [f"      | {clip(line, 300)}" for line in output.splitlines()[-_OUTPUT_LINES:]]
    more = group["count"] - len(group["examples"])
    if more:
        where = f", on {listed(group['hosts'])}" if group["hosts"] else ""
        lines.append(f"    and {more:,} more{where}")
    return lines
