"""The page of a map, whose size does not grow with the tasks."""

from .._tasks.reporting.history import History
from .._tasks.reporting.run_history import Facts
from . import map_text, pages
from .map_timeline import Plot

_MOST_PLOTS = 8
_MOST_FAILURES = 200
_MOST_GROUPS = 50


def render(history: History, facts: Facts) -> str:
    groups = facts["errors"][:_MOST_GROUPS]
    return pages.render(
        "map.html",
        title=facts["folder"],
        facts=facts,
        headline=map_text.headline(facts),
        cost=f"{map_text.cost_line(facts)} {map_text.advice_line(facts)}".strip(),
        running_title=map_text.running_title(facts),
        runs=_runs(history, facts),
        groups=groups,
        failures=_shown_failures(groups, facts["failures"]),
    )


def _runs(history: History, facts: Facts) -> list[tuple[str, Plot | None]]:
    """A line about each, newest first. The latest of those that ran any task have a plot."""
    plotted = [run for run in history.runs if run.statistics.last > 0][-_MOST_PLOTS:]
    runs = []
    for run, about in zip(history.runs, facts["runs"], strict=True):
        plot = Plot(run) if run in plotted else None
        runs.append((map_text.run_line(about), plot))
    return runs[::-1]


def _shown_failures(groups: list[Facts], failures: list[Facts]) -> list[Facts]:
    """The examples of each error come first, so that a common error cannot crowd out a rare one."""
    examples = []
    for group in groups:
        examples += group["examples"]
    others = [failure for failure in failures[: 2 * _MOST_FAILURES] if failure not in examples]
    return (examples + others)[:_MOST_FAILURES]
