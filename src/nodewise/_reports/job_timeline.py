"""Lays out a job's attempts along one bar, which leaves out the time in the queue."""

from typing import NamedTuple

from .._jobs.record import Event
from .._jobs.report import first_line
from . import job_text
from .job_text import Facts

WIDTH = 1000

_MOST_WARNINGS = 50  # Each attempt shows this many.
_TICK_SPACING = 3  # Saves that are closer than this share a tick.
_LABEL_WIDTH = 130
_LABEL_SPACING = 150


class AttemptBar(NamedTuple):
    kind: str  # It is "kept" or "lost".
    x: float
    width: float


class DrawnAttempt(NamedTuple):
    number: int
    x: float
    began: str
    ending: str
    bars: list[AttemptBar]
    warnings: list[tuple[float, str]]  # Each has its place and its text.


class JobTimeline(NamedTuple):
    attempts: list[DrawnAttempt]
    labelled: list[DrawnAttempt]  # These have room for a label.
    saves: list[int]


class _Axis(NamedTuple):
    origin: float  # This time lies at the left edge.
    scale: float

    def x(self, time: float) -> float:
        return round(min(WIDTH, max(0.0, (time - self.origin) * self.scale)), 1)


def lay_out(facts: Facts) -> JobTimeline:
    drawn = []
    saves = set()
    for number, (attempt, axis) in enumerate(zip(facts["attempts"], _axes(facts), strict=True), 1):
        events = [Event(**event) for event in attempt["events"][:_MOST_WARNINGS]]
        drawn.append(
            DrawnAttempt(
                number=number,
                x=axis.x(attempt["started"]),
                began=job_text.clock(attempt["started"]),
                ending=job_text.ending_of(attempt, job_text.is_live(facts, number)),
                bars=_bars(attempt, axis),
                warnings=[(axis.x(event.time), first_line(event)) for event in events],
            )
        )
        for save in attempt["saves"]:
            saves.add(round(axis.x(save["time"]) / _TICK_SPACING) * _TICK_SPACING)
    return JobTimeline(drawn, _with_room_for_labels(drawn), sorted(saves))


def _axes(facts: Facts) -> list[_Axis]:
    """One for each attempt. Each wait in the queue moves the origin on by as much, and so takes no room."""
    scale = WIDTH / (facts["seconds"] or 1)
    axes = []
    origin = 0.0
    before = None
    for attempt in facts["attempts"]:
        if before is None:
            origin = attempt["started"]
        elif attempt["requeue"] != before["requeue"]:
            origin += attempt["started"] - before["seen"]
        axes.append(_Axis(origin, scale))
        before = attempt
    return axes


def _bars(attempt: Facts, axis: _Axis) -> list[AttemptBar]:
    """Its steps were kept from the first one until some time, and those after that may have been lost."""
    first_step = attempt["first_step"] or attempt["seen"]
    kept_until = max(first_step, attempt["kept_until"] or first_step)
    has_lost_the_rest = attempt["outcome"] in ("failed", "interrupted") or not attempt["kept_until"]
    left = axis.x(first_step)
    middle = axis.x(kept_until)
    right = axis.x(attempt["seen"]) if has_lost_the_rest else middle
    bars = []
    if middle > left:
        bars.append(AttemptBar("kept", left, max(middle - left, 1)))
    if right > middle or attempt["outcome"] == "failed":  # A failure is shown even if it cost no time.
        bars.append(AttemptBar("lost", middle, max(right - middle, 1)))
    return bars


def _with_room_for_labels(attempts: list[DrawnAttempt]) -> list[DrawnAttempt]:
    labelled = []
    free_from = 0.0
    for attempt in attempts:
        if free_from <= attempt.x < WIDTH - _LABEL_WIDTH:
            labelled.append(attempt)
            free_from = attempt.x + _LABEL_SPACING
    return labelled
