"""Makes a pass over a stream end on all ranks at the same step, and checks that they read the same one."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator

from ..._base.errors import BadValue
from .agreement import SPLITS_ITSELF, LoaderRank
from .reading import StreamStep

_ROUND_SECONDS = 0.05  # Ranks with quick steps read ahead, so that they need to confer only this often.


class _Ready(deque[StreamStep]):
    """The steps that a rank has read ahead."""

    def __init__(self, steps: Iterator[StreamStep]) -> None:
        super().__init__()
        self._steps = steps

    def fill(self, count: int) -> None:
        if len(self) < count:
            self.extend(itertools.islice(self._steps, count - len(self)))


def in_lockstep(
    member: LoaderRank, steps: Iterator[StreamStep], most_ahead: int, on_lending: Callable[[], None] | None
) -> Iterator[StreamStep]:
    """This rank's steps. Once it has none left, the others lend it theirs, so only the last step has padding.

    `on_lending` is called when that begins. It is None where every rank reads the same stream.
    """
    ready = _Ready(steps)
    ahead = 1  # how many steps to have ready for a round
    round_began = time.monotonic()
    while True:
        ready.fill(ahead)
        count, is_any_left = member.exchange(
            [step.digest for step in ready], _fewest if on_lending else _common
        )
        if not count:
            break
        for number in range(count):
            if number > 0:
                ready.fill(ahead)
            yield ready.popleft()
        now = time.monotonic()
        steps_per_second = count / max(now - round_began, 1e-9)
        round_began = now
        ahead = max(1, min(int(_ROUND_SECONDS * steps_per_second), 4 * ahead, most_ahead))
    if is_any_left and on_lending:
        on_lending()
        yield from _with_loans(member, ready)


def _with_loans(member: LoaderRank, ready: _Ready) -> Iterator[StreamStep]:
    """Which rank gets which batch does not depend on how far each has read ahead, so a resume repeats it."""
    wanted = 2
    while True:
        ready.fill(wanted)
        counts = member.by_share(member.exchange(min(len(ready), wanted)))
        if not any(counts):
            return
        if sum(counts) < member.size and wanted in counts:
            wanted *= 2
            continue
        places = {rank: place for rank, (lender, place) in loans(counts).items() if lender == member.rank}
        borrowed = member.deliver(
            {
                rank: ready[place]._replace(moved=[], real=ready[place].real if place else 0)
                for rank, place in places.items()
            }
        )
        if borrowed:
            yield borrowed
            continue
        # The lender's position moves past what it has lent too.
        used = [ready.popleft() for _ in range(1 + max(places.values(), default=0))]
        yield used[0]._replace(moved=[move for step in used for move in step.moved], reader=used[-1].reader)


def loans(counts: list[int]) -> dict[int, tuple[int, int]]:
    """For each rank that has no step: its lender, and which of that one's steps it gets. Step 0 is padding."""
    spare = [
        (rank, place) for place in range(1, max(counts)) for rank, count in enumerate(counts) if place < count
    ]
    padding = itertools.cycle([(rank, 0) for rank, count in enumerate(counts) if count])
    borrowers = [rank for rank, count in enumerate(counts) if not count]
    return dict(zip(borrowers, itertools.chain(spare, padding), strict=False))


def _fewest(offers: list[list[int]]) -> tuple[int, bool]:
    """How many steps every rank has, and whether any has one. An offer is a digest for each step."""
    return min(map(len, offers)), any(offers)


def _common(offers: list[list[int]]) -> tuple[int, bool]:
    """As `_fewest`, if those steps are the same."""
    count = min(map(len, offers))
    first = offers[0]
    for rank, offer in enumerate(offers):
        if offer[:count] != first[:count] or bool(offer) != bool(first):
            raise BadValue(
                f"The stream gives {'other' if count else 'more or fewer'} samples on rank {rank} than on rank 0, "
                "so prepare() cannot split it among them. Make it the same on every rank: sort its files, and give "
                f"its own generators one seed. {SPLITS_ITSELF}"
            )
    return count, bool(first)
