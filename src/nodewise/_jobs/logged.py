"""The values of `nw.log`, as a part of a job's record.

Each process that logs has a file of its own. It holds that process's values, and apart from them all that earlier
processes of the job had left, whose files it then removes. So a job has one small file, however often it restarts.
"""

import bisect
import itertools
import math
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .._base.debug import swallow
from .._base.exit_hooks import per_process
from .._base.files import names_in, read_start, replace
from . import contents, record

MOST_NAMES = 200
LONGEST_NAME = 200  # bytes
# A point takes up to 19 bytes, and a file has two parts, so these keep it within `record.LARGEST`.
_MOST_POINTS = 20_000
_MOST_OF_ONE_NAME = 1000
_MOST_RESTARTS = 1000
_NAME = re.compile(r"logged-(\d+)-\w+\.msgpack")

Point = tuple[int, float]  # a step and its value


class Curves(msgspec.Struct):
    """For each name, its points in the order of their steps."""

    points: dict[str, list[Point]] = {}
    restarts: list[int] = []  # the first steps of the processes that went on from others

    def add(self, name: str, step: int, value: float) -> None:
        """A step that has been here before begins anew, so its old value and all later ones go."""
        points = self.points.get(name)
        if points is None:
            if len(self.points) < MOST_NAMES:
                self.points[name] = [(step, value)]
                self.thin()
            return
        if points[-1][0] >= step:
            del points[_place_of(step, points) :]
        points.append((step, value))
        if len(points) > self._room():
            self.points[name] = thinned(points, self._room())

    def thin(self) -> None:
        for name, points in self.points.items():
            self.points[name] = thinned(points, self._room())

    def _room(self) -> int:
        return min(_MOST_OF_ONE_NAME, _MOST_POINTS // len(self.points))


class _File(msgspec.Struct):
    """A format that changes the meaning of these fields must take another file name."""

    earlier: Curves
    own: Curves


@dataclass
class _Route:
    # For a rank in a container or on another machine, whose launcher writes its file. It takes `packed` curves.
    to_launcher: Callable[[bytes], None] | None = None


route = per_process(_Route())


def packed(curves: Curves) -> bytes:
    return msgspec.msgpack.encode(curves)


def unpacked(data: bytes) -> Curves:
    return msgspec.msgpack.decode(data, type=Curves)


def _place_of(step: int, points: list[Point]) -> int:
    return bisect.bisect_left(points, step, key=lambda point: point[0])


def thinned(points: list[Point], most: int) -> list[Point]:
    """At most `most` of them, and then so few that the next thinning is far off.

    The first and the last stay. So do the lowest, the highest and the first that is not finite in each stretch of
    steps, because a spike or a NaN is what the reader of a plot looks for.
    """
    if len(points) <= most:
        return points
    first_step = points[0][0]
    width = (points[-1][0] - first_step) // (most // 4) + 1
    kept = {0, len(points) - 1}
    places = range(len(points))
    values = [value for _, value in points]
    for _, group in itertools.groupby(places, lambda place: (points[place][0] - first_step) // width):
        stretch = list(group)
        finite = [place for place in stretch if math.isfinite(values[place])]
        if finite:
            kept.add(min(finite, key=values.__getitem__))
            kept.add(max(finite, key=values.__getitem__))
        if len(finite) < len(stretch):
            kept.add(next(place for place in stretch if not math.isfinite(values[place])))
    return [points[place] for place in sorted(kept)]


def joined(earlier: Curves, later: Curves) -> Curves:
    """The values of a process, and of one that came after it."""
    points = dict(earlier.points)
    restarts = list(earlier.restarts)
    shared = [name for name in later.points if name in points]
    if shared:
        # A name that is logged rarely has not come round again yet, but its values for the repeated steps are void.
        again_from = later.points[shared[0]][0][0]
        reached = points[shared[0]][-1][0]
        restarts.append(again_from)
        for name in points.keys() - later.points.keys():
            points[name] = [point for point in points[name] if not again_from < point[0] <= reached]
    for name, new in later.points.items():
        old = points.get(name, [])
        points[name] = old[: _place_of(new[0][0], old)] + new
    names = [name for name in points if points[name]][-MOST_NAMES:]
    whole = Curves({name: points[name] for name in names}, list(dict.fromkeys(restarts))[-_MOST_RESTARTS:])
    whole.thin()
    return whole


def read(place: Path | None) -> Curves:
    """All that a job has logged. Damaged files are passed over."""
    if not place:
        return Curves()
    # A file can be removed between the listing and the reading, by a process that has just taken it over.
    paths = _files(place)
    curves = _read_files(paths)
    paths_now = _files(place) if paths else []
    return curves if paths_now == paths else _read_files(paths_now)


def _read_files(paths: list[Path]) -> Curves:
    curves = Curves()
    for path in paths:
        with swallow(OSError, msgspec.DecodeError, RecursionError, UnicodeError):
            content = msgspec.msgpack.decode(read_start(path, record.LARGEST), type=_File)
            # The earlier process may still be running, and its own file is then newer than this copy of it.
            earlier = Curves(
                _in_order(content.earlier).points | curves.points, content.earlier.restarts + curves.restarts
            )
            curves = joined(earlier, _in_order(content.own))
    return curves


def _in_order(curves: Curves) -> Curves:
    """All else relies on curves that are sorted and not empty, which those of a damaged file may not be."""
    return Curves({name: sorted(points) for name, points in curves.points.items() if points})


def _files(place: Path) -> list[Path]:
    return sorted((place / name for name in names_in(place) if _NAME.fullmatch(name)), key=_number_of)


def _number_of(path: Path) -> int:
    return int(path.name.split("-")[1])


class CurveFile:
    """One process's file. Its methods may block, and raise OSError."""

    def __init__(self, place: Path) -> None:
        contents.make(place)
        self._taken_over = _files(place)
        self._earlier = _read_files(self._taken_over)
        number = _number_of(self._taken_over[-1]) + 1 if self._taken_over else 0
        self._path = place / f"logged-{number}-{secrets.token_hex(4)}.msgpack"

    def write(self, own: Curves) -> None:
        data = msgspec.msgpack.encode(_File(self._earlier, own))
        replace(self._path, data, synced=bool(self._taken_over))
        while self._taken_over:
            self._taken_over.pop(0).unlink(missing_ok=True)


def as_json(value: float) -> float | str:
    """JSON has no number that is not finite. Python's `float` and JavaScript's `Number` both read these words."""
    if math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"
