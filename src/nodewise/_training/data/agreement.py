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
from ..._base.text import warn
from ..._collective import session
from ..._collective.protocol.rounds import to_all
from ..._devices import accelerators
from .batches import digest
from .columns import Certainty, Column, difference
from .generators import GLOBALS, get_globals

_REMEMBERED = 10_000  # notes

SPLITS_ITSELF = "If the loader already gives each rank its own share, use nw.prepare(loader, split=False)."
_SAME_ORDER = (
    "Have the sampler draw from the global generators, from one that is its attribute, or from a seed that all "
    "ranks share."
)
_SAME_DATA = "Give every rank the same data in the same order: sort lists of files, and seed shuffles alike."
_OWN_SEEDS = (
    "Seed each rank differently once the model and the data are built, "
    "as with torch.manual_seed(seed + job.rank)."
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


class _DatasetNote(NamedTuple):
    """A few of the dataset's rows as a pass begins. The script may have changed it since `prepare`."""

    loader: str
    epoch: int
    draw: int
    columns: list[Column]


class _BatchNote(NamedTuple):
    """A batch that several ranks of a mesh must all have got."""

    loader: str
    share: int
    place: tuple[int, int]  # the epoch and the position
    digest: int


class _GeneratorNote(NamedTuple):
    """The state of a global generator that a rank has drawn from. No two ranks should have the same."""

    generator: str
    digest: int
    share: int  # Ranks with the same batches may well draw alike.
    batches: int  # a digest of its first two batches, or 0 if they tell nothing


_Note = _OrderNote | _PassNote | _DatasetNote | _BatchNote | _GeneratorNote


class Vote(NamedTuple):
    facts: dict[str, Any]  # by their names in `_DIFFERENCES`
    batches: int | None


def lengths_if_alike(votes: list[Vote]) -> list[int] | None:
    """How many batches each rank has, if all know theirs. Raises if they differ in a fact."""
    for rank, vote in enumerate(votes):
        for name, first in votes[0].facts.items():
            other: Any = vote.facts.get(name)
            if name == "columns":
                _compare_columns((0, first), (rank, other), Certainty.RECORDS)
            elif other != first:
                where = f"on rank {rank} than on rank 0"
                what = _DIFFERENCES[name].format(first=first, other=other, rank=rank, where=where)
                raise BadValue(f"The loader given to prepare() {what} {SPLITS_ITSELF}")
    counts = [vote.batches for vote in votes if vote.batches is not None]
    return counts if len(counts) == len(votes) else None


def _compare_columns(
    first: tuple[int, list[Column]], other: tuple[int, list[Column]], least: Certainty
) -> None:
    """Each is a rank, and its dataset's columns."""
    what = difference(first[1], other[1], least)
    if what:
        raise BadValue(
            f"A prepared loader's dataset differs between ranks: {what} on rank {other[0]} than on rank {first[0]}. "
            f"The ranks would repeat some samples and miss others. {_SAME_DATA} {SPLITS_ITSELF}"
        )


def cannot_carry_on(epoch: int, reason: str) -> BadValue:
    return BadValue(
        f"The loader cannot carry on with epoch {epoch} from where it was saved, because {reason}. It would repeat "
        f"or miss samples. Resume it as it was, or give up the rest of that epoch: call loader.set_epoch({epoch + 1}) "
        "after resuming from this checkpoint."
    )


def _same_in_all(digests: list[dict[str, int]]) -> list[str]:
    return [name for name, first in digests[0].items() if all(other[name] == first for other in digests)]


@dataclass
class LoaderRank:
    """One rank's side of a prepared loader. `name` is the same on all ranks, and differs between loaders.

    `rank` and `size` count shares of the data. On a mesh, several of the job's ranks have the same one.
    """

    rank: int
    size: int
    shares: list[int]  # of each of the job's ranks
    name: str = ""
    lengths: list[int] | None = None  # in batches, for each of the job's ranks, as `prepare` found them
    imbalance: str | None = None  # how much of this pass is padding, if that would skew training
    _draws: Counter[int] = field(default_factory=Counter)  # of each epoch's order
    _said: set[str] = field(default_factory=set)  # the warnings that are given only once
    _generators: dict[str, int] = field(default_factory=dict)  # digests, from the last report
    _batch: int = 0  # a digest, from the last report

    @property
    def has_peers(self) -> bool:
        return len(self.shares) > self.size

    def exchange(self, value: Any, fold: Callable[[list[Any]], Any] = list) -> Any:
        """Collective. `fold` gets a value from each of the job's ranks."""
        return session.current().exchange("next(loader)", value, to_all(fold), channel=self._channel())

    def by_share(self, values: list[Any]) -> list[Any]:
        """From a value for each of the job's ranks."""
        found = dict(zip(self.shares, values, strict=True))
        return [found[share] for share in range(self.size)]

    def mean_length(self) -> int | None:
        """The steps of a pass in which ranks lend each other batches."""
        return None if self.lengths is None else -(-sum(self.by_share(self.lengths)) // self.size)

    def deliver(self, parcels: dict[int, Any]) -> Any:
        """Collective. Send each parcel to the ranks with that share, and return the one for this rank, or None."""

        def sort(sent: list[dict[int, Any]]) -> list[Any]:
            every = {share: parcel for own in sent for share, parcel in own.items()}
            return [every.get(share) for share in self.shares]

        ranks = session.current()
        is_first_of_share = self.shares.index(self.rank) == ranks.rank
        return ranks.exchange(
            "next(loader)", parcels if is_first_of_share else {}, sort, channel=self._channel()
        )

    def _channel(self) -> str:
        # A thread that prefetches makes its calls in no fixed order with those of the main one.
        return "main" if _is_main_thread() else f"loader {self.name}"

    def alike(self, states: dict[str, Any]) -> tuple[str, ...]:
        """Collective. The names of the states that are the same on every rank."""
        return tuple(self.exchange({name: digest(state) for name, state in states.items()}, _same_in_all))

    def warn(self, message: str) -> None:
        if self.rank == 0 and message not in self._said:
            self._said.add(message)
            warn(message)

    def order_reporter(self, epoch: int) -> Callable[[int, list[Any]], None]:
        """What to call with each chunk of this epoch's order."""
        self._draws[epoch] += 1
        draw = self._draws[epoch]

        def report(number: int, chunk: list[Any]) -> None:
            if self.size > 1:
                self._attach(_OrderNote(self.name, epoch, draw, number, digest(chunk)))

        return report

    def report_pass(self, epoch: int, head: list[Any]) -> None:
        if self.size > 1 and _is_main_thread():  # One that prefetches may be an epoch ahead.
            self._attach(_PassNote(self.name, epoch, digest(head)))

    def report_dataset(self, epoch: int, columns: list[Column]) -> None:
        self._attach(_DatasetNote(self.name, epoch, self._draws[epoch], columns))

    def report_batch(self, epoch: int, position: int, batch: Any) -> None:
        self._attach(_BatchNote(self.name, self.rank, (epoch, position), digest(batch)))

    def report_generators(self, batch: Any) -> None:
        """Call it twice, a step apart. It reports the generators that have been drawn from in between.

        `batch` is None unless the ranks should have different ones.
        """
        pair = self._batch, digest(batch)
        self._batch = pair[1]
        batches = digest(pair) if batch is not None and pair[0] != pair[1] else 0
        states = dict(zip(GLOBALS, get_globals(), strict=True))
        gpu = accelerators.gpu()
        gpu_state = gpu.generator_state()
        if gpu_state is not None:
            states[gpu.name.upper()] = gpu_state
        before = self._generators
        self._generators = {name: digest(state) for name, state in states.items()}
        for name, state in self._generators.items():
            if name in before and before[name] != state:
                self._attach(_GeneratorNote(name, state, self.rank, batches))

    def _attach(self, note: _Note) -> None:
        ranks = session.connected()
        if ranks:
            ranks.attach(note)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@dataclass
class _Seen:
    """What the root remembers from one collective call to the next."""

    first: dict[object, tuple[int, Any]] = field(default_factory=dict)  # by subject, a rank and what it saw
    has_warned: bool = False

    def first_to_report(self, subject: object, rank: int, seen: Any) -> tuple[int, Any]:
        found = self.first.setdefault(subject, (rank, seen))
        if len(self.first) > _REMEMBERED:
            oldest = next(iter(self.first))
            del self.first[oldest]
        return found


_seen = per_process(_Seen())


def compare(notes: list[tuple[int, _Note]]) -> None:
    """Runs at the root, on the notes that came with one collective call, each with its rank."""
    passes: dict[str, dict[int, _PassNote]] = {}  # for each loader, each rank's latest
    for rank, note in sorted(notes, key=lambda each: each[0]):
        if isinstance(note, _OrderNote):
            _compare_order(rank, note)
        elif isinstance(note, _DatasetNote):
            first = _seen.first_to_report(("dataset", *note[:3]), rank, note.columns)
            _compare_columns(first, (rank, note.columns), Certainty.NAMES)
        elif isinstance(note, _BatchNote):
            _compare_batch(rank, note)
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


def _compare_batch(rank: int, note: _BatchNote) -> None:
    other, theirs = _seen.first_to_report(note[:3], rank, note.digest)
    if theirs != note.digest:
        raise BadValue(
            f"Ranks {other} and {rank} have the same place in the loader's mesh=, but got different batches. If the "
            "loader splits itself, have it do so by that mesh, as with Mosaic's replication=. If the dataset has a "
            "random generator of its own, seed it alike on those ranks."
        )


def _compare_generator(rank: int, note: _GeneratorNote) -> None:
    if note.batches:
        other, share = _seen.first_to_report((*note[:2], note.batches), rank, note.share)
        if share != note.share:
            raise BadValue(
                f"Ranks {other} and {rank} got the same batches from a prepared loader, and draw the same numbers from "
                f"{note.generator}'s global random generator. So they would repeat each other's work. {_OWN_SEEDS}"
            )
    other, share = _seen.first_to_report(note[:2], rank, note.share)
    if share != note.share and not _seen.has_warned:
        _seen.has_warned = True
        warn(
            f"Ranks {other} and {rank} draw the same numbers from {note.generator}'s global random generator, so "
            f"their dropout and augmentation are the same. {_OWN_SEEDS}"
        )


def _compare_passes(latest: dict[int, _PassNote]) -> None:
    other, theirs = next(iter(latest.items()))
    for rank, own in latest.items():
        if own.epoch != theirs.epoch and own.digest != theirs.digest:
            raise BadValue(
                f"Rank {rank} is in epoch {own.epoch} of a prepared loader while rank {other} is in epoch "
                f"{theirs.epoch}, so their shares overlap. Each pass is a new epoch. Make the same passes on every "
                "rank, or call loader.set_epoch(epoch) before each."
            )
