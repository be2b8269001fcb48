"""Which of the checkpoints in a folder are this run's. Pure, but for finding out where the run is.

A path does not say which mirror is meant: one mirror has many spellings and can be moved, and a deleted one can be
made again. So each checkpoint names its *series*, a random token that is handed on through every resume, and a mirror
is known by the series that it holds. The address decides only for a series that has yet to reach its mirror.
"""

import os
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from ..._base.debug import swallow
from .catalog import Catalog, Found

Origin = Mapping[str, str | None] | None

# A file in a folder in memory, which says that the mirror has had this series.
MARK = re.compile(r"\.mirrored-([0-9a-f]{16})")


def mark_of(series: str) -> str:
    return f".mirrored-{series}"


def series_of(origin: Origin) -> str | None:
    """None for a checkpoint that does not say. Any run may take such a one."""
    series = (origin or {}).get("series")
    return series if series and MARK.fullmatch(mark_of(series)) else None


def _digest(place: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(place))


class Place(NamedTuple):
    """Digests of the mirror's address and of the working folder."""

    mirror: str | None
    start: str | None

    @classmethod
    def here(cls, address: str | None) -> "Place":
        start = None
        with swallow(OSError):  # the working folder may have been removed
            start = _digest(os.getcwd())
        return cls(_digest(address) if address else None, start)


@dataclass
class Run:
    """What one `Checkpoints` knows of its run. All ranks hold the same, which is rank 0's."""

    place: Place
    in_memory: bool = False
    series: str = field(default_factory=lambda: secrets.token_hex(8))  # of its own saves
    mirrored: set[str] = field(default_factory=set)  # the series that the mirror is known to have had
    abandoned: set[str] = field(default_factory=set)  # the series of a mirror that was here, and is gone
    has_looked: bool = False

    def origin(self) -> dict[str, str | None]:
        """What a manifest records."""
        return {"series": self.series, **self.place._asdict()}

    def owns(self, found: Found) -> bool:
        """Whether this run may resume, copy and delete a checkpoint in its folder."""
        series = series_of(found.origin)
        origin = found.origin or {}
        if series is None or series == self.series or series in self.mirrored:
            return True
        if series in self.abandoned:
            return False
        if origin.get("mirror") == self.place.mirror:
            return True
        if origin.get("mirror") and self.place.mirror:
            return False
        # A mirror was added or dropped. A lasting folder names a run by itself, but projects reuse names in memory.
        return not self.in_memory or origin.get("start") == self.place.start

    def own(self, local: Catalog) -> Catalog:
        return {name: found for name, found in local.items() if self.owns(found)}

    def adopt(self, other: "Run") -> None:
        """Become like rank 0's, in place, because the folder's `Disk` objects refer to this one."""
        vars(self).update(vars(other))

    def after_looking(self, local: Catalog, marked: Collection[str], mirror: Catalog | None) -> "Run":
        """`mirror` is None if there is none, or it did not answer. `marked` are the series that have a mark."""
        run = Run(self.place, self.in_memory, has_looked=True)
        if self.has_looked:  # a mirror that is deleted under a live run is filled again
            run.series = self.series
            run.mirrored = set(self.mirrored)
        if mirror is not None:
            run.mirrored |= _series_in(mirror, local)
            run.abandoned = _given_up(local, marked, mirror) - run.mirrored
        newest_first = [*(mirror or {}).values(), *run.own(local).values()]
        inherited = (series_of(found.origin) for found in newest_first)
        run.series = next(filter(None, inherited), run.series)
        return run


def _series_in(mirror: Catalog, local: Catalog) -> set[str]:
    """A copy that is unfinished or damaged has no manifest, but its name still has the checkpoint's token."""
    tokens = {name.token for name in mirror}
    known = [*mirror.values(), *(found for name, found in local.items() if name.token in tokens)]
    return set(filter(None, (series_of(found.origin) for found in known)))


def _given_up(local: Catalog, marked: Collection[str], mirror: Catalog) -> set[str]:
    """The series that are leftovers, unless the mirror holds them."""
    given_up = set(marked)
    if any(series_of(found.origin) for found in mirror.values()):
        # A run that has seen its mirror takes that mirror's series. So this mirror was begun without them.
        origins = [found.origin for found in local.values() if found.origin and "seen" in found.origin]
        given_up.update(filter(None, map(series_of, origins)))
    return given_up
