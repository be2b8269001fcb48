"""Prepared loaders, with each rank's made in this process."""

import collections
import dataclasses
import itertools
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader

from nodewise import NodewiseError
from nodewise._training.data.batches import to_device
from nodewise._training.data.loader import PreparedLoader

ITEMS = range(23)


def prepared(loader, rank=0, size=1, even=True, seed=1, device="cpu", **options):
    return PreparedLoader(
        loader, rank=rank, world_size=size, device=torch.device(device), even=even, seed=seed, **options
    )


def flat(batches):
    return [item for batch in batches for item in torch.as_tensor(batch).flatten().tolist()]


def forever(loader):
    while True:
        yield from loader


def take(batches, count):
    return flat(itertools.islice(batches, count))


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


class GloballyShuffled(data.Sampler):
    def __iter__(self):
        items = np.random.permutation(ITEMS).tolist()
        random.shuffle(items)
        return iter(items)


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        yield from self.rng.permutation(ITEMS).tolist()


class Buckets:
    def __iter__(self):
        batches = [list(ITEMS[start : start + 4]) for start in range(0, len(ITEMS), 4)]
        return iter(random.sample(batches, len(batches)))

    def __len__(self):
        return 6


SHUFFLED = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 3},
    "generator": lambda: {"shuffle": True, "batch_size": 3, "generator": torch.Generator()},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(ITEMS), "batch_size": 3},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * 23, 23, replacement=False)},
    "global": lambda: {"sampler": GloballyShuffled(), "batch_size": 3},
    "own generator": lambda: {"sampler": OwnGenerator(), "batch_size": 3},
    "batch sampler": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(ITEMS), 3, False)},
    "buckets": lambda: {"batch_sampler": Buckets()},
}


@given(st.integers(0, 40), st.integers(1, 9), st.booleans())
@pytest.mark.slow
def test_shards_cover_everything_and_pad_like_torch(count, size, even):
    loaders = [prepared(DataLoader(range(count), None), rank, size, even) for rank in range(size)]
    shards = [list(loader) for loader in loaders]
    assert [len(each) for each in shards] == [len(loader) for loader in loaders]
    if even:
        assert shards == [list(data.DistributedSampler(range(count), size, r, False)) for r in range(size)]
    else:
        assert sorted(itertools.chain(*shards)) == list(range(count))


@given(st.integers(0, 20), st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans())
def test_len_is_the_number_of_batches(count, size, batch_size, drop_last, even):
    for rank in range(size):
        loader = prepared(DataLoader(range(count), batch_size, drop_last=drop_last), rank, size, even)
        sizes = [len(batch) for batch in loader]
        assert len(loader) == len(sizes)
        assert set(sizes if drop_last else sizes[:-1]) <= {batch_size}


@pytest.mark.parametrize("kind", SHUFFLED)
def test_ranks_split_each_epoch_in_a_new_order_and_leave_the_generators_alone(kind):
    ranks = [prepared(DataLoader(ITEMS, **SHUFFLED[kind]()), rank, 4, even=False) for rank in range(4)]
    before = generators()
    epochs = [[item for loader in ranks for item in flat(loader)] for _ in range(2)]
    assert generators() == before
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(ITEMS)
    assert epochs[0] != epochs[1]
    padded = [prepared(DataLoader(ITEMS, **SHUFFLED[kind]()), rank, 4) for rank in range(4)]
    assert len({len(list(loader)) for loader in padded}) == 1


@pytest.mark.parametrize("kind", SHUFFLED)
def test_a_loader_resumes_at_every_position(kind):
    def make(seed):
        return prepared(DataLoader(ITEMS, **SHUFFLED[kind]()), 1, 3, seed=seed)

    unbroken = [flat([batch]) for batch in itertools.islice(forever(make(1)), 20)]
    for stop in range(10):
        first, second = make(1), make(2)
        take(forever(first), stop)
        batches = forever(second)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert take(batches, 20 - stop) == flat(unbroken[stop:])


def test_the_order_for_a_stored_state_never_changes():
    loader = prepared(DataLoader(range(8), shuffle=True))
    loader.load_state_dict({"seed": 5, "epoch": 2, "position": 3, "world_size": 1})
    assert flat(loader) == [2, 6, 1, 0, 7]  # as version 0.1 gave it: checkpoints hold only the state


def test_epochs_after_a_break_a_last_batch_and_a_rollback():
    loader = prepared(DataLoader(ITEMS, 12, shuffle=True))
    epochs = [flat(loader) for _ in range(3)]
    loader.set_epoch(0)
    take(loader, 1)
    halfway = loader.state_dict()
    loader.set_epoch(0)
    assert take(loader, 2) == epochs[0]
    at_the_end = loader.state_dict()
    assert take(loader, 1) == epochs[1][:12]
    assert flat(loader) == epochs[2]

    loader.load_state_dict(at_the_end)
    assert flat(loader) == epochs[1]
    loader.load_state_dict(at_the_end)
    loader.set_epoch(0)  # a script that stored "epoch 0" itself has nothing left to do in it
    assert flat(loader) == []

    batches = iter(loader)
    next(batches)
    loader.load_state_dict(halfway)
    assert flat(batches) == epochs[0][12:]


@pytest.mark.parametrize("state", [None, {}, {"seed": 1, "epoch": 0, "position": -1, "world_size": 1}])
def test_a_foreign_state_is_refused(state):
    with pytest.raises(NodewiseError, match="not the state of a prepared loader"):
        prepared(DataLoader(ITEMS)).load_state_dict(state)


def test_a_distributed_sampler_is_kept_and_follows_either_partys_epoch():
    sampler, twin = (data.DistributedSampler(ITEMS, 2, 1, seed=3) for _ in range(2))
    loader = prepared(DataLoader(ITEMS, 4, sampler=sampler), 1, 2)
    assert loader.sampler is sampler
    for epoch, told in (0, False), (1, False), (7, True), (8, True), (9, False):
        if told:
            sampler.set_epoch(epoch)
        twin.set_epoch(epoch)
        assert flat(loader) == list(twin)


def test_an_endless_sampler_is_read_lazily_and_does_not_repeat_itself():
    sampler = data.RandomSampler(range(10**9), replacement=True, num_samples=10**15)
    items = take(prepared(DataLoader(range(10**9), 1000, sampler=sampler), 1, 2), 6)
    assert len(set(items)) > 5990


def test_a_stream_resumes_in_a_single_process():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return (item for item in ITEMS if random.random() < 2)

    first, second = prepared(DataLoader(Stream(), 4)), prepared(DataLoader(Stream(), 4))
    take(first, 2)
    second.load_state_dict(first.state_dict())
    assert (flat(second), flat(second)) == (list(ITEMS[8:]), list(ITEMS))


class Noisy(data.Dataset):
    offset = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        noise = [random.random(), np.random.rand(), torch.rand(()).item()]
        return torch.tensor([index + self.offset, *noise])


def set_offset(worker):
    data.get_worker_info().dataset.offset = 100


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_random_draws_in_workers_resume_exactly_and_options_are_kept(persistent):
    options = {
        "batch_size": 2,
        "num_workers": 2,
        "persistent_workers": persistent,
        "prefetch_factor": 3,
        "timeout": 100,
        "worker_init_fn": set_offset,
        "collate_fn": torch.cat,
    }

    def make(rank=0):
        return prepared(DataLoader(Noisy(), shuffle=True, multiprocessing_context="fork", **options), rank, 2)

    first, second = make(), make()
    assert {name: getattr(first, name) for name in options} == options
    batches = forever(first)
    start = take(batches, 4)
    second.load_state_dict(first.state_dict())  # the workers are well ahead of this
    rest = take(batches, 4)
    assert take(forever(second), 4) == rest
    assert all(100 <= index < 112 for index in (start + rest)[::4])
    noise = [value for value in start + rest + take(make(rank=1), 3) if value < 1]
    assert len(set(noise)) == len(noise) == 11 * 6


def test_batches_reach_the_device_with_their_shape():
    Pair = collections.namedtuple("Pair", "x name")

    @dataclasses.dataclass(frozen=True)
    class Record:
        x: torch.Tensor

    x = torch.ones(2)
    packed = torch.nn.utils.rnn.pack_sequence([x])
    batch = collections.OrderedDict(pair=Pair(x, "a"), nested=[(x, 1)], record=Record(x), packed=packed)
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is collections.OrderedDict
    assert moved["pair"].x.is_meta and moved["pair"].name == "a" and moved["record"].x.is_meta
    assert moved["nested"][0][0].is_meta and type(moved["nested"][0]) is tuple
    assert moved["packed"].data.is_meta and not moved["packed"].batch_sizes.is_meta
    assert not batch["record"].x.is_meta
    assert next(iter(prepared(DataLoader(ITEMS), device="meta"))).is_meta


def test_a_batch_is_named_and_can_be_left_out_and_a_skip_can_be_ignored():
    loader, named = prepared(DataLoader(range(12), 2), 1, 2), {}
    loader._watch = lambda held: named.update({loader._where(): held})
    loader._leave_out([[0, 1]])
    assert (flat(loader), flat(loader)) == ([1, 3, 9, 11], [1, 3, 5, 7, 9, 11])
    assert str(named[0, 2]) == "samples 9, 11 of the dataset" and (0, 1) not in named

    resumed = prepared(DataLoader(range(12), 2), 1, 2)
    resumed.skip(1)
    resumed.load_state_dict(loader.state_dict())
    resumed._ignore_skips()
    resumed.skip(1)
    batches = iter(resumed)
    assert take(batches, 1) == [1, 3]
    resumed.skip(1)
    assert take(batches, 1) == [9, 11]
