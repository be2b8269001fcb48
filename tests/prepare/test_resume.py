"""A map-style loader's position across changes, with each rank's loader made in this process."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prepare import released_loaders
from prepare.test_loader import flat, forever, prepared, take
from torch.utils import data
from torch.utils.data import DataLoader

from nodewise import NodewiseError
from nodewise._training.data.loader import PreparedLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create"
)

RELEASED = json.loads(Path(__file__).with_name("loaders-42faabc.json").read_text())


def forked(workers):
    return {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}


class ShufflesWhenTold(data.Sampler):
    def __init__(self, count):
        self.order = list(range(count))

    def set_epoch(self, epoch):
        self.order = random.sample(range(len(self.order)), len(self.order))

    def __iter__(self):
        return iter(self.order)


class OwnBatches(data.BatchSampler):
    """Any subclass has its batches dealt out whole."""


SAMPLERS = {
    "sequential": lambda count, batch: {"batch_size": batch},
    "shuffle": lambda count, batch: {"batch_size": batch, "shuffle": True},
    "subset": lambda count, batch: {"batch_size": batch, "sampler": data.SubsetRandomSampler(range(count))},
    "set_epoch": lambda count, batch: {"batch_size": batch, "sampler": ShufflesWhenTold(count)},
    "whole": lambda count, batch: {
        "batch_sampler": OwnBatches(data.RandomSampler(range(count)), batch, False)
    },
}

# Each has a world size, a batch size, a number of workers, and the steps until it is interrupted.
attempts = st.tuples(
    st.integers(1, 4), st.integers(1, 6), st.sampled_from([0] * 14 + [1, 2]), st.integers(0, 5)
)


@settings(max_examples=80)
@given(
    st.integers(1, 70),
    st.sampled_from(list(SAMPLERS)),
    st.booleans(),
    st.lists(attempts, min_size=1, max_size=4),
)
@pytest.mark.slow
def test_each_sample_comes_once_whatever_changes_between_attempts(count, sampler, even, attempts):
    seen, state = [], None
    for number, (size, batch, workers, steps) in enumerate(attempts, 1):
        options = [{**SAMPLERS[sampler](count, batch), **forked(workers)} for _ in range(size)]
        ranks = [prepared(DataLoader(range(count), **options[r]), r, size, even, number) for r in range(size)]
        for loader in ranks:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            loader.set_epoch(0)
            seen += take(loader, None if number == len(attempts) else steps)
        if (state := ranks[0].state_dict())["epoch"] or state["is_at_end"]:
            break
    assert set(seen) == set(range(count))
    assert len(seen) - count <= even * (size - 1) * (batch if sampler == "whole" else 1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_with_one_global_batch_each_step_has_the_samples_of_an_unbroken_run(sampler):
    def steps(size, count, state=None):
        ranks = [
            prepared(DataLoader(range(96), **SAMPLERS[sampler](96, 12 // size)), r, size) for r in range(size)
        ]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        passes = [itertools.islice(forever(loader), count) for loader in ranks]
        return [sorted(flat(batches)) for batches in zip(*passes, strict=True)], ranks[0].state_dict()

    first, state = steps(2, 3)
    second, state = steps(3, 5, state)
    assert first + second + steps(4, 4, state)[0] == steps(1, 12)[0]


@pytest.mark.parametrize("row", RELEASED, ids=lambda row: f"{row['name']}-{row['rank']}-{len(row['before'])}")
def test_the_releases_batches_and_draws_come_afresh_and_from_its_states(row):
    resumed = released_loaders.make(PreparedLoader, row["name"], row["rank"], seed=12)
    resumed.load_state_dict(row["state"])
    assert released_loaders.take(resumed, len(row["after"])) == row["after"]
    if row["name"] != "stream":  # It drew from the script's generators, and so could not resume in its order.
        fresh = released_loaders.make(PreparedLoader, row["name"], row["rank"], seed=11)
        assert released_loaders.take(fresh, len(row["before"])) == row["before"]


def halves(seed):
    return data.random_split(range(48), [24, 24], torch.Generator().manual_seed(seed))[0]


class OwnShards(data.DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, 24, self.num_replicas))


def distributed(size):
    return DataLoader(range(24), 2, sampler=OwnShards(range(24), size, 0))


@pytest.mark.parametrize(
    ("saved", "size", "loader", "reason"),
    [
        (DataLoader(range(20), 2), 2, DataLoader(range(24), 2), "another length"),
        (DataLoader(halves(0), 2), 2, DataLoader(halves(1), 2), "another subset"),
        (DataLoader(range(24), 2), 2, DataLoader(range(24), 2, shuffle=True), "another order"),
        (distributed(2), 3, distributed(3), "its sampler splits itself"),
        (DataLoader(range(24), 2), 2, distributed(2), "in another way"),
        (DataLoader(list(range(24)), 2), 2, DataLoader(list(range(24))[::-1], 2), "is in another order"),
        (DataLoader(list(range(24)), 2), 2, DataLoader([*range(23), 99], 2), "has other contents"),
        (None, 3, DataLoader(range(24), 2), "counted only its batches"),
    ],
)
def test_where_the_rest_cannot_be_known_the_script_must_choose_the_next_epoch(saved, size, loader, reason):
    state = {"seed": 1, "epoch": 1, "position": 2, "world_size": 2}
    if saved:
        saved = prepared(saved, size=2)
        flat(saved), take(saved, 2)
        state = saved.state_dict()
    resumed = prepared(loader, size=size)
    resumed.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(NodewiseError, match=rf"epoch 1 .*{reason}.*set_epoch\(2\)"):
            resumed.set_epoch(1), flat(resumed)
        resumed.load_state_dict(state)
    resumed.set_epoch(2)
    assert len(flat(resumed)) == 24 // size


def test_a_dataset_may_be_set_up_for_its_epoch_after_the_resume():
    first, grown = prepared(DataLoader(list(range(20)), 2)), list(range(10))
    take(first, 2)
    second = prepared(DataLoader(grown, 2))
    second.load_state_dict(first.state_dict())
    grown += range(10, 20)
    assert flat(second) == list(range(4, 20))


def test_a_sampler_that_shuffles_its_list_in_place_resumes_in_a_later_epoch():
    class InPlace(ShufflesWhenTold):
        def set_epoch(self, epoch):
            pass

        def __len__(self):
            return 20

        def __iter__(self):
            random.shuffle(self.order)
            return iter(self.order)

    first, second = (prepared(DataLoader(range(20), 2, sampler=InPlace(20))) for _ in range(2))
    batches = forever(first)
    take(batches, 23)
    second.load_state_dict(first.state_dict())
    assert take(forever(second), 12) == take(batches, 12)


@pytest.mark.parametrize("is_from_0_2", [False, True])
def test_torchs_distributed_sampler_carries_on_with_other_ranks(is_from_0_2):
    def ranks(size):
        samplers = [data.DistributedSampler(range(34), size, rank) for rank in range(size)]
        return [prepared(DataLoader(range(34), 2, sampler=each), each.rank, size) for each in samplers]

    before, after = ranks(2), ranks(3)
    seen = [item for loader in before for item in take(loader, 1)]
    state = before[0].state_dict()
    if is_from_0_2:
        state["parts"] = {
            rank: {"samples": 2, "data": state["parts"][0]["data"], "order": 7} for rank in (1, 2)
        }
    for loader in after:
        loader.load_state_dict(state)
        seen += flat(loader)
    assert sorted(seen) == list(range(34))


def test_a_distributed_sampler_carries_on_with_another_batch_size():
    first, second = (
        prepared(DataLoader(range(24), batch, sampler=data.DistributedSampler(range(24), 2, 1)), 1, 2)
        for batch in (2, 5)
    )
    start = take(first, 2)
    second.load_state_dict(first.state_dict())
    assert start + flat(second) == list(data.DistributedSampler(range(24), 2, 1))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("saved_after", [0, 2, 9])
def test_looking_at_a_batch_drops_nothing_unless_it_is_trained_on_or_saved(stream, saved_after):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(9), 9))

    def make():
        return prepared(DataLoader(Shuffled()) if stream else DataLoader(range(9), shuffle=True))

    unbroken, loader = forever(first := make()), make()
    take(unbroken, saved_after)
    state, following = first.state_dict(), take(unbroken, 12)
    loader.load_state_dict(state)
    take(forever(loader), 1), take(forever(loader), 1)
    assert take(forever(loader), 12) == following

    for use in torch.optim.SGD([torch.zeros(1)]).step, loader.state_dict:
        loader.load_state_dict(state)
        for _ in forever(loader):
            use()
            break
        assert take(forever(loader), 12) != following


class Spoiled(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        assert index not in range(4, 10), "a skipped sample was loaded"
        return index


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_batches_are_not_loaded_in_a_pass_after_a_resume_or_across_epochs(workers):
    loader, resumed = (prepared(DataLoader(Spoiled(), 2, **forked(workers))) for _ in range(2))
    batches = forever(loader)
    assert take(batches, 2) == [0, 1, 2, 3]
    resumed.skip(1)
    resumed.load_state_dict(loader.state_dict())
    resumed.skip(2)
    resumed.load_state_dict(resumed.state_dict())
    assert flat(resumed) == list(range(10, 20))
    loader.skip(1), loader.skip(2)
    assert take(batches, 2) == [10, 11, 12, 13]
    loader.skip(3 + 6)
    assert take(batches, 1) == [12, 13]
    with pytest.raises(NodewiseError, match="batches=-1"):
        loader.skip(-1)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_the_directly_computed_shuffle_is_that_of_torchs_sampler(generator):
    class Same(data.RandomSampler):
        pass

    orders = [
        flat(prepared(DataLoader(range(9000), 500, sampler=kind(range(9000), generator=generator))))
        for kind in (data.RandomSampler, Same)
    ]
    assert orders[0] == orders[1]


def test_a_loader_that_hands_out_batches_as_they_come_is_refused():
    with pytest.raises(NodewiseError, match="in_order=False"):
        prepared(DataLoader(range(4), num_workers=1, in_order=False))
