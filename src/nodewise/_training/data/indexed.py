"""Passes over a map-style loader: which indices a rank loads at each step, from any position."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..._base.errors import BadValue
from ..._base.text import label, listed
from . import own_generators, workers
from .agreement import LoaderRank, cannot_carry_on
from .batches import Share, digest
from .columns import MOST_ROWS, Certainty, Column, columns_of, difference
from .generators import derive, globals_kept
from .position import Part, Position
from .sampling import CHUNK, SamplerOrder, batch_count, contents, lacking, length_of, share_length, share_of

_BLOCK = 16384  # steps that ranks with data of their own agree on at a time
_GLANCE = 64  # rows of the dataset that the ranks compare as each pass begins


class _IndexedStep(NamedTuple):
    indices: list[Any]  # of this rank's batch: none, one whole batch, or its samples
    share: Share
    samples: int  # of the order, that have been dealt out after this step
    is_last: bool


class IndexedSource:
    """Deals a sampler's order out to the ranks. A sampler that splits itself is left to it."""

    def __init__(self, loader: DataLoader[Any], member: LoaderRank, *, even: bool, split: bool) -> None:
        self._member = member
        self._even = even
        self._dataset = loader.dataset
        self.order = order = SamplerOrder(loader, member.rank, member.size)
        split = split or order.is_rejoined
        self.is_split = member.size == 1 or (split and order.distributed is None)  # whether we split it
        if self.is_split:
            self._rank = member.rank
            self._size = member.size
            self._part = 0
        else:  # This rank deals its own order out to itself alone.
            self._rank = 0
            self._size = 1
            self._part = member.rank + 1
        # Whether the ranks may have different numbers of samples.
        self._may_differ = not (split or self.is_split or isinstance(order.distributed, DistributedSampler))
        self._batch_size: int = getattr(order.batching, "batch_size", 1)
        self._drop_last: bool = getattr(order.batching, "drop_last", False)
        self._head: tuple[int, Part, list[Any]] | None = None  # the latest pass's epoch, part and first chunk
        self.origin: list[Any] = []  # the indices of the latest batch
        self._is_exact = False  # whether the latest pass is an evaluation, which should repeat no sample
        self.has_padded = False  # whether it did so all the same, on any rank
        self._has_drawn = False
        self._feed = workers.Feed()
        self.inner = workers.copy_of(loader)
        source = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self.inner)[source] = self._feed  # torch refuses to assign either one to a finished loader.

    def length(self) -> int | None:
        if self._even and self._may_differ and self._member.lengths:
            return max(self._member.lengths)
        return self._count(0 if self._even else self._rank)

    def _count(self, rank: int) -> int | None:
        items = self.order.length()
        if items is None:
            return None
        return batch_count(items, rank, self._size, self._batch_size, self._drop_last)

    def ends_together(self) -> bool:
        """Whether every rank has as many batches even without padding."""
        if not self.is_split:
            return not self._may_differ
        return self._count(0) is not None and self._count(0) == self._count(self._size - 1)

    def facts(self, at: Position) -> dict[str, Any]:
        """What must be the same on all ranks."""
        order = self.order
        if not self._even and self._sampler_pads():
            raise BadValue(
                "This loader's distributed sampler repeats samples as padding, in spite of even=False. Leave the "
                "sampler out to get each sample exactly once."
            )
        if not self.is_split:
            return {}
        return {
            "length": order.length(),
            "batch_size": self._batch_size if self._even else None,
            "indices": (contents(self._dataset), order.fixed_indices()),
            "order": digest(order.preview(derive(at.seed, at.epoch), at.epoch)),
            "columns": self._columns(),
        }

    def _sampler_pads(self) -> bool:
        kept = self.order.distributed
        return isinstance(kept, DistributedSampler) and kept.total_size > (length_of(kept.dataset) or 0)

    def batches_left(self, at: Position, length: int) -> int:
        if self.order.batching is None or self._may_differ or self._part not in at.parts:
            return length - at.position
        samples = (self.order.length() or 0) - at.parts[self._part].samples
        return batch_count(samples, 0, self._size, self._batch_size, self._drop_last)

    def describe(self, origin: list[Any]) -> str:
        indices = [label(index) for item in origin for index in self.order.samples_in(item)]
        return f"samples {listed(indices, most=256)} of the dataset"

    def own_epoch(self) -> int | None:
        return self.order.sampler_epoch()

    def set_epoch(self, at: Position) -> None:
        self.order.set_epoch(at.epoch, derive(at.seed, at.epoch))

    def complete(self, at: Position) -> None:
        """Add what only a saved position needs."""
        if self._head is None:
            return
        epoch, live, head = self._head
        part = at.parts.get(self._part)
        if part and at.epoch == epoch:
            part.order = self._digest(head, part.samples)
            part.columns = live.columns = live.columns or self._columns()

    def _note_own_seed(self, at: Position) -> None:
        rank = self._member.rank
        if self.inner.num_workers and rank not in at.own_seeds:
            digests = own_generators.digests(own_generators.find(self.inner.dataset, self.inner.collate_fn))
            if digests:
                at.own_seeds = at.own_seeds | {rank: derive(*digests.values())}

    def _columns(self, most: int = MOST_ROWS) -> list[Column]:
        return columns_of(self._dataset, most, self.inner.collate_fn)

    def adopt(self, at: Position) -> str | None:
        """Make a loaded position this rank's, or say why its epoch cannot be carried on."""
        self._head = None
        if not at.position:
            return None
        if self.order.is_rejoined and at.parts and 0 not in at.parts and not at.layout:
            own = next(iter(at.parts.values()))  # nodewise 0.2 counted each rank's samples of such a sampler.
            at.parts = {0: Part(own.samples * at.world_size, own.data)}
        has_same_size = at.world_size == self._member.size
        part = at.parts.get(self._part)
        was_split = 0 in at.parts
        if at.is_at_end:
            at.parts = {}
        elif at.layout or (at.parts and was_split != self.is_split):
            return "it was split among the ranks in another way"
        elif not has_same_size and not (part and self.is_split):
            cause = "its sampler splits itself" if at.parts else "nodewise 0.1 counted only its batches"
            return f"it had {at.world_size} rank(s) and now has {self._member.size}, and {cause}"
        elif not at.parts:  # The oldest form of a position counts batches, and does not note the epoch's end.
            length = self._count(0)
            at.is_at_end = length is not None and 0 < length <= at.position
        elif part is None:  # It is another rank's position, of which only the number of batches helps.
            at.parts = {}
        else:
            at.parts = {self._part: part}
        return None

    def batches(self, at: Position, *, is_exact: bool) -> Iterator[tuple[Any, Share]]:
        self._is_exact = is_exact
        self.has_padded = is_exact and self._sampler_pads()
        seed = derive(at.seed, at.epoch)
        if at.is_at_end:
            return
        steps = self._steps(at, seed)
        if self._even and self._may_differ:
            for block in self._padded(steps, at, seed):
                yield from self._load(block, at, seed)
        else:
            yield from self._load(steps, at, seed)

    def _steps(self, at: Position, seed: int) -> Iterator[_IndexedStep]:
        """This rank's steps from the position on."""
        is_counted = self._part in at.parts  # Otherwise only the number of batches is known.
        part = at.parts.setdefault(self._part, Part())
        if not is_counted and self.order.batching is not None:
            part.samples = at.position * self._batch_size * self._size
            is_counted = True
        self._check_dataset(part, at.epoch)
        self._catch_up(part, at)
        on_chunk = self._member.order_reporter(at.epoch) if self.is_split else None
        head, items = self.order.draw(seed, part.samples, on_chunk)
        if part.order not in (None, self._digest(head, part.samples)):
            raise cannot_carry_on(
                at.epoch, "its sampler gives another order, as when it shuffles without a seed"
            )
        self._head = at.epoch, part, head
        if self.is_split and self._member.size > 1:
            self._member.report_dataset(at.epoch, self._columns(_GLANCE))
            if self._even:  # Otherwise a rank with fewer batches may rightly be an epoch ahead.
                self._member.report_pass(at.epoch, head)
        padding = head[: self._size] if self._even else []
        steps = self._deal(items, padding, part.samples)
        if not is_counted:
            for step in itertools.islice(steps, at.position):
                part.samples = step.samples
        return steps

    def _check_dataset(self, part: Part, epoch: int) -> None:
        """This waits for the pass, because a script may set its dataset up for the epoch after it has resumed."""
        now = contents(self._dataset)
        if part.data not in (None, now):
            raise cannot_carry_on(epoch, "its dataset has another length, or is another subset, than it was")
        part.data = now
        what = part.columns and difference(part.columns, self._columns(), Certainty.VALUES)
        if what:
            raise cannot_carry_on(epoch, f"its {what} than it had")

    def _catch_up(self, part: Part, at: Position) -> None:
        """A sampler that shuffles its own list in place has the saved order only after the earlier epochs' shuffles."""
        is_fresh = not self._has_drawn
        self._has_drawn = True
        if not (is_fresh and at.epoch and part.order is not None and self.order.length() is not None):
            return
        head = self.order.preview(derive(at.seed, at.epoch), at.epoch)
        if head is not None and self._digest(head, part.samples) != part.order:
            self.order.replay([derive(at.seed, epoch) for epoch in range(at.epoch)])
            self.set_epoch(at)

    def _deal(self, items: Iterator[Any], padding: list[Any], samples: int) -> Iterator[_IndexedStep]:
        """Each step takes a group of items for all ranks. `samples` of the order came before `items`."""
        rank = self._rank
        size = self._size
        is_exact = self._is_exact
        group_size = self._batch_size * size
        smallest_batch = self._batch_size if self._drop_last else 1
        # So many make no batch even for rank 0, whose share is the longest.
        too_few = group_size - 1 if is_exact and self._drop_last else (smallest_batch - 1) * size
        items_are_samples = self.order.batching is not None
        has_usual_shares = self.order.distributed is None
        usual_share = self._share(self._batch_size, self._batch_size, 0)
        group = list(itertools.islice(items, group_size))
        while len(group) > too_few:
            following = list(itertools.islice(items, group_size))
            if is_exact and len(following) < size and not self._drop_last:
                self._spread(group, following)
            if items_are_samples:
                samples += len(group)
            else:
                samples += sum(len(self.order.samples_in(item)) for item in group)
            if has_usual_shares and len(group) == group_size:
                mine = group[rank::size]
                share = usual_share
            else:
                mine = share_of(group, rank, size, [] if is_exact and len(group) >= size else padding)
                if len(mine) < smallest_batch:
                    mine = []
                share = self._share(len(mine), share_length(len(group), rank, size), samples)
            yield _IndexedStep(mine, share, samples, is_last=len(following) <= too_few)
            group = following

    def _spread(self, group: list[Any], following: list[Any]) -> None:
        """Change the last two groups so that every rank gets something of both, if there is enough for that."""
        size = self._size
        if self.order.has_own_batches:  # The largest batches are halved.
            both = [list(batch) for batch in group + following]
            wanted = 2 * size if following else size
            while len(both) < wanted <= sum(map(len, both)):
                place = max(range(len(both)), key=lambda number: (len(both[number]), number))
                half = len(both[place]) // 2
                both[place : place + 1] = both[place][:half], both[place][half:]
            group[:], following[:] = both[:size], both[size:]
        elif moving := lacking(len(following), len(group), size):
            following[:0] = group[-moving:]
            del group[-moving:]
        self.has_padded = self.has_padded or len(group) < size

    def _padded(
        self, steps: Iterator[_IndexedStep], at: Position, seed: int
    ) -> Iterator[Iterator[_IndexedStep]]:
        """Blocks of steps that are as long on every rank, where each has data of its own."""
        first_steps: list[_IndexedStep] = []  # A rank that runs out repeats these.
        is_over = False
        while not is_over:
            block = list(itertools.islice(steps, _BLOCK))
            has_ended = not block or block[-1].is_last
            counts, ends = zip(*self._member.exchange((len(block), has_ended)), strict=True)
            is_over = all(ends)
            self.has_padded = self.has_padded or min(counts) < max(counts)
            padded, total = max(counts) - min(counts), at.position + max(counts)
            if padded > max(1, total // 10) and not self._is_exact:
                self._member.imbalance = f"{padded:,} of its {total:,} steps"
            samples = block[-1].samples if block else at.parts[self._part].samples
            missing = range(at.position + len(block), at.position + max(counts))
            if missing:
                first_steps = first_steps or self._first_steps(seed)
                for number in missing:
                    step = first_steps[number % len(first_steps)]
                    block.append(step._replace(share=step.share._replace(real=0), samples=samples))
            # Only the last step of the last block ends the pass, wherever this rank's own data ended.
            block = [step._replace(is_last=False) for step in block]
            if is_over and block:
                block[-1] = block[-1]._replace(is_last=True)
            yield iter(block)

    def _first_steps(self, seed: int) -> list[_IndexedStep]:
        _, items = self.order.draw(seed, 0)
        steps = list(itertools.islice(self._deal(items, [], 0), _BLOCK))
        if not steps:
            raise BadValue(
                f"Rank {self._member.rank} has no batch at all, so it has none to repeat while the others work. Give "
                "every rank some data, or give prepare() all of it and leave out split=False."
            )
        return steps

    def _load(self, steps: Iterator[_IndexedStep], at: Position, seed: int) -> Iterator[tuple[Any, Share]]:
        """Have the inner loader load these steps. It starts anew after each `skip`, which may come at any batch."""
        part = at.parts[self._part]
        has_length = self.order.length() is not None
        ahead: deque[_IndexedStep] = deque()  # These have been asked for, and not yet handed out.

        def move_past(step: _IndexedStep) -> None:
            at.position += 1
            at.is_at_end = step.is_last and has_length
            part.samples = step.samples

        self._feed.length = lambda: max((self.length() or 0) - at.position, 0)
        while True:
            for step in itertools.islice(steps, at.skip):
                move_past(step)
                at.skip -= 1
            self._feed.indices = functools.partial(self._indices, steps, ahead, at, seed)
            self.inner.generator.manual_seed(derive(seed, self._member.rank))
            self._note_own_seed(at)
            batches = _iterate(self.inner)
            if self._member.has_peers and not self.inner.num_workers:
                batches = _seeded(batches, lambda: derive(seed, self._member.rank, at.position))
            for batch in batches:
                if ahead:  # A subclass may make more batches than it is given.
                    step = ahead.popleft()
                    move_past(step)
                    self.origin = step.indices
                yield batch, step.share
                if at.skip:
                    break
            else:
                return
            del batches  # Its workers end before the next ones start.
            steps = itertools.chain(list(ahead), steps)
            ahead.clear()

    def _indices(
        self, steps: Iterator[_IndexedStep], ahead: deque[_IndexedStep], at: Position, seed: int
    ) -> Iterator[Any]:
        """What the inner loader gets from its sampler. Each step that it takes is added to `ahead`."""
        items_are_samples = self.order.batching is not None
        rank = self._member.rank
        is_training = torch.is_grad_enabled()
        for number, step in enumerate(steps, at.position):
            ahead.append(step)
            if not step.indices:
                continue
            index = step.indices if items_are_samples else step.indices[0]
            if self.inner.num_workers:
                own_seed = derive(at.own_seeds.get(rank), at.epoch, rank, number) if is_training else None
                yield workers.Seeded(index, derive(seed, rank, number), own_seed)
            else:
                yield index

    def _share(self, size: int, real: int, samples: int) -> Share:
        """Of a step with `size` indices, `real` of which are not our padding, and after which `samples` are out."""
        if self.order.batching is None:
            return Share.of_whole_batch(self._member.rank, is_real=real > 0)
        kept = self.order.distributed
        if isinstance(kept, DistributedSampler) and kept is self.order.batching.sampler:
            # That sampler's own padding follows this rank's real samples.
            all_real = share_length(len(kept.dataset), kept.rank, kept.num_replicas)  # type: ignore[arg-type]
            earlier = samples - size
            return Share(kept.rank, size, max(all_real - earlier, 0), is_interleaved=True)
        return Share(self._member.rank, size, real, is_interleaved=self.is_split)

    def _digest(self, head: list[Any], samples: int) -> int:
        flat = itertools.chain.from_iterable(map(self.order.samples_in, head))
        return digest(list(itertools.islice(flat, min(samples, CHUNK))))


def _seeded(batches: Iterator[Any], seed: Callable[[], int]) -> Iterator[Any]:
    """Ranks that get the same samples must also augment them alike, however the script has seeded them."""
    while True:
        with globals_kept(seed()):
            taken = list(itertools.islice(batches, 1))
        if not taken:
            return
        yield taken.pop()


def _iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """Without workers, leaving out torch's iterator saves as much for each batch as our own counting costs."""
    if (
        type(loader) is not DataLoader
        or loader.num_workers
        or loader.pin_memory
        or loader.batch_sampler is None
    ):
        return workers.start(loader)
    dataset = loader.dataset

    def fetch_each(indices: list[Any]) -> list[Any]:
        return [dataset[index] for index in indices]

    fetch = getattr(dataset, "__getitems__", None) or fetch_each
    return map(loader.collate_fn, map(fetch, loader.batch_sampler))
