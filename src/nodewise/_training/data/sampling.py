"""A map-style loader's order of indices in an epoch. It follows from the seed and the epoch, and nothing else."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..._base.debug import swallow
from .batches import digest
from .generators import derive, fresh_generators, globals_kept, isolated

CHUNK = 4096  # indices that are drawn at a time, because a sampler may be endless

OnChunk = Callable[[int, list[Any]], None]  # It gets a chunk's number, and its items.


class _Rejoined:
    """The order that a DistributedSampler deals out. We deal it in the same way, and can do so from any sample on."""

    def __init__(self, sampler: data.DistributedSampler[Any]) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return min(self.sampler.total_size, len(self.sampler.dataset))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        whole = copy.copy(self.sampler)
        whole.rank = 0
        whole.num_replicas = 1
        whole.num_samples = whole.total_size = len(self)
        return iter(whole)


class SamplerOrder:
    """What a loader's sampler yields: the indices of samples, or whole batches of them."""

    def __init__(self, loader: data.DataLoader[Any], rank: int, size: int) -> None:
        batches = loader.batch_sampler
        # A plain batch sampler is rebuilt around each rank's samples. Any other forms its batches for a
        # reason (such as equal lengths), so those are dealt out whole.
        self.batching = batches if type(batches) is data.BatchSampler else None
        self.has_own_batches = batches is not None and self.batching is None
        self._source: Any
        if batches is None:
            self._source = loader.sampler
        elif self.batching is None:
            self._source = batches
        else:
            self._source = self.batching.sampler
        self._dataset = loader.dataset
        is_torchs = getattr(type(self._source), "__iter__", None) is data.DistributedSampler.__iter__
        self.is_rejoined = is_torchs and (self._source.rank, self._source.num_replicas) == (rank, size)
        if self.is_rejoined:
            self._source = _Rejoined(self._source)
        self._chain = _chain(self._source)
        self.distributed = None if self.is_rejoined else next(filter(_is_distributed, self._chain), None)

    def length(self) -> int | None:
        return length_of(self._source)

    def samples_in(self, item: Any) -> list[Any]:
        """With `batch_size=None`, a sampler may yield lists of indices for the dataset to take at once."""
        is_batch = self.has_own_batches or (self.batching is None and isinstance(item, list))
        return list(item) if is_batch else [item]

    def fixed_indices(self) -> int:
        """A digest of the lists of indices that the sampler holds."""
        return _digest_heads([getattr(sampler, "indices", sampler) for sampler in self._chain])

    def sampler_epoch(self) -> int | None:
        """The epoch last given to the sampler's `set_epoch`, by us or by the user."""
        epochs = (getattr(sampler, "epoch", None) for sampler in self._chain if hasattr(sampler, "set_epoch"))
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def set_epoch(self, epoch: int, seed: int) -> None:
        samplers = [sampler for sampler in self._chain if hasattr(sampler, "set_epoch")]
        if samplers:
            with globals_kept(derive(seed, "set_epoch")):  # Some samplers shuffle here.
                for sampler in samplers:
                    sampler.set_epoch(epoch)

    def is_torchs(self) -> bool:
        """Whether it is what `shuffle=True` or `shuffle=False` makes, whose order we can compute directly."""
        source = self._source
        if type(source) is data.RandomSampler:
            return not source.replacement and len(source) == len(source.data_source)
        return type(source) is data.SequentialSampler

    def draw(self, seed: int, start: int, on_chunk: OnChunk | None = None) -> tuple[list[Any], Iterator[Any]]:
        """The order's first chunk, and its items from the sample `start` on. `on_chunk` sees what a sampler gave."""
        if self.is_torchs():
            chunk_at = self._computed(seed)
            starts = range(start, len(self._source), CHUNK)
            return chunk_at(0), itertools.chain.from_iterable(map(chunk_at, starts))
        chunks = isolated(self._chunks(seed, on_chunk), seed)
        head = next(chunks, [])
        items = itertools.chain(head, itertools.chain.from_iterable(chunks))
        return head, self._after(items, start)

    def replay(self, seeds: list[int]) -> None:
        """Draw the earlier epochs' orders, for a sampler that shuffles what the last epoch left."""
        for epoch, seed in enumerate(seeds):
            self.set_epoch(epoch, seed)
            deque(self.draw(seed, 0)[1], maxlen=0)

    def preview(self, seed: int, epoch: int) -> list[Any] | None:
        """The epoch's first chunk. It is drawn from a copy, because iterating may change a sampler."""
        if self.is_torchs():
            return None
        # A sampler may be beyond copying, or the script may have yet to set it up. The ranks still compare what
        # they draw in each pass.
        with swallow(Exception):
            twin = copy.deepcopy(self, self._ready_copies())
            twin.set_epoch(epoch, seed)
            head, _ = twin.draw(seed, 0)
            return head
        return None

    def _ready_copies(self) -> dict[int, Any]:
        """A memo for `deepcopy`, which spares it the large things that samplers refer to."""
        copies: dict[int, Any] = {id(self._dataset): self._dataset}
        for sampler in self._chain:
            for value in getattr(sampler, "__dict__", {}).values():
                if isinstance(value, data.Dataset | torch.nn.Module):
                    copies[id(value)] = value
                elif type(value) is list and value and isinstance(value[0], int | float):
                    copies[id(value)] = value.copy()
        return copies

    def _computed(self, seed: int) -> Callable[[int], list[int]]:
        """torch's own sampler would shuffle twice, and turn every index into a Python object."""
        length = len(self._source)
        if type(self._source) is data.SequentialSampler:
            return lambda start: list(range(start, min(start + CHUNK, length)))
        if self._source.generator is None:
            first_draw = torch.empty((), dtype=torch.int64).random_(
                generator=torch.Generator().manual_seed(seed)
            )
            generator = torch.Generator().manual_seed(int(first_draw))
        else:
            generator = torch.Generator().manual_seed(derive(seed, 0, "generator"))
        dtype = torch.int32 if length < 2**31 else torch.int64
        shuffled = torch.randperm(length, generator=generator, dtype=dtype, device="cpu")
        return lambda start: shuffled[start : start + CHUNK].tolist()

    def _chunks(self, seed: int, on_chunk: OnChunk | None) -> Iterator[list[Any]]:
        """Iterate the sampler as if the generators that it holds had been seeded, and disturb none of them."""
        generators = fresh_generators(self._chain, seed)
        items = itertools.chain.from_iterable([self._source])  # This calls iter() only at the first draw.
        for number in itertools.count():
            with contextlib.ExitStack() as undo:
                for fields, name, fresh in generators:
                    undo.callback(fields.__setitem__, name, fields[name])
                    fields[name] = fresh
                chunk = list(itertools.islice(items, CHUNK))
            if on_chunk:
                on_chunk(number, chunk)
            yield chunk
            if len(chunk) < CHUNK:
                return

    def _after(self, items: Iterator[Any], samples: int) -> Iterator[Any]:
        """The items that follow the first so many samples."""
        if self.batching is not None:
            return itertools.islice(items, samples, None)
        if samples == 0:
            return items
        for item in items:
            inside = self.samples_in(item)
            if len(inside) > samples:  # The batches have another size than they had.
                return itertools.chain([inside[samples:]], items)
            samples -= len(inside)
            if samples == 0:
                break
        return items


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def contents(dataset: Any) -> int:
    """A digest of a dataset's length, and of the indices of its subsets. An unseeded split shows in it."""
    lists: list[Any] = [[length_of(dataset)]]
    datasets = [dataset]
    for each in datasets:
        if isinstance(each, data.Subset):
            lists.append(each.indices)
            datasets.append(each.dataset)
        elif isinstance(each, data.ConcatDataset):
            datasets += each.datasets
    return _digest_heads(lists)


def _digest_heads(lists: list[Any]) -> int:
    kinds = list, tuple, range, np.ndarray, torch.Tensor
    return digest([list(indices[:CHUNK]) for indices in lists if isinstance(indices, kinds)])


def share_of(group: list[Any], rank: int, size: int, padding: list[Any]) -> list[Any]:
    """Every `size`th item. Shares are made equal with items from `padding`, unless that is empty."""
    if len(group) % size and padding:
        group = group + list(itertools.islice(itertools.cycle(padding), -len(group) % size))
    return group[rank::size]


def lacking(last: int, before: int, size: int) -> int:
    """How many samples the last step must take over from the one before, so that neither needs padding."""
    return size - last if 0 < last < size and before + last >= 2 * size else 0


def share_length(items: int, rank: int, size: int) -> int:
    """How many of so many items a rank gets, without padding."""
    return len(range(rank, items, size))


def batch_count(samples: int, rank: int, size: int, batch_size: int, drop_last: bool) -> int:
    """How many batches a rank makes of its share. With padding, every rank makes as many as rank 0."""
    whole, rest = divmod(share_length(samples, rank, size), batch_size)
    return whole + 1 if rest and not drop_last else whole


def _is_distributed(sampler: object) -> bool:
    knows_size = hasattr(sampler, "num_replicas") or hasattr(sampler, "world_size")
    return isinstance(sampler, data.DistributedSampler) or (knows_size and hasattr(sampler, "rank"))


def _chain(sampler: object) -> list[Any]:
    """A sampler, and those that it wraps."""
    chain = [sampler]
    for outer in chain:
        for name, value in getattr(outer, "__dict__", {}).items():
            wrapped = isinstance(value, data.Sampler) or name.endswith("sampler")
            if wrapped and not any(value is known for known in chain):
                chain.append(value)
    return chain
