"""The body of a job's page: did it finish, what went wrong and when, who was slow, and how much time was useful."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..._base.text import counted, duration, listed
from ..record import Event
from . import report, summary
from .markup import escape, table

_WIDTH = 1000
_MOST_RANKS, _MOST_EVENTS, _MOST_ATTEMPTS = 12, 12, 12  # shown at once; the rest are folded away
_STYLE = """<style>
.kept, .compute { fill: var(--good) } .lost { fill: var(--bad) } .start, .others { fill: #b9c2ce }
.data, .warning { fill: #e8a013 } .paused { fill: #8a63c7 } .save { stroke: var(--ink) }
.key svg { display: inline; width: 10px; height: 10px; margin-right: .3em } .key span { margin-right: 1.2em }
td:not(:last-child) { white-space: nowrap; min-width: 0 } td svg { height: 14px; min-width: 24em }
</style>"""


def body(facts: dict[str, Any]) -> str:
    parts = [_STYLE, f"<p class=headline>{escape(summary.headline(facts))}</p>"]
    if not facts["attempts"]:
        return "\n".join([*parts, "<p>It has recorded no attempt.</p>"])
    key = {
        "kept": "steps that were kept",
        "lost": "time that was lost",
        "start": "starting and stopping",
        "warning": "a warning",
    }
    parts += [
        "<h2>Timeline</h2>",
        _timeline(facts),
        _key(key, "Ticks below the bar are saves. Time in the queue is left out."),
    ]
    if rows := list(_incidents(facts)):
        parts += [
            "<h2>What went wrong</h2>",
            _repeat_offenders(facts),
            _folded(["When", "Attempt", "What"], rows[::-1], _MOST_EVENTS, "earlier"),
        ]
    if ranks := summary.busiest(facts["ranks"]):
        parts += ["<h2>Where the ranks' time went</h2>", _ranks(ranks)]
    head, *attempts = summary.attempt_rows(facts)
    rows = [list(map(escape, row)) for row in reversed(attempts)]
    return "\n".join(
        [
            *parts,
            "<h2>Attempts</h2>",
            _folded([name.capitalize() for name in head], rows, _MOST_ATTEMPTS, "earlier"),
        ]
    )


def _folded(head: Sequence[str], rows: list[list[str]], shown: int, word: str) -> str:
    rest = f"<details><summary>{len(rows) - shown:,} {word}</summary>{table(head, rows[shown:])}</details>"
    return table(head, rows[:shown]) + (rest if rows[shown:] else "")


def _key(names: dict[str, str], note: str = "") -> str:
    marks = (
        f'<span><svg><rect class="{kind}" width="10" height="10"/></svg>{name}</span>'
        for kind, name in names.items()
    )
    return f'<p class="quiet key">{"".join(marks)}{note}</p>'


def _events(attempt: dict[str, Any]) -> list[Event]:
    others = [
        event
        for event in attempt["events"]
        if not attempt["cause"] or event["text"] != attempt["cause"]["text"]
    ]
    return [Event(**event) for event in filter(None, [*others, attempt["cause"]])]


def _incidents(facts: dict[str, Any]) -> Iterator[list[str]]:
    for number, attempt in enumerate(facts["attempts"], 1):
        for event in _events(attempt):
            what = escape(report.first_line(event))
            if "\n" in event.text.strip():
                what = f"<details><summary>{what}</summary><pre>{escape(event.text)}</pre></details>"
            yield [summary.clock(event.time), str(number), what]


def _repeat_offenders(facts: dict[str, Any]) -> str:
    hosts = [each["cause"]["host"] for each in facts["attempts"] if each["cause"] and each["cause"]["host"]]
    often = sorted(
        (host for host in set(hosts) if hosts.count(host) > 1), key=lambda host: (-hosts.count(host), host)
    )
    said = ", ".join(f"{host} ({hosts.count(host)} times)" for host in often[:5])
    return f"<p>Nodes that ended more than one attempt: {escape(said)}.</p>" if said else ""


def _timeline(facts: dict[str, Any]) -> str:
    attempts, scale = facts["attempts"], _WIDTH / (facts["seconds"] or 1)
    shapes, saves, labels = [f'<rect class="start" y="14" width="{_WIDTH}" height="36"/>'], set(), []
    origin = attempts[0]["started"]  # the time at the left edge
    free_from = 0.0  # where the next label may begin
    for number, (before, attempt) in enumerate(zip([attempts[0], *attempts], attempts, strict=False), 1):
        if attempt["requeue"] != before["requeue"]:
            origin += attempt["started"] - before["seen"]

        def x(time: float, origin: float = origin) -> float:
            return round(min(_WIDTH, max(0.0, (time - origin) * scale)), 1)

        first = attempt["first_step"] or attempt["seen"]
        kept = max(first, attempt["kept_until"] or first)
        end = (
            attempt["seen"]
            if attempt["outcome"] in ("failed", "interrupted") or not attempt["kept_until"]
            else kept
        )
        title = f"<title>attempt {number}: {escape(summary.ending_of(attempt, facts['state'] == 'RUNNING'))}</title>"
        for kind, left, right in ("kept", x(first), x(kept)), ("lost", x(kept), x(end)):
            if right > left or (kind == "lost" and attempt["outcome"] == "failed"):
                place = f'x="{left}" y="14" width="{max(right - left, 1):.1f}" height="36"'
                shapes.append(f'<rect class="{kind}" {place}>{title}</rect>')
        for event in attempt["events"][:50]:
            mark, said = f"M{x(event['time']) - 5:.1f} 3h10l-5 9z", escape(report.first_line(Event(**event)))
            shapes.append(f'<path class="warning" d="{mark}"><title>{said}</title></path>')
        saves |= {round(x(save["time"]) / 3) * 3 for save in attempt["saves"]}
        if free_from <= (left := x(attempt["started"])) < _WIDTH - 130:
            free_from = left + 150
            labels.append(
                f'<path class="tick" d="M{left} 58v32"/><text x="{left + 4}" y="73">attempt {number}</text>'
            )
            labels.append(f'<text x="{left + 4}" y="88">{summary.clock(attempt["started"])}</text>')
    shapes.append(f'<path class="save" d="{"".join(f"M{place} 51v5" for place in sorted(saves))}"/>')
    useful = ""
    if facts["goodput"] is not None:
        kept_time, all_time = duration(facts["goodput"] * facts["seconds"]), duration(facts["seconds"])
        useful = f"<p>{kept_time} of {all_time} went into steps that were kept.</p>"
    frame = f'viewBox="-6 0 {_WIDTH + 12} 94" role="img" aria-label="Timeline"'
    return f"{useful}<svg {frame}>{''.join(shapes + labels)}</svg>"


def _ranks(ranks: list[tuple[dict[str, Any], float]]) -> str:
    def row(rank: dict[str, Any], ratio: float) -> list[str]:
        bars, left = [], 0.0
        for part, share in summary.shares(rank).items():
            title = f"<title>{summary.PARTS[part]}: {share:.0%}</title>"
            bars.append(f'<rect class="{part}" x="{left:.1%}" width="{share:.1%}" height="14">{title}</rect>')
            left += share
        return [str(rank["rank"]), escape(rank["host"]), f"{ratio:.2f}x", f"<svg>{''.join(bars)}</svg>"]

    slow = [rank for rank, ratio in ranks if ratio >= 1.5]
    verdict = "No rank's own work took 1.5x the median's."
    if slow:
        hosts = list(dict.fromkeys(rank["host"] for rank in slow))
        verdict = f"The others waited for {counted(len(slow), 'rank')} on {escape(listed(hosts))}."
    shown = ranks if len(ranks) <= _MOST_RANKS else [*ranks[: _MOST_RANKS - 1], ranks[len(ranks) // 2]]
    note = f"These are the busiest of {len(ranks):,}, and last the median." if len(shown) < len(ranks) else ""
    rows = [row(*each) for each in shown]
    return f"<p>{verdict}</p>" + table(["Rank", "Node", "Own work", "Time"], rows) + _key(summary.PARTS, note)
