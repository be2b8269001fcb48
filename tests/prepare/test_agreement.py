"""What the ranks find out from each other: exact gathers, orders that differ, and weights that would drift."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import nodewise as nw


class Buckets(data.BatchSampler):
    pass


def test_gather_gives_every_sample_once_in_the_samplers_order(jobs):
    def run(rank):
        items = range(37)
        for options in (
            {"batch_size": 4},
            {"batch_size": 5, "num_workers": 1, "multiprocessing_context": "fork"},
            {"batch_sampler": Buckets(items, 4, False)},
            {"batch_size": 4, "sampler": data.DistributedSampler(items, 3, rank, shuffle=False)},
        ):
            loader = nw.prepare(DataLoader(items, **options))
            steps = [loader.gather({"x": x[:, None], "names": [f"s{i}" for i in x.tolist()]}) for x in loader]
            assert torch.cat([step["x"] for step in steps]).tolist() == [[item] for item in items]
            assert [name for step in steps for name in step["names"]] == [f"s{item}" for item in items]

        with pytest.raises(nw.NodewiseError, match="inside the loop"):
            loader.gather([1])
        batch = next(iter(loader))
        with pytest.raises(nw.NodewiseError, match=r"batch's 4 samples, but values\['loss'\] is a single"):
            loader.gather({"loss": batch.sum() if rank == 1 else batch})
        with pytest.raises(nw.NodewiseError, match="same keys and shapes"):
            loader.gather(torch.zeros(4, rank))
        uneven = nw.prepare(DataLoader(range(4)), even=False)
        with pytest.raises(nw.NodewiseError, match="Leave even=False out"):
            uneven.gather(next(iter(uneven)))

        if torch.__version__ < "2.8":  # Its FSDP2 does not run on CPUs.
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model, x = nn.Linear(3, 3), torch.randn(37, 3)
        with torch.no_grad():
            expected, loader = model(x), nw.prepare(DataLoader(x, 4))
            fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
            torch.testing.assert_close(torch.cat([loader.gather(model(batch)) for batch in loader]), expected)

    jobs.run(run, 3)


class Private(data.Sampler):
    """From some epoch on, it shuffles with a generator that nothing can seed."""

    def __init__(self, from_epoch):
        self.from_epoch, self.epoch = from_epoch, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(
            random.SystemRandom().sample(range(32), 32) if self.epoch >= self.from_epoch else range(32)
        )


class ShufflesWhenTold(data.Sampler):
    def set_epoch(self, epoch):
        self.order = random.sample(range(32), 32)

    def __iter__(self):
        return iter(self.order)


def test_ranks_whose_orders_differ_get_an_error_and_iterating_stays_local(jobs, tmp_path):
    def run(rank):
        random.seed(rank)
        loader = nw.prepare(DataLoader(range(32), 4, sampler=ShufflesWhenTold()))
        assert sorted(itertools.chain(*nw.all_gather(torch.cat(list(loader)).tolist()))) == list(range(32))
        with pytest.raises(nw.NodewiseError, match="another order on rank 1"):
            nw.prepare(DataLoader(range(32), sampler=Private(0)))

        loader = nw.prepare(DataLoader(range(32), sampler=Private(1)))
        for turn in 0, 1, 0:
            if rank == turn:
                list(loader)
            nw.barrier()
        if rank == 1:
            list(loader)
        with pytest.raises(nw.NodewiseError, match=r"another order on rank 1 than on rank 0 in epoch 1"):
            nw.barrier()

        loader = nw.prepare(DataLoader(range(32), shuffle=True))
        if rank == 0:
            next(iter(loader))  # A look is no pass.
        nw.Checkpoints(tmp_path, {"loader": loader}).resume()
        list(loader)
        nw.barrier()
        if rank == 0:
            list(loader)
        list(loader)
        with pytest.raises(nw.NodewiseError, match="so their shares overlap"):
            nw.barrier()

        names = [f"file{number}" for number in range(50)]
        loader = nw.prepare(DataLoader(names, 5))
        list(loader)
        random.shuffle(names)
        list(loader)
        with pytest.raises(nw.NodewiseError, match="dataset is in another order on rank 1"):
            nw.barrier()
        with pytest.raises(nw.NodewiseError, match="dataset is in another order on rank 1"):
            nw.prepare(DataLoader(names))

    jobs.run(run, 2)


def test_an_evaluation_repeats_no_sample_or_else_must_gather(jobs):
    class Stream(data.IterableDataset):
        def __init__(self, items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    def run(rank):
        torch.set_grad_enabled(False)
        for count in 3, 5, 13, 14, 25:
            items = range(count)
            for loader in nw.prepare(
                DataLoader(items, 4),
                DataLoader(items, 4, sampler=data.DistributedSampler(items, 3, rank, shuffle=False)),
                DataLoader(items, batch_sampler=Buckets(items, 4, False)),
                DataLoader(Stream(items), 4),
            ):
                ranks = nw.all_gather([batch.tolist() for batch in loader])
                assert sorted(item for own in ranks for batch in own for item in batch) == list(items)
                assert len({len(own) for own in ranks}) == 1 and all(
                    0 < len(batch) <= 4 for batch in ranks[rank]
                )
                assert torch.cat([loader.gather(batch) for batch in loader]).tolist() == list(items)

        # A stream that is saved between the two steps which share its last samples.
        first, second = (nw.prepare(DataLoader(Stream(range(13)), 4)) for _ in range(2))
        head = first.gather(next(iter(first))).tolist()
        second.load_state_dict(first.state_dict())
        assert head + [item for batch in second for item in second.gather(batch).tolist()] == list(range(13))

        own = range(rank, 4, 3)
        for loader in (
            *nw.prepare(DataLoader(range(4)), DataLoader(Stream(range(4)))),
            *nw.prepare(DataLoader(own), DataLoader(Stream(own)), split=False),
        ):
            with pytest.raises(nw.NodewiseError, match=r"counted some samples twice.*gather"):
                list(loader)
            assert torch.cat([loader.gather(batch) for batch in loader]).tolist() == list(range(4))

    jobs.run(run, 3)


@pytest.mark.parametrize(("same_seed", "draws", "warnings"), [(1, 1, 1), (1, 0, 0), (0, 1, 0)])
def test_generators_that_are_drawn_from_and_stay_equal_get_one_warning(jobs, same_seed, draws, warnings):
    def run(rank):
        torch.manual_seed(0 if same_seed else rank)
        for loader in nw.prepare(DataLoader(range(8)), DataLoader(range(8))):
            for _ in loader:
                torch.rand(draws)
            nw.barrier()

    said = [line for outcome in jobs.run(run, 2) for line in outcome.warnings]
    assert ["the same numbers from torch's" in line for line in said] == [True] * warnings


class Drawn(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(2)


def test_ranks_that_would_draw_the_same_samples_are_refused(jobs):
    def run(rank):
        torch.manual_seed(rank)
        list(nw.prepare(DataLoader(Drawn())))
        nw.barrier()
        torch.manual_seed(0)
        list(nw.prepare(DataLoader(Drawn())))
        with pytest.raises(nw.NodewiseError, match=r"got the same batches.*Seed each rank"):
            nw.barrier()

    jobs.run(run, 2)


def test_ranks_with_data_of_their_own_end_together_and_each_resumes_its_own(jobs, tmp_path):
    def run(rank):
        def make():
            loader = DataLoader(range(100 * rank, 100 * rank + 12 - 7 * rank), 2, shuffle=True)
            loader = nw.prepare(loader, split=False)
            return loader, nw.Checkpoints(tmp_path, {"loader": loader})

        (loader, checkpoints), steps = make(), []
        for batch in loader:
            steps.append((batch.tolist(), loader.gather(batch).tolist()))
            if len(steps) == 4:
                checkpoints.save(4)
        assert len(steps) == len(loader) == 6
        assert sorted(item for _, real in steps for item in real) == [*range(12), *range(100, 105)]
        loader, checkpoints = make()
        checkpoints.resume()
        assert [(batch.tolist(), loader.gather(batch).tolist()) for batch in loader] == steps[4:]
        with pytest.raises(nw.NodewiseError, match="padding for 3 of its 6 steps"):
            list(make()[0])
        assert len(list(nw.prepare(DataLoader(range(20 - 2 * rank)), split=False))) == 20

    jobs.run(run, 2)


def test_training_a_parameter_that_was_frozen_in_prepare_is_an_error_until_it_is_prepared_again(jobs):
    def run(rank):
        for frozen in slice(1), slice(2):
            plain = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
            plain[frozen].requires_grad_(False)
            model = nw.prepare(plain)
            plain.requires_grad_(True)
            with pytest.raises(nw.NodewiseError, match=r"was frozen when nw.prepare\(\) took its model"):
                model(torch.ones(2)).sum().backward()
            nw.barrier()

        plain = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
        model = nw.prepare(plain)
        model(torch.full((2,), float(rank))).sum().backward()
        plain.requires_grad_(True)
        model = nw.prepare(model.module)
        for _ in range(2):
            model(torch.full((2,), float(rank))).sum().backward()
        return plain[0].weight.grad.tolist()

    first, second = jobs.values(run, 2)
    assert first == second
