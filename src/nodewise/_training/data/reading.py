"""Reads a stream into batches that each say how far it has got. This runs in a worker, or in the rank itself."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import Queue, SimpleQueue
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from ..._base.remote_errors import RemoteError
from . import datasets_private
from .agreement import cannot_carry_on
from .batches import digest, is_plain
from .generators import derive, get_globals, globals_kept, isolated, seed_globals, set_globals
from .libraries import is_stateful
from .position import Cursor
from .sampling import lacking, share_length, share_of

_MARK_EVERY = 256  # samples, after the first ones
_MARK_SPAN = 4
# Tensors are slow to digest. So after this many, ranks compare only the last of each step.
_COMPARED = 1024
# Workers are compared by so many samples from their start, and by all of them if they have no more than so many.
_WITNESSED_FIRST = 16
_WITNESSED_IN_ALL = 8192


@dataclass
class ReadingPlan:
    """What one rank's readers do in one pass."""

    seed: int  # It is the same on ranks that read the same stream.
    epoch: int
    pieces: list[list[int]]  # for each reader
    cursors: dict[int, Cursor]
    turn: int  # the reader whose batch comes first
    is_by_shard: bool
    rank: int
    size: int  # Each reader keeps every `size`th sample. It is 1 if no other rank reads the same.
    even: bool
    reseed: bool  # A new worker has been seeded already, by torch and perhaps by the script.
    epoch_seed: int  # for `set_epoch`, which may shuffle, and must do so alike in all readers
    alike: tuple[str, ...]  # the generators that take `common_seed`, which all ranks share
    common_seed: int
    is_exact: bool  # whether it is an evaluation, which should repeat no sample
    compares_workers: bool

    def seed_globals(self, *parts: int) -> None:
        seed_globals(derive(self.seed, *parts))
        seed_globals(derive(self.common_seed, *parts), self.alike)


class StreamStep(NamedTuple):
    batch: Any  # a list of samples, until it is collated
    is_collated: bool
    size: int
    real: int  # how many samples, from the start, are not padding
    digest: int  # of all ranks' samples in this step, where they read the same stream
    reader: int
    moved: list[tuple[int, Cursor]]  # the pieces that it drew on, each with its cursor after this step
    # A witness is no step, and its digest is of samples that no other worker should have.
    is_witness: bool = False


class _Piece:
    """A shard, or all that one reader gets from a stream, opened at a cursor."""

    def __init__(self, dataset: Any, number: int, plan: ReadingPlan) -> None:
        self._whole = dataset
        self._number = number
        self._plan = plan
        self.cursor = plan.cursors.get(number, Cursor())
        self._is_from_datasets = datasets_private.is_from_datasets(dataset)
        if self._is_from_datasets:
            self._is_stateful = is_stateful(dataset) and datasets_private.has_whole_state(dataset)
        else:
            self._is_stateful = is_stateful(dataset)
        self._held: list[Any] = []  # a sample that was read only to see whether the shard has ended
        if plan.is_by_shard or plan.reseed:
            plan.seed_globals(number)
        start = get_globals()
        if self._open(self.cursor):
            return
        set_globals(start)
        if self.cursor.saved and self._open(self.cursor._replace(saved_at=0, saved=None)):
            return
        # A stream that counts its own passes, or shuffles what the last one left, is one epoch further each time.
        for _ in range(0 if self._is_from_datasets or self.cursor.saved else plan.epoch):
            set_globals(start)
            if self._open(self.cursor):
                return
        raise cannot_carry_on(
            plan.epoch,
            "its stream gives other samples than it did. If the data is the same, give its shuffles and "
            "augmentations a fixed seed, or let them use the global generators",
        )

    def _open(self, cursor: Cursor) -> bool:
        """Read up to the cursor, and say whether the stream is still the same."""
        plan = self._plan
        self._dataset = self._whole
        if self._is_from_datasets:
            shard = self._number if plan.is_by_shard else None
            self._dataset = datasets_private.open_shard(self._whole, shard, plan.epoch)
        if cursor.saved is not None:
            self._dataset.load_state_dict(pickle.loads(cursor.saved))
        if plan.is_by_shard:
            self._samples = datasets_private.read_whole(self._dataset)
        else:
            self._samples = iter(self._dataset)
        self._is_fresh = True  # Nothing has been taken since it was opened.
        passed = cursor.saved_at
        if cursor.marked > passed:
            distance = cursor.marked - passed
            marked = list(itertools.islice(self._samples, distance - (cursor.span or 1), distance))
            if not marked or digest(marked if cursor.span else marked[0]) != cursor.mark:
                return False
            passed = cursor.marked
        left = cursor.samples - passed
        return sum(1 for _ in itertools.islice(self._samples, left)) == left

    def take(self, count: int) -> list[Any]:
        """The next samples. There are fewer than `count` only at the end."""
        samples, _, marked, mark, saved_at, saved, span = self.cursor
        # The gaps between marks double at first, so that an early position has a recent mark too.
        is_marking = samples >= marked + min(marked, _MARK_EVERY)
        may_save = self._is_stateful and not self._is_fresh and len(self._held) < count
        if is_marking and may_save and self._is_from_datasets:
            # It is taken before the mark, so that the mark shows whether it brings the same samples back.
            saved_at = samples + len(self._held)
            saved = pickle.dumps(self._dataset.state_dict())
        taken = self._held + list(itertools.islice(self._samples, count - len(self._held)))
        samples += len(taken)
        is_done = len(taken) < count
        if is_marking and taken:
            marked = samples
            span = min(max(len(taken) - len(self._held), 1), _MARK_SPAN)
            mark = digest(taken[-span:])
        if self._is_stateful and not self._is_from_datasets and not is_done:
            if self._is_fresh and saved:  # Otherwise it would repeat the random draws of the epoch's start.
                self._plan.seed_globals(self._number, samples)
            saved_at = samples
            saved = pickle.dumps(self._dataset.state_dict())
        if self._plan.is_by_shard and not is_done:  # A shard that ends with a batch must not be opened again.
            self._held = list(itertools.islice(self._samples, 1))
            is_done = not self._held
        if is_done:
            self.cursor = Cursor(samples, is_done=True)
        else:
            self.cursor = Cursor(samples, False, marked, mark, saved_at, saved, span)
        self._is_fresh = False
        return taken


def may_read_ahead(dataset: object) -> bool:
    """Not if it may carry on where it was left: a pass that ends with `break` would lose what was read ahead."""
    parts = [dataset, *getattr(dataset, "__dict__", {}).values()]
    has_memory = is_stateful(dataset) or any(
        isinstance(part, Iterator | Queue | SimpleQueue) for part in parts
    )
    return datasets_private.is_from_datasets(dataset) or not has_memory


@dataclass
class StreamReader(IterableDataset[StreamStep | None]):
    """The dataset of the loader that runs a stream's workers."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None

    def start_worker(self, worker_id: int) -> None:
        # Scripts divide a stream among workers by changing `get_worker_info().dataset`.
        info: Any = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.worker_init_fn:
            self.worker_init_fn(worker_id)

    def __iter__(self) -> Iterator[StreamStep | None]:
        info: Any = torch.utils.data.get_worker_info()
        plan = _received.pop()
        if info.id < plan.turn:
            yield None  # torch always begins with worker 0.
        if plan.reseed and hasattr(self.dataset, "set_epoch"):  # A persistent worker has an older copy.
            with globals_kept(plan.epoch_seed):
                self.dataset.set_epoch(plan.epoch)
        steps = self.steps(plan, info.id)
        if not self._may_draw():
            yield from steps
            return
        # The ranks collate different samples, so their draws there must not reach the stream's generators.
        for step in isolated(steps, None, read_ahead=True):
            if step.is_witness:
                yield step
                continue
            piece, cursor = step.moved[-1]
            seed_globals(derive(plan.seed, plan.rank, piece, cursor.samples))
            yield step._replace(batch=self._try_to_collate(step.batch), is_collated=True)

    def batch_of(self, step: StreamStep) -> Any:
        """Without workers, a `collate_fn` draws from the script's generators, and so runs only now."""
        if isinstance(step.batch, RemoteError):
            raise step.batch.rebuild()
        return step.batch if step.is_collated else self._collate(step.batch)

    def _may_draw(self) -> bool:
        return self.collate_fn not in (default_collate, default_convert)

    def _collate(self, samples: list[Any]) -> Any:
        return self.collate_fn(samples if self.batch_size else samples[0])

    def _try_to_collate(self, samples: list[Any]) -> Any:
        """An error matters only once its batch is due, and not at all if that is skipped."""
        try:
            return self._collate(samples) if samples else None
        except Exception as error:
            return RemoteError.of(error)

    def steps(self, plan: ReadingPlan, reader: int) -> Iterator[StreamStep]:
        batch_size = self.batch_size or 1
        size = plan.size
        rank = plan.rank % size
        smallest_batch = batch_size if self.drop_last else 1
        is_exact = plan.is_exact and size > 1
        # So many make no batch even for rank 0, whose share is the longest.
        too_few = batch_size * size - 1 if is_exact and self.drop_last else (smallest_batch - 1) * size
        collates = not self._may_draw()
        groups = self._groups(plan, reader, batch_size * size)
        if is_exact and not self.drop_last and may_read_ahead(self.dataset):
            groups = _spread(groups, size)
        witness = _Witness(reader) if plan.compares_workers else None
        for group, moved in groups:
            if witness:
                yield from witness.see(group)
            if len(group) <= too_few:
                break
            mine = group
            if size > 1:
                pads = plan.even and not (is_exact and len(group) >= size)
                mine = share_of(group, rank, size, padding=group if pads else [])
            if len(mine) < smallest_batch:
                mine = []
            summary = _digest_of(group, moved) if size > 1 else 0
            batch = self._try_to_collate(mine) if collates else mine
            real = share_length(len(group), rank, size)
            yield StreamStep(batch, collates, len(mine), real, summary, reader, moved)
        if witness:
            yield from witness.end()

    def _groups(self, plan: ReadingPlan, reader: int, wanted: int) -> Iterator[tuple[list[Any], list[Any]]]:
        """Groups of `wanted` samples from the reader's pieces, and then what is left. Each has its `moved`."""
        group: list[Any] = []
        moved: list[tuple[int, Cursor]] = []
        for number in plan.pieces[reader]:
            if plan.cursors.get(number, Cursor()).is_done:
                continue
            piece = _Piece(self.dataset, number, plan)
            while not piece.cursor.is_done:
                group += piece.take(wanted - len(group))
                moved.append((number, piece.cursor))
                if len(group) == wanted:
                    yield group, moved
                    group = []
                    moved = []
        yield group, moved


def _spread(
    groups: Iterator[tuple[list[Any], list[Any]]], size: int
) -> Iterator[tuple[list[Any], list[Any]]]:
    """The last group takes over samples from the one before, so that every rank gets something of both."""
    group, moved = next(groups)
    for following, following_moved in groups:
        moving = lacking(len(following), len(group), size)
        piece, cursor = moved[-1]
        if 0 < moving <= cursor.samples:
            yield group[:-moving], [*moved[:-1], (piece, Cursor(cursor.samples - moving))]
            group, moved = group[-moving:] + following, [(piece, cursor), *following_moved]
        else:
            yield group, moved
            group, moved = following, following_moved
    yield group, moved


class _Witness:
    """Sums up a worker's samples in any order. Two workers with one sum have not divided the stream."""

    def __init__(self, reader: int) -> None:
        self._reader = reader
        self._digests: list[int] = []

    def see(self, samples: list[Any]) -> Iterator[StreamStep]:
        before = len(self._digests)
        if before <= _WITNESSED_IN_ALL:
            self._digests += map(digest, samples)
        if before < _WITNESSED_FIRST <= len(self._digests):
            yield from self._statement()

    def end(self) -> Iterator[StreamStep]:
        if len(self._digests) <= _WITNESSED_IN_ALL:
            yield from self._statement()

    def _statement(self) -> Iterator[StreamStep]:
        # Every worker makes one at the same turn, or the order of the batches would change.
        is_telling = len(set(self._digests)) > max(1, len(self._digests) // 4)
        summary = sum(self._digests) if is_telling else 0
        yield StreamStep(None, True, 0, 0, summary, self._reader, [], is_witness=True)


def _digest_of(group: list[Any], moved: list[tuple[int, Cursor]]) -> int:
    _, cursor = moved[-1]
    is_early = cursor.samples - len(group) < _COMPARED
    return digest(group if is_early or is_plain(group[0]) else group[-1])


_received: list[ReadingPlan] = []  # in a worker, the plan of the pass that is about to begin


@dataclass
class Parcel:
    """A plan on its way to a worker, in place of its first index. A persistent worker gets nothing else from us."""

    plan: ReadingPlan

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.plan,)


def _receive(plan: ReadingPlan) -> None:
    _received[:] = [plan]
