"""Passes over a stream: which rank and worker reads what, and how the pass ends on all ranks at once."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader, IterDataPipe

from ..._base.errors import BadValue
from . import datasets_private, libraries, workers
from .agreement import LoaderRank
from .batches import Share
from .generators import GLOBALS, derive, get_globals, globals_kept, isolated
from .lockstep import in_lockstep
from .position import Part, Position, StreamLayout
from .reading import Parcel, ReadingPlan, StreamReader, StreamStep, may_read_ahead
from .sampling import batch_count, length_of

_MOST_AHEAD = 256  # steps
_MOST_AHEAD_FROM_WORKERS = 16  # A batch from a worker holds an open file for each of its tensors.
_POOL_OPTIONS = (
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)
_WORKERS = "workers"  # the generator from which torch seeds a loader's workers
_ONE_RANKS = "the state is only one rank's, whereas nw.Checkpoints saves every rank's"


class StreamSource:
    """Splits a stream by shard where it can. Otherwise every rank reads all of it, and keeps its share."""

    def __init__(self, loader: DataLoader[Any], member: LoaderRank, *, even: bool, split: bool) -> None:
        self._member = member
        self._even = even
        self.inner = libraries.adapted(loader, member.rank, member.size)
        self._dataset = self.inner.dataset
        # A library that splits its stream has seeds of its own for what must be alike.
        is_librarys = libraries.splits_itself(self._dataset)
        # In one process it makes no difference, and stored positions say that it was split.
        is_own = datasets_private.splits_itself(self._dataset) or (is_librarys and member.size > 1)
        self.is_split = split and not is_own
        self._follows_script = not (split or is_librarys) and member.size > 1  # See `compare_generators`.
        self._generator = loader.generator
        self._alike: tuple[str, ...] = ()
        # Only such a loader knows how to read its stream, so its batches are dealt out whole.
        is_special = type(loader).__iter__.__module__.partition(".")[0] not in ("torch", "torchdata")
        self._is_opaque = is_special or isinstance(self._dataset, IterDataPipe)
        count = datasets_private.shard_count(self._dataset) if self.is_split and not self._is_opaque else 0
        self._shards = count if count > 1 else 0  # It is 0 for a stream that is read whole.
        self.contents = datasets_private.contents(self._dataset) if self._shards else None
        self.origin: Any = None  # what `describe` needs to know of the latest batch
        # This says whether the latest pass was an evaluation that repeated samples, on any rank.
        self.has_padded = False
        self._has_compared_workers = False
        self._feed = workers.Feed()
        self._pool: DataLoader[Any] | None = None

    def length(self) -> int | None:
        if self._even and self._member.lengths and not self.is_split:
            return self._member.mean_length()
        size = self._member.size if self.is_split else 1
        # With padding, every rank has as many batches as rank 0.
        rank = self._member.rank if self.is_split and not self._even else 0
        items = length_of(self.inner if self._is_opaque else self._dataset)
        if items is None:
            return None
        drop_last = self.inner.drop_last and not self._is_opaque
        return batch_count(items, rank, size, self._items_per_batch(), drop_last)

    def _items_per_batch(self) -> int:
        """The items of an opaque loader are its whole batches."""
        return 1 if self._is_opaque else self.inner.batch_size or 1

    def ends_together(self) -> bool:
        """Without padding, nobody knows in advance."""
        return False

    def facts(self, at: Position) -> dict[str, Any]:
        """What must be the same on all ranks. The samples themselves are compared as they come."""
        facts = {
            "shards": self.contents,
            "batch_size": self.inner.batch_size,
            "workers": self.inner.num_workers,
        }
        return facts if self.is_split else {}

    def compare_generators(self) -> None:
        """Collective. A stream that splits itself may count on all ranks shuffling alike, or on their differing.

        So its generators are alike on all ranks where the script's are.
        """
        if self._follows_script:
            states = dict(zip(GLOBALS, get_globals(), strict=True))
            states[_WORKERS] = (self._generator or torch.default_generator).get_state()
            self._alike = self._member.alike(states)

    def batches_left(self, at: Position, length: int) -> int:
        if not (self.is_split and 0 in at.parts):
            return length - at.position
        samples = sum(cursor.samples for cursor in at.parts[0].cursors.values())
        return length - samples // (self._member.size * self._items_per_batch())

    def describe(self, origin: Any) -> str:
        if origin is None:
            return "samples of the stream"
        epoch, position, reader, moved = origin
        ends = []
        for piece, cursor in moved:
            source = f"shard {piece}" if self._shards else f"reader {reader}"
            ends.append(f", up to sample {cursor.samples - 1} of {source}")
        return f"the samples of the stream's batch {position - 1} in epoch {epoch}{''.join(ends)}"

    def own_epoch(self) -> int | None:
        epoch = getattr(self._dataset, "epoch", None) if hasattr(self._dataset, "set_epoch") else None
        return epoch if isinstance(epoch, int) else None

    def set_epoch(self, at: Position) -> None:
        if hasattr(self._dataset, "set_epoch") and not _has_only_a_count(at):
            with globals_kept(derive(at.seed, at.epoch, "set_epoch")):
                self._dataset.set_epoch(at.epoch)

    def complete(self, at: Position) -> None:
        """A stream's position is always complete."""

    def adopt(self, at: Position) -> str | None:
        """Make a loaded position this rank's, or say why its epoch cannot be carried on."""
        if not at.position:
            return None
        old = at.layout
        new = self._layout(at)
        size = self._member.size
        if old is None:
            is_oldest_form = not at.parts and at.world_size == size == 1
            return None if is_oldest_form else "it was not split as this stream is"
        if (old.is_split, old.shards is None) != (new.is_split, new.shards is None):
            return "it was split among the ranks in another way"
        if any(part.data != self.contents for part in at.parts.values()):
            return "its stream has other shards, or another seed for shuffling, than it had"
        if at.world_size != size and not self.is_split:
            return f"it had {at.world_size} rank(s) and now has {size}, and its stream splits itself"
        if old.shards is not None and (at.world_size, old.workers) != (size, new.workers):
            return self._redeal(at, old, new)
        if old.workers != new.workers:
            self._member.warn(
                f"The stream was saved with num_workers={old.workers}, and it decides what each worker reads. So "
                f"epoch {at.epoch} is finished with that many, and the next has {new.workers}."
            )
        is_changed = old.is_changed or old.batch_size != new.batch_size
        at.layout = msgspec.structs.replace(old, batch_size=new.batch_size, is_changed=is_changed)
        number = self._part_number(old)
        if number not in at.parts and is_changed:  # Otherwise the number of batches is enough.
            return _ONE_RANKS
        at.parts = {number: at.parts[number]} if number in at.parts else {}
        return None

    def _redeal(self, at: Position, old: StreamLayout, new: StreamLayout) -> str | None:
        """Deal the unfinished shards out to the new readers. Those that are begun go first, to different ones."""
        if 0 not in at.parts and len(at.parts) < at.world_size:
            return _ONE_RANKS
        cursors = {shard: cursor for part in at.parts.values() for shard, cursor in part.cursors.items()}
        left = [shard for shard in old.shards or () if shard not in cursors or not cursors[shard].is_done]
        left.sort(key=lambda shard: shard not in cursors)
        layout = msgspec.structs.replace(new, shards=tuple(left), is_changed=True, is_exact=old.is_exact)
        own_shards = itertools.chain.from_iterable(self._pieces(layout))
        mine = {shard: cursors[shard] for shard in own_shards if shard in cursors}
        at.layout = layout
        at.parts = {self._part_number(layout): Part(data=self.contents, cursors=mine)}
        return None

    def _layout(self, at: Position) -> StreamLayout:
        order = list(range(self._shards))
        if order and at.epoch and datasets_private.is_shuffled(self._dataset):
            random.Random(derive(at.seed, at.epoch)).shuffle(order)
        count = 0 if self._is_opaque else self.inner.num_workers
        return StreamLayout(
            self.is_split, count, self.inner.batch_size or 1, tuple(order) or None, alike=self._alike
        )

    def _is_shared(self, layout: StreamLayout) -> bool:
        """Whether every rank reads the same pieces."""
        if not layout.is_split:
            return False
        return layout.shards is None or layout.is_exact or len(layout.shards) < self._member.size

    def _part_number(self, layout: StreamLayout) -> int:
        return 0 if self._is_shared(layout) else self._member.rank + 1

    def _pieces(self, layout: StreamLayout) -> list[list[int]]:
        readers = max(layout.workers, 1)
        if layout.shards is None:
            return [[reader] for reader in range(readers)]
        mine = layout.shards
        if not self._is_shared(layout):
            mine = mine[self._member.rank :: self._member.size]
        return [list(mine[reader::readers]) for reader in range(readers)]

    def batches(self, at: Position, *, is_exact: bool) -> Iterator[tuple[Any, Share]]:
        if _has_only_a_count(at):
            yield from self._after_counted_batches(at)
            return
        if self._even and not at.layout:  # With even=False, the ranks need not make the same passes.
            self.compare_generators()
        layout = at.layout = at.layout or msgspec.structs.replace(self._layout(at), is_exact=is_exact)
        member = self._member
        is_shared = self._is_shared(layout)
        reader = self._reader()
        part, steps = self._steps(at, layout, reader)
        pin = (
            _Pinning()
            if self.inner.pin_memory and not (layout.workers or self._is_opaque)
            else libraries.unchanged
        )
        has_peers = member.has_peers
        has_padded = False
        for step in steps:
            at.position += 1
            if step.moved:  # Otherwise it is on loan.
                _move_past(step, part)
            has_padded = has_padded or step.real < step.size
            if at.skip:
                at.skip -= 1
            elif step.size:
                if has_peers and not step.is_collated:  # They must all draw alike.
                    with globals_kept(derive(at.seed, at.epoch, member.rank, at.position)):
                        batch = reader.batch_of(step)
                else:
                    batch = reader.batch_of(step)
                self.origin = at.epoch, at.position, step.reader, step.moved
                if reader.batch_size:
                    yield pin(batch), Share(member.rank, step.size, step.real, is_shared)
                else:
                    yield pin(batch), Share.of_whole_batch(member.rank, is_real=step.real > 0)
        self.has_padded = is_exact and any(member.exchange(has_padded))

    def _steps(
        self, at: Position, layout: StreamLayout, reader: StreamReader
    ) -> tuple[Part, Iterator[StreamStep]]:
        """This rank's part of the position, and its steps from there on."""
        number = self._part_number(layout)
        is_own_state = number in at.parts
        part = at.parts.setdefault(number, Part(data=self.contents))
        steps = self._read(reader, self._plan(at, layout, part), layout)
        if not is_own_state:  # Only the number of batches is known.
            for step in itertools.islice(steps, at.position):
                _move_past(step, part)

        def note_lending() -> None:
            at.layout = msgspec.structs.replace(layout, is_changed=True)

        is_shared = self._is_shared(layout)
        if self._member.size > 1 and (self._even or is_shared):
            steps = in_lockstep(
                self._member, steps, self._most_ahead(layout), None if is_shared else note_lending
            )
        return part, steps

    def _plan(self, at: Position, layout: StreamLayout, part: Part) -> ReadingPlan:
        member = self._member
        common_seed = derive(at.seed, at.epoch)
        alike = layout.alike
        if layout.workers:  # torch seeds all three of a worker's generators from one number.
            alike = GLOBALS if _WORKERS in layout.alike else ()
        return ReadingPlan(
            seed=common_seed if layout.is_split else derive(at.seed, at.epoch, member.rank),
            epoch=at.epoch,
            pieces=self._pieces(layout),
            cursors=dict(part.cursors),
            turn=part.turn,
            is_by_shard=layout.shards is not None,
            rank=member.rank,
            size=member.size if self._is_shared(layout) else 1,
            even=self._even,
            reseed=not layout.workers or (self.inner.persistent_workers and at.epoch > 0),
            epoch_seed=derive(at.seed, at.epoch, "set_epoch"),
            alike=alike,
            common_seed=common_seed,
            is_exact=layout.is_exact,
            compares_workers=layout.workers > 1
            and not (self._shards or part.cursors or self._has_compared_workers),
        )

    def _most_ahead(self, layout: StreamLayout) -> int:
        if layout.workers:
            return _MOST_AHEAD_FROM_WORKERS
        return _MOST_AHEAD if self._may_read_ahead() else 1

    def _may_read_ahead(self) -> bool:
        # With no batching, nothing copies a tensor that the stream fills again for each sample.
        return self.inner.batch_size is not None and may_read_ahead(self._dataset)

    def _reader(self) -> StreamReader:
        loader = self.inner
        if self._is_opaque:
            return StreamReader(
                libraries.Started(loader),
                batch_size=None,
                drop_last=False,
                collate_fn=libraries.unchanged,
                worker_init_fn=None,
            )
        init: Any = loader.worker_init_fn
        return StreamReader(self._dataset, loader.batch_size, loader.drop_last, loader.collate_fn, init.users)

    def _read(self, reader: StreamReader, plan: ReadingPlan, layout: StreamLayout) -> Iterator[StreamStep]:
        are_workers_alike = self._is_shared(layout) or _WORKERS in layout.alike
        seeding_rank = 0 if are_workers_alike else self._member.rank
        self.inner.generator.manual_seed(derive(plan.common_seed, seeding_rank))
        count = layout.workers
        if not count:
            yield from isolated(reader.steps(plan, 0), None, read_ahead=self._may_read_ahead())
            return
        if self._pool is None or self._pool.num_workers != count or not self._pool.persistent_workers:
            self._pool = self._make_pool(reader, count)
        self._feed.indices = lambda: itertools.chain([Parcel(plan)] * count, itertools.repeat(None))
        witnesses: dict[int, int] = {}  # the worker that gave each digest
        for step in filter(None, workers.start(self._pool)):
            if not step.is_witness:
                yield step
            elif step.digest and witnesses.setdefault(step.digest, step.reader) != step.reader:
                raise BadValue(
                    f"The stream gives the same samples in each of its {count} workers, so each would come {count} "
                    "times. Divide it by torch.utils.data.get_worker_info() in its __iter__, or use one worker."
                )
        self._has_compared_workers = True

    def _make_pool(self, reader: StreamReader, count: int) -> DataLoader[Any]:
        pool = DataLoader(
            reader,
            batch_size=None,
            num_workers=count,
            collate_fn=libraries.unchanged,
            worker_init_fn=workers.WorkerInit(reader.start_worker),
            **{name: getattr(self.inner, name) for name in _POOL_OPTIONS},
        )
        # torch allows no sampler for a stream, and only ours reaches its workers.
        vars(pool)["sampler"] = self._feed
        return pool

    def _after_counted_batches(self, at: Position) -> Iterator[tuple[Any, Share]]:
        """Finish an epoch from the oldest form of a position, with the draws that such an epoch had."""
        self.inner.generator.manual_seed(derive(derive(at.seed, at.epoch), 0))
        batches = workers.start(self.inner)
        with globals_kept():
            next(itertools.islice(batches, at.position, at.position), None)
        for batch in batches:
            at.position += 1
            if at.skip:
                at.skip -= 1
            else:
                yield batch, Share.of_whole_batch(0, is_real=True)


def _has_only_a_count(at: Position) -> bool:
    """The oldest form of a position is from a job of one rank, and says only how many batches it had."""
    return at.layout is None and at.position > 0


def _move_past(step: StreamStep, part: Part) -> None:
    part.cursors.update(step.moved)
    part.turn = step.reader + 1


class _Pinning:
    """torch pins only what passes through a loader, so each batch goes through one that has nothing else."""

    def __init__(self) -> None:
        self._waiting: list[Any] = []
        source = libraries.Batches(iter(self._waiting.pop, object()))
        loader = DataLoader(
            source, None, collate_fn=libraries.unchanged, pin_memory=True, generator=torch.Generator()
        )
        self._pinned = iter(loader)

    def __call__(self, batch: Any) -> Any:
        self._waiting.append(batch)
        return next(self._pinned)
