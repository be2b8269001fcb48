"""Reads a stream into batches that each say how far it has got. This runs in a worker, or in the rank itself."""

import copy
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import Queue, SimpleQueue
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from ..._base.debug import swallow
from ..._base.remote_errors import RemoteError
from ..._base.text import warn
from . import shards
from .batches import digest, is_plain
from .generators import derive, get_globals, globals_kept, isolated, seed_globals, set_globals
from .position import Cursor
from .sampling import share_of

_MARK_EVERY = 256  # samples, after the first ones
# Tensors are slow to digest. So after this many, ranks compare only the last of each step.
_COMPARED = 1024


@dataclass
class Task:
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
    is_padding: bool = False

    def seed_globals(self, *parts: int) -> None:
        seed_globals(derive(self.seed, *parts))
        seed_globals(derive(self.common_seed, *parts), self.alike)


class Step(NamedTuple):
    batch: Any  # a list of samples, until it is collated
    is_collated: bool
    size: int
    real: int  # how many samples, from the start, are not padding
    digest: int  # of all ranks' samples in this step, where they read the same stream
    reader: int
    moved: list[tuple[int, Cursor]]


class _Piece:
    """A shard, or all that one reader gets from a stream, opened at a cursor."""

    def __init__(self, dataset: Any, number: int, task: Task) -> None:
        self._whole, self._number, self._task = dataset, number, task
        self.cursor = task.cursors.get(number, Cursor())
        self._is_from_datasets = shards.is_from_datasets(dataset)
        # `datasets` leaves its shuffle buffer out of its state, so loading that would lose samples.
        self._is_stateful = _is_stateful(dataset) and not (
            self._is_from_datasets and shards.is_shuffled(dataset)
        )
        self._held: list[Any] = []
        if task.is_by_shard or task.reseed:
            task.seed_globals(number)
        start = get_globals()
        if self._open(self.cursor):
            return
        set_globals(start)
        if self.cursor.saved and self._open(self.cursor._replace(saved_at=0, saved=None)):
            return
        if task.rank == 0:
            piece = f"shard {number}" if task.is_by_shard else f"reader {number}'s part"
            warn(
                f"The stream does not give the samples that it gave before it was saved, so {piece} of epoch "
                f"{task.epoch} restarts, and up to {self.cursor.samples:,} samples are repeated. If the data is "
                "the same, give its shuffles and augmentations a fixed seed, or let them use the global generators."
            )
        set_globals(start)
        self.cursor = Cursor()
        self._open(self.cursor)

    def _open(self, cursor: Cursor) -> bool:
        """Read up to the cursor, and say whether the stream is still the same."""
        task, self._dataset = self._task, self._whole
        if self._is_from_datasets:
            self._dataset = shards.open_shard(
                self._whole, self._number if task.is_by_shard else None, task.epoch
            )
        if cursor.saved is not None:
            self._dataset.load_state_dict(pickle.loads(cursor.saved))
        self._samples = shards.read_whole(self._dataset) if task.is_by_shard else iter(self._dataset)
        self._is_fresh = True
        passed = cursor.saved_at
        if cursor.marked > passed:
            marked = deque(
                itertools.islice(self._samples, cursor.marked - passed - 1, cursor.marked - passed)
            )
            if not marked or digest(marked[0]) != cursor.mark:
                return False
            passed = cursor.marked
        return (
            sum(1 for _ in itertools.islice(self._samples, cursor.samples - passed))
            == cursor.samples - passed
        )

    def take(self, count: int) -> list[Any]:
        samples, _, marked, mark, saved_at, saved = self.cursor
        is_marking = samples >= marked + min(marked, _MARK_EVERY)
        may_save = self._is_stateful and not self._is_fresh and len(self._held) < count
        if is_marking and may_save and self._is_from_datasets:
            # It is taken before the mark, so that the mark shows whether it brings the same samples back.
            saved_at, saved = samples + len(self._held), pickle.dumps(self._dataset.state_dict())
        taken = self._held + list(itertools.islice(self._samples, count - len(self._held)))
        samples, is_done = samples + len(taken), len(taken) < count
        if is_marking and taken:
            marked, mark = samples, digest(taken[-1])
        if self._is_stateful and not self._is_from_datasets and not is_done:
            if self._is_fresh and saved:  # Otherwise it would repeat the random draws of the epoch's start.
                self._task.seed_globals(self._number, samples)
            saved_at, saved = samples, pickle.dumps(self._dataset.state_dict())
        if self._task.is_by_shard and not is_done:  # A shard that ends with a batch must not be opened again.
            self._held = list(itertools.islice(self._samples, 1))
            is_done = not self._held
        self.cursor = (
            Cursor(samples, True) if is_done else Cursor(samples, False, marked, mark, saved_at, saved)
        )
        self._is_fresh = False
        return taken


def _is_stateful(dataset: object) -> bool:
    return all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))


def may_read_ahead(dataset: object) -> bool:
    """Not if it may carry on where it was left: a pass that ends with `break` would lose what was read ahead."""
    parts = [dataset, *getattr(dataset, "__dict__", {}).values()]
    has_memory = _is_stateful(dataset) or any(
        isinstance(part, Iterator | Queue | SimpleQueue) for part in parts
    )
    return shards.is_from_datasets(dataset) or not has_memory


@dataclass
class Reader(IterableDataset[Step | None]):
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

    def __iter__(self) -> Iterator[Step | None]:
        info: Any = torch.utils.data.get_worker_info()
        task = _received.pop()
        if info.id < task.turn:
            yield None  # torch always begins with worker 0.
        if task.reseed and hasattr(self.dataset, "set_epoch"):  # A persistent worker has an older copy.
            with globals_kept(task.epoch_seed):
                self.dataset.set_epoch(task.epoch)
        steps = self.steps(task, info.id)
        if not self._may_draw():
            yield from steps
            return
        # The ranks collate different samples, so their draws there must not reach the stream's generators.
        for step in isolated(steps, None, read_ahead=True):
            piece, cursor = step.moved[-1]
            seed_globals(derive(task.seed, task.rank, piece, cursor.samples))
            yield step._replace(batch=self._try_to_collate(step.batch), is_collated=True)

    def batch_of(self, step: Step) -> Any:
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

    def steps(self, task: Task, reader: int) -> Iterator[Step]:
        batch_size, rank, size = self.batch_size or 1, task.rank % task.size, task.size
        smallest, collates = batch_size if self.drop_last else 1, not self._may_draw()
        for number, (group, moved) in enumerate(self._groups(task, reader, batch_size * size)):
            if len(group) <= (smallest - 1) * size:  # Rank 0's share is the longest.
                return
            mine = share_of(group, rank, size, group if task.even else []) if size > 1 else group
            mine = mine if len(mine) >= smallest else []
            summary = 0
            if size > 1 or not number:
                is_early = moved[-1][1].samples - len(group) < _COMPARED
                summary = digest(group if is_early or is_plain(group[0]) else group[-1])
            batch = self._try_to_collate(mine) if collates else mine
            yield Step(batch, collates, len(mine), len(range(rank, len(group), size)), summary, reader, moved)

    def _groups(self, task: Task, reader: int, wanted: int) -> Iterator[tuple[list[Any], list[Any]]]:
        group: list[Any] = []
        dataset, moved = self.dataset, []
        # Padding reads from a copy, because the next epoch must find the dataset as this one left it.
        if task.is_padding and not task.is_by_shard:
            dataset = ()
            with swallow(Exception):
                dataset = (copy.deepcopy if _is_stateful(self.dataset) else copy.copy)(self.dataset)
        for number in task.pieces[reader]:
            if task.cursors.get(number, Cursor()).is_done:
                continue
            piece = _Piece(dataset, number, task)
            while not piece.cursor.is_done:
                group += piece.take(wanted - len(group))
                moved.append((number, piece.cursor))
                if len(group) == wanted:
                    yield group, moved
                    group, moved = [], []
        yield group, moved


_received: list[Task] = []


@dataclass
class Parcel:
    """A task on its way to a worker, in place of its first index. A persistent worker gets nothing else from us."""

    task: Task

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.task,)


def _receive(task: Task) -> None:
    _received[:] = [task]
