"""Which ranks are behind, and for how long the job has made no progress. Pure: no clock and no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .progress import DATA, OTHERS, Sample

Samples = Mapping[int, Sample]  # by rank

SHORTEST_REPORTED_WAIT = 60.0
_UNUSUAL = 3  # times the longest that the job has got over


def is_waiting(sample: Sample) -> bool:
    # What a silent rank last said about torch is out of date.
    if sample.is_stopped or sample.is_silent:
        return False
    if sample.is_device_late:  # Wherever its host has run on to, the others wait for its device.
        return False
    return sample.state == OTHERS or bool(sample.in_torch)


def behind(samples: Samples) -> list[int]:
    """The ranks that the others wait for. All of them, if nothing tells them apart."""
    running = {rank: one for rank, one in samples.items() if not one.has_finished}
    answering = {rank: one for rank, one in running.items() if not (one.is_silent or one.is_stopped)}
    busy = {rank: one for rank, one in answering.items() if not is_waiting(one)}
    silent = [rank for rank in running if rank not in answering]
    all_look_alike = len(busy) == len(answering) and len({one.issued for one in busy.values()}) <= 1
    if silent and all_look_alike:
        return sorted(silent)  # A torch without a flight recorder does not show that DDP waits.
    candidates = busy
    if not busy and not silent:  # All wait, so the one that has begun the fewest collectives is behind.
        candidates = answering
    fewest = min((one.issued for one in candidates.values()), default=0)
    last = [rank for rank, one in candidates.items() if one.issued == fewest]
    return sorted(silent + last)


def is_excused(sample: Sample) -> bool:
    """Whether it is at work in a `once` body, a save or the like."""
    return bool(sample.pauses) and not sample.is_stopped


def exiting(living: Samples) -> list[int]:
    """Of ranks whose scripts have all ended, those that hold up the exit. One that relays for others only waits."""
    return sorted([rank for rank, one in living.items() if one.state != OTHERS] or living)


def doing(sample: Sample) -> str:
    if sample.is_stopped:
        return "stopped by a signal or a debugger"
    if sample.has_finished and not sample.saves:
        return "on its way out, after the end of its script"
    if sample.is_silent:
        return "holding the GIL, or stuck in the kernel"
    if sample.is_device_late:
        return "its GPU has not finished its work"
    if is_waiting(sample):
        return "waiting in a collective call"
    if sample.saves:
        return "saving or resuming"
    return "waiting for data" if sample.state == DATA else "in its own code"


def _anyone_waits(samples: Samples, late: set[int]) -> bool:
    """A rank that has begun more collectives than one that is behind is taken to be waiting in them."""
    fewest = min(samples[rank].issued for rank in late)
    running = [one for one in samples.values() if not one.has_finished]
    return len(running) > 1 and any(is_waiting(one) or one.issued > fewest for one in running)


def moves(sample: Sample) -> float:
    """A number that changes whenever the rank makes progress."""
    return sample.ticks + sample.completed + sample.begun


def _is_last_work(samples: Samples) -> bool:
    """Whether some ranks have finished, and the rest work on by themselves. No collective call is due then."""
    running = [one for one in samples.values() if not one.has_finished]
    return len(running) < len(samples) and not any(is_waiting(one) or one.is_stopped for one in running)


@dataclass
class IdleClock:
    """How long no rank has made progress or an effort. It runs from the start of the ranks to their exit."""

    idle: float = 0.0
    _signs: dict[int, tuple[float, float]] = field(default_factory=dict)

    def update(self, living: Samples, seconds: float) -> None:
        signs = {rank: (moves(sample), sample.efforts) for rank, sample in living.items()}
        is_suspended = len(living) > 1 and all(sample.is_stopped for sample in living.values())
        if signs != self._signs or not living or any(map(_waits_for_outsider, living.values())):
            self.idle = 0
        elif not is_suspended:
            self.idle += seconds
        self._signs = signs


def _waits_for_outsider(sample: Sample) -> bool:
    return is_excused(sample) and sample.pauses > sample.saves + sample.announced


@dataclass
class StallClock:
    """How long no rank has made progress, and who is to blame. Feed it every half second or so."""

    quiet: float = 0.0  # seconds without progress, less those in which the clock stood
    waited: float = 0.0  # of those, the seconds in which ranks waited for others
    behind: list[int] = field(default_factory=list)
    has_moved: bool = False  # at the last update
    has_stepped: bool = False
    longest: float = 0.0  # of the quiet times that have ended
    _moves: dict[int, float] = field(default_factory=dict)

    def update(self, samples: Samples, seconds: float) -> None:
        counts = {rank: moves(sample) for rank, sample in samples.items()}
        self.has_moved = any(count != self._moves.get(rank, 0) for rank, count in counts.items())
        self._moves = counts
        self.has_stepped |= any(sample.has_stepped for sample in samples.values())
        if self.has_moved:
            self.longest = max(self.longest, self.quiet)
            self.quiet = 0
            self.waited = 0
            self.behind = []
            return
        laggards = behind(samples)
        self.behind = [rank for rank in laggards if not is_excused(samples[rank])] or laggards
        is_suspended = len(samples) > 1 and all(sample.is_stopped for sample in samples.values())
        is_at_work = all(is_excused(samples[rank]) for rank in laggards) or _is_last_work(samples)
        if self.has_stepped and not is_suspended and not is_at_work:
            self.quiet += seconds
            if _anyone_waits(samples, set(laggards)):
                self.waited += seconds

    def is_unusual(self, seconds: float, least: float = SHORTEST_REPORTED_WAIT) -> bool:
        return seconds >= max(least, _UNUSUAL * self.longest)
