"""How a prepared loader hears from the other ranks, and how they find out that they disagree.

Iterating a map-style loader makes no collective call. So each rank attaches notes on what it has drawn to its next
one, and the root compares them there.
"""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._base.errors import BadValue
from ..._base.exit_hooks import per_process
from ..._base.text import counted, warn
from ..._collective import session
from ..._collective.protocol.rounds import to_all
from ..._devices import accelerators
from .batches import digest
from .generators import GLOBALS, get_globals

_REMEMBERED = 10_000  # notes

SPLITS_ITSELF = "If the loader already gives each rank its own share, use nw.prepare(loader, split=False)."
_SAME_ORDER = (
    "Have the sampler draw from the global generators, from one that is its attribute, or from a seed that all "
    "ranks share."
)
_DIFFERENCES = {
    "kind": "is another kind of loader, or has other options, {where}. Make the same call on every rank.",
    "length": "has {first} items on rank 0, but {other} on rank {rank}. Give every rank the same data.",
    "batch_size": "has a batch size of {first} on rank 0, but {other} on rank {rank}. Give every rank the same.",
    "workers": "has {first} workers on rank 0, but {other} on rank {rank}. Give every rank the same number.",
    "indices": "selects other indices {where}. Give random_split, or whatever chose them, one seed on every rank.",
    "order": "gives another order {where}. " + _SAME_ORDER,
    "shards": "has other shards, or shuffles them otherwise, {where}. Sort the files, and give shuffle() a seed.",
}


class _OrderNote(NamedTuple):
    """A chunk that a rank's sampler gave. All ranks must get the same."""

    loader: str
    epoch: int
    draw: int  # how often this epoch's order has been drawn
    chunk: int
    digest: int


class _PassNote(NamedTuple):
    """A rank has begun a pass, whose order begins with `digest`."""

    loader: str
    epoch: int
    digest: int


class _GeneratorNote(NamedTuple):
    """The state of a global generator that a rank has drawn from. No two ranks should have the same."""

    generator: str
    digest: int


_Note = _OrderNote | _PassNote | _GeneratorNote


class Vote(NamedTuple):
    facts: dict[str, Any]  # by their names in `_DIFFERENCES`
    batches: int | None


def longest_if_alike(votes: list[Vote]) -> int | None:
    """The most batches that any rank has, if all know theirs. Raises if they differ in a fact."""
    for rank, vote in enumerate(votes):
        for name, first in votes[0].facts.items():
            other = vote.facts.get(name)
            if other != first:
                where = f"on rank {rank} than on rank 0"
                difference = _DIFFERENCES[name].format(first=first, other=other, rank=rank, where=where)
                raise BadValue(f"The loader given to prepare() {difference} {SPLITS_ITSELF}")
    counts = [vote.batches for vote in votes if vote.batches is not None]
    return max(counts) if len(counts) == len(votes) else None


def _same_in_all(digests: list[dict[str, int]]) -> list[str]:
    return [name for name, first in digests[0].items() if all(other[name] == first for other in digests)]


@dataclass
class LoaderRank:
    """One rank's side of a prepared loader. `name` is the same on all ranks, and differs between loaders."""

    rank: int
    size: int
    name: str = ""
    _draws: Counter[int] = field(default_factory=Counter)  # of each epoch's order
    _said: set[str] = field(default_factory=set)  # the warnings that are given only once
    _generators: dict[str, int] = field(default_factory=dict)  # digests, from the last report

    def exchange(self, value: Any, fold: Callable[[list[Any]], Any] = list) -> Any:
        # A thread that prefetches makes its calls in no fixed order with those of the main one.
        is_main = threading.current_thread() is threading.main_thread()
        channel = "main" if is_main else f"loader {self.name}"
        return session.current().exchange("next(loader)", value, to_all(fold), channel=channel)

    def alike(self, states: dict[str, Any]) -> tuple[str, ...]:
        """Collective. The names of the states that are the same on every rank."""
        return tuple(self.exchange({name: digest(state) for name, state in states.items()}, _same_in_all))

    def warn(self, message: str, *, everyone: bool = False) -> None:
        if (everyone or self.rank == 0) and message not in self._said:
            self._said.add(message)
            warn(message)

    def warn_of_restart(self, epoch: int, reason: str, *, everyone: bool = False) -> None:
        if everyone or self.rank == 0:
            warn(
                f"The loader cannot carry on from where it was saved, because {reason}. So epoch {epoch} restarts "
                "from its first batch, and the samples that it has given already are repeated."
            )

    def warn_of_padding(self, padded: int, steps: int, *, always: bool = False) -> None:
        is_much = padded > max(1, steps // 10)
        if (always or is_much) and "padding" not in self._said:
            self._said.add("padding")
            warn(
                f"Rank {self.rank} has run out of data before the others, and repeats samples as padding: "
                f"{padded:,} of this pass's {counted(steps, 'step')} so far. Give the ranks equal amounts, as with "
                "many small shards. For evaluation, loader.gather() leaves the padding out."
            )

    def order_reporter(self, epoch: int) -> Callable[[int, list[Any]], None]:
        """What to call with each chunk of this epoch's order."""
        self._draws[epoch] += 1
        draw = self._draws[epoch]

        def report(number: int, chunk: list[Any]) -> None:
            if self.size > 1:
                self._attach(_OrderNote(self.name, epoch, draw, number, digest(chunk)))

        return report

    def report_pass(self, epoch: int, head: list[Any]) -> None:
        if self.size > 1:
            self._attach(_PassNote(self.name, epoch, digest(head)))

    def report_generators(self) -> None:
        """Call it twice, a step apart. It reports the generators that have been drawn from in between."""
        states = dict(zip(GLOBALS, get_globals(), strict=True))
        gpu = accelerators.gpu()
        gpu_state = gpu.generator_state()
        if gpu_state is not None:
            states[gpu.name.upper()] = gpu_state
        before = self._generators
        self._generators = {name: digest(state) for name, state in states.items()}
        for name, state in self._generators.items():
            if name in before and before[name] != state:
                self._attach(_GeneratorNote(name, state))

    def _attach(self, note: _Note) -> None:
        ranks = session.connected()
        if ranks:
            ranks.attach(note)


@dataclass
class _Seen:
    """What the root remembers from one collective call to the next."""

    first: dict[object, tuple[int, int]] = field(default_factory=dict)  # by subject, a rank and its digest
    said: set[str] = field(default_factory=set)

    def first_to_report(self, subject: object, rank: int, digest: int) -> tuple[int, int]:
        found = self.first.setdefault(subject, (rank, digest))
        if len(self.first) > _REMEMBERED:
            oldest = next(iter(self.first))
            del self.first[oldest]
        return found


_seen = per_process(_Seen())


def compare(notes: list[tuple[int, _Note]]) -> None:
    """Runs at the root, on the notes that came with one collective call, each with its rank."""
    passes: dict[str, dict[int, _PassNote]] = {}  # for each loader, each rank's latest
    for rank, note in notes:
        if isinstance(note, _OrderNote):
            _compare_order(rank, note)
        elif isinstance(note, _GeneratorNote):
            _compare_generator(rank, note)
        else:
            passes.setdefault(note.loader, {})[rank] = note
    for latest in passes.values():
        _compare_passes(latest)


def _compare_order(rank: int, note: _OrderNote) -> None:
    chunk = note.loader, note.epoch, note.draw, note.chunk
    other, theirs = _seen.first_to_report(chunk, rank, note.digest)
    if theirs != note.digest:
        raise BadValue(
            f"A prepared loader's sampler gave another order on rank {rank} than on rank {other} in epoch "
            f"{note.epoch}, so some samples were repeated and others left out. {_SAME_ORDER} {SPLITS_ITSELF}"
        )


def _compare_generator(rank: int, note: _GeneratorNote) -> None:
    other, _ = _seen.first_to_report(note, rank, note.digest)
    if other != rank:
        _warn_once(
            "generator",
            f"Ranks {other} and {rank} draw the same numbers from {note.generator}'s global random generator, so "
            "their dropout and augmentation are the same. Seed each rank differently once the model and the data are "
            "built, as with torch.manual_seed(seed + job.rank).",
        )


def _compare_passes(latest: dict[int, _PassNote]) -> None:
    other, theirs = next(iter(latest.items()))
    for rank, own in latest.items():
        if own.epoch != theirs.epoch and own.digest != theirs.digest:
            _warn_once(
                "pass",
                f"Rank {rank} is in epoch {own.epoch} of a prepared loader while rank {other} is in epoch "
                f"{theirs.epoch}, so their shares overlap. Each pass is a new epoch, even a look at one batch. Make "
                "the same passes on every rank, or call loader.set_epoch(epoch) before each.",
            )


def _warn_once(topic: str, message: str) -> None:
    if topic not in _seen.said:
        _seen.said.add(topic)
        warn(message)
