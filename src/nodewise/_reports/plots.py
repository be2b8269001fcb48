"""Lays out logged values against their steps. A plot has one name, and a line for each run."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._jobs.logged import Point, thinned

WIDTH, HEIGHT = 420, 150  # of the area inside the axes

_MOST_POINTS = 20_000  # on one page
_MOST_MARKS = 200  # of one kind
_LOG_SCALE_FROM = 1000  # the ratio of the highest value to the lowest
_LARGEST = 1e300  # The difference of two such values is still finite.


class Tick(NamedTuple):
    at: float
    label: str


class PlotMark(NamedTuple):
    kind: str  # It is "restart", "back", "skip" or "nan".
    x: float
    text: str


class PlotLine(NamedTuple):
    run: int  # its place among the runs, which gives its colour
    label: str
    path: str  # in SVG's notation. It has a gap where a value is not finite.


class Plot(NamedTuple):
    name: str
    caption: str
    lines: list[PlotLine]
    marks: list[PlotMark]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class _Scale(NamedTuple):
    low: float
    high: float
    is_log: bool = False

    def share(self, value: float) -> float:
        if self.high == self.low:
            return 0.5
        if self.is_log:
            return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return (value - self.low) / (self.high - self.low)

    def round_values(self, least_gap: float = 0) -> list[float]:
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: len(powers) // 6 + 1]]
        rough = max((self.high - self.low) / 5, least_gap)
        if self.high == self.low or rough < 1 / _LARGEST:
            return [self.low]
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
        first = math.ceil(self.low / gap)
        values = (count * gap for count in range(first, first + 6))
        return [value for value in values if self.low <= value <= self.high]


def number_text(value: float | str) -> str:
    """A value from the facts, where those that are not finite are words already."""
    if isinstance(value, str):
        return value
    if value.is_integer() and abs(value) < 1e12:
        return f"{int(value):,}"
    return f"{value:.5g}"


def lay_out(
    runs: Sequence[tuple[str, dict[str, list[list[float | str]]]]], marks: Sequence[tuple[str, int, str]] = ()
) -> list[Plot]:
    """Each run has its label and its logged values. Each mark has its kind, its step and its text."""
    names = list(dict.fromkeys(name for _, logged in runs for name in logged))
    room = max(16, _MOST_POINTS // max(1, sum(len(logged) for _, logged in runs)))
    plots = []
    for name in names:
        curves = {}
        for place, (_, logged) in enumerate(runs):
            if logged.get(name):
                curves[place] = thinned([(int(step), float(value)) for step, value in logged[name]], room)
        caption = ""
        if len(runs) == 1:
            step, value = runs[0][1][name][-1]
            caption = f"{number_text(value)} at step {int(step):,}"
        plots.append(_plot(name, caption, curves, [label for label, _ in runs], marks))
    return plots


def _plot(
    name: str,
    caption: str,
    curves: dict[int, list[Point]],
    labels: Sequence[str],
    marks: Sequence[tuple[str, int, str]],
) -> Plot:
    points = [point for curve in curves.values() for point in curve]
    steps = _Scale(min(step for step, _ in points), max(step for step, _ in points))
    finite = [_drawable(value) for _, value in points if math.isfinite(value)]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    values = _Scale(low, high, is_log=low > 0 and high / low >= _LOG_SCALE_FROM)

    all_marks = list(marks)
    for place, curve in curves.items():
        all_marks += _not_finite(curve, labels[place])
    lines = [PlotLine(place, labels[place], _path(curve, steps, values)) for place, curve in curves.items()]
    x_ticks = [Tick(_x(step, steps), f"{round(step):,}") for step in steps.round_values(least_gap=1)]
    y_ticks = [Tick(_y(value, values), f"{value:.6g}") for value in values.round_values() if finite]
    if values.is_log:
        caption = f"{caption}, on a log scale" if caption else "on a log scale"
    return Plot(name, caption, lines, _placed(all_marks, steps), x_ticks, y_ticks)


def _drawable(value: float) -> float:
    return max(-_LARGEST, min(value, _LARGEST))


def _x(step: float, steps: _Scale) -> float:
    return round(WIDTH * steps.share(step), 1)


def _y(value: float, values: _Scale) -> float:
    return round(HEIGHT * (1 - values.share(_drawable(value))), 1)


def _path(curve: list[Point], steps: _Scale, values: _Scale) -> str:
    """Each piece begins with a line of no length, so that a lone point shows as a dot."""
    parts = []
    is_drawing = False
    for step, value in curve:
        if math.isfinite(value):
            place = f"{_x(step, steps):g} {_y(value, values):g}"
            parts.append(f"L{place}" if is_drawing else f"M{place}h0")
        is_drawing = math.isfinite(value)
    return "".join(parts)


def _not_finite(curve: list[Point], label: str) -> Iterator[tuple[str, int, str]]:
    for step, value in curve:
        if not math.isfinite(value):
            word = "NaN" if math.isnan(value) else f"{'-' if value < 0 else ''}Infinity"
            yield "nan", step, f"{word} at step {step:,}{' in ' if label else ''}{label}"


def _placed(marks: Sequence[tuple[str, int, str]], steps: _Scale) -> list[PlotMark]:
    """Marks of one kind that would touch are drawn as the first of them."""
    placed: dict[tuple[str, int], PlotMark] = {}
    for kind, step, text in marks:
        if steps.low - 1 <= step <= steps.high + 1:
            x = _x(max(steps.low, min(step, steps.high)), steps)
            placed.setdefault((kind, round(x * _MOST_MARKS / WIDTH)), PlotMark(kind, x, text))
    return list(placed.values())
