"""The page of a job: did it finish, what went wrong and when, who was slow, and how much time was useful."""

from collections import Counter
from typing import NamedTuple

from .._jobs.record import Event
from .._jobs.report import first_line
from . import job_text, job_timeline, pages, plots
from .job_text import Facts, RankTime

_MOST_RANKS = 12
_MOST_OFFENDERS = 5
_SLOW_RATIO = 1.5


class Incident(NamedTuple):
    when: str
    attempt: int
    what: str
    details: str  # It is empty if `what` says it all.


def render(job_id: str, facts: Facts) -> str:
    ranks = job_text.busiest(facts["ranks"])
    slow_ranks = [rank for rank in ranks if rank.ratio >= _SLOW_RATIO]
    return pages.render(
        "job.html",
        title=f"Job {job_id} {facts['name']}",
        job=facts,
        headline=job_text.headline(facts),
        plots=plots.lay_out([("", facts["logged"])], _marks(facts)),
        size=(plots.WIDTH, plots.HEIGHT),
        width=job_timeline.WIDTH,
        timeline=job_timeline.lay_out(facts),
        incidents=_incidents(facts)[::-1],
        repeat_offenders=_repeat_offenders(facts),
        parts=job_text.measured_parts(facts["ranks"]),
        shown_ranks=_shown_ranks(ranks),
        slow_ratio=_SLOW_RATIO,
        slow_ranks=slow_ranks,
        slow_hosts=list(dict.fromkeys(rank.host for rank in slow_ranks)),
        attempt_columns=job_text.ATTEMPT_COLUMNS,
        attempt_rows=job_text.attempt_rows(facts)[::-1],
    )


def _marks(facts: Facts) -> list[tuple[str, int, str]]:
    marks = [("restart", step, f"It started again with step {step:,}.") for step in facts["restarted_at"]]
    marks += [("back", step, f"It went back to step {step:,}.") for step in facts["went_back"]]
    marks += [("skip", step, f"Step {step:,} was skipped.") for step in facts["skipped"]]
    return marks


def _incidents(facts: Facts) -> list[Incident]:
    incidents = []
    for number, attempt in enumerate(facts["attempts"], 1):
        for event in _events(attempt):
            details = event.text if "\n" in event.text.strip() else ""
            incidents.append(Incident(job_text.clock(event.time), number, first_line(event), details))
    return incidents


def _events(attempt: Facts) -> list[Event]:
    """The cause of its end comes last, and only once."""
    events = [Event(**event) for event in attempt["events"]]
    if not attempt["cause"]:
        return events
    cause = Event(**attempt["cause"])
    return [*(event for event in events if event.text != cause.text), cause]


def _repeat_offenders(facts: Facts) -> list[tuple[str, int]]:
    """The nodes that ended more than one attempt, with their counts."""
    causes = [attempt["cause"] for attempt in facts["attempts"] if attempt["cause"]]
    counts = Counter(cause["host"] for cause in causes if cause["host"])
    hosts = [host for host, count in counts.items() if count > 1]
    hosts.sort(key=lambda host: (-counts[host], host))
    return [(host, counts[host]) for host in hosts[:_MOST_OFFENDERS]]


def _shown_ranks(ranks: list[RankTime]) -> list[RankTime]:
    """If there are too many, the busiest ones and the median."""
    if len(ranks) <= _MOST_RANKS:
        return ranks
    return [*ranks[: _MOST_RANKS - 1], ranks[len(ranks) // 2]]
