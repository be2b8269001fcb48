"""An array as a table of its elements, and as a page that compares their values."""

from collections import Counter

from .._base.text import counted, printable, table
from . import job_text, pages, plots
from .job_text import Facts

_MOST_COLUMNS = 8  # of logged values, in a terminal
_COLOURS = 10


def headline(facts: Facts) -> str:
    states = Counter(element["state"] for element in facts["elements"])
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    return f"An array of {counted(len(facts['elements']), 'element')}: {counts}"


def render(facts: Facts) -> str:
    names = _names(facts)
    lines = [f"job {facts['id']} {facts['name']}", headline(facts), ""]
    lines += table(_rows(facts, names[:_MOST_COLUMNS]))
    if len(names) > _MOST_COLUMNS:
        lines.append(
            f"These are the first {_MOST_COLUMNS} of {len(names)} names. --html and --json have them all."
        )
    return "\n".join(map(printable, lines))


def render_page(facts: Facts) -> str:
    head, *rows = _rows(facts, _names(facts))
    return pages.render(
        "array.html",
        title=f"Job {facts['id']} {facts['name']}",
        headline=headline(facts),
        head=head,
        rows=list(enumerate(rows)),
        colours=_COLOURS,
        plots=plots.lay_out([(element["id"], element["logged"]) for element in facts["elements"]]),
        size=(plots.WIDTH, plots.HEIGHT),
    )


def _names(facts: Facts) -> list[str]:
    return list(dict.fromkeys(name for element in facts["elements"] for name in element["last_logged"]))


def _rows(facts: Facts, names: list[str]) -> list[list[str]]:
    rows = [["id", "state", "attempts", "step", *names, "reason"]]
    for element in facts["elements"]:
        last = element["last_logged"]
        values = [plots.number_text(last[name]) if name in last else "" for name in names]
        known = [element["id"], element["state"], str(element["attempts"]), job_text.progress_of(element)]
        rows.append([*known, *values, element["reason"] or ""])
    return rows
