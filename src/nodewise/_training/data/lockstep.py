"""Makes a pass over a stream end on all ranks at the same step, and checks that they read the same one."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._base.errors import BadValue
from .agreement import SPLITS_ITSELF, LoaderRank
from .reading import StreamStep

_ROUND_SECONDS = 0.05  # Ranks with quick steps read ahead, so that they need to confer only this often.


class Lookahead(NamedTuple):
    """What a rank has read ahead."""

    digests: list[int]  # one for each step
    has_ended: bool
    needs_batch: bool  # whether it has none of its own that it could repeat


def in_lockstep(
    member: LoaderRank,
    steps: Iterator[StreamStep],
    again: Iterable[Iterator[StreamStep]] | None,
    padded: int,
    most_ahead: int,
) -> Iterator[StreamStep]:
    """This rank's steps, and then padding from the passes in `again`, of which `padded` steps are used up.

    `again` is None where every rank reads the same stream.
    """
    ready: deque[StreamStep] = deque()
    ahead = 1  # how many steps to have ready for a round
    has_ended = False
    last: StreamStep | None = None  # the latest real step, which is the padding of last resort
    padding: Iterator[StreamStep] | None = None
    round_began = time.monotonic()

    def top_up() -> None:
        nonlocal has_ended
        ready.extend(itertools.islice(steps, max(ahead - len(ready), 0)))
        has_ended = has_ended or len(ready) < ahead

    while True:
        top_up()
        own = Lookahead([step.digest for step in ready], has_ended, needs_batch=not ready and last is None)
        count, lender = member.exchange(own, _longest if again else _common)
        if not count:
            return
        if lender is not None:
            lent = member.exchange(ready[0] if member.rank == lender else None)[lender]
            last = last or lent
        for number in range(count):
            if number > 0 and not has_ended:
                top_up()
            if ready:
                last = ready.popleft()
                yield last
            else:
                assert again and last
                if padding is None:
                    padding = itertools.islice(_repeated(again, last), padded, None)
                yield next(padding)._replace(real=0, moved=[])
        now = time.monotonic()
        steps_per_second = count / max(now - round_began, 1e-9)
        round_began = now
        ahead = max(1, min(int(_ROUND_SECONDS * steps_per_second), 4 * ahead, most_ahead))


def _repeated(passes: Iterable[Iterator[StreamStep]], last: StreamStep) -> Iterator[StreamStep]:
    for steps in passes:
        first = next(steps, None)
        if first is None:  # It is empty, or can be read only once.
            break
        yield first
        yield from steps
    yield from itertools.repeat(last)


def _longest(offers: list[Lookahead]) -> tuple[int, int | None]:
    """How many steps some rank has, and a rank that can lend a batch if any needs one."""
    counts = [len(offer.digests) for offer in offers]
    longest = max(counts)
    if any(offer.needs_batch for offer in offers):
        return longest, counts.index(longest)
    return longest, None


def _common(offers: list[Lookahead]) -> tuple[int, None]:
    """How many steps every rank has, if those are the same."""
    count = min(len(offer.digests) for offer in offers)
    first = offers[0].digests
    for rank, offer in enumerate(offers):
        if offer.digests[:count] != first[:count] or bool(offer.digests) != bool(first):
            raise BadValue(
                f"The stream gives {'other' if count else 'more or fewer'} samples on rank {rank} than on rank 0, "
                "so prepare() cannot split it among them. Make it the same on every rank: sort its files, and give "
                f"its own generators one seed. {SPLITS_ITSELF}"
            )
    return count, None
