"""Prepared streams, in real jobs. Those from `datasets` are tested in tests/compat."""

import itertools
import multiprocessing
import os
import random
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import nodewise as nw
from nodewise._training.data.lockstep import loans


def loader_of(*args, **options):
    """Its workers are forked on every Python, because a new process could not import this file's classes."""
    context = "fork" if options.get("num_workers") else None
    return DataLoader(*args, multiprocessing_context=context, **options)


class Stream(IterableDataset):
    """It shuffles from a global generator, and divides itself among workers."""

    def __init__(self, items):
        self.items, self.epochs = list(items), []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        worker = get_worker_info()
        items = self.items[worker.id :: worker.num_workers] if worker else self.items[:]
        while items:
            yield items.pop(random.randrange(len(items)))


class Stateful(IterableDataset):
    def __init__(self, items):
        self.items, self.next, self.read = list(items), 0, 0

    def __iter__(self):
        worker = get_worker_info()
        items = self.items[worker.id :: worker.num_workers] if worker else self.items
        while self.next < len(items):
            self.next, self.read = self.next + 1, self.read + 1
            yield items[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def drawing_collate(samples):
    for _ in range(samples[0]):
        random.random()
    return torch.tensor(samples)


def attempt(jobs, folder, size, make, steps=None, **options):
    """Resume, take some steps or the rest of the pass, and save. Returns each rank's batches, and what was said."""

    def run(rank):
        random.seed(os.getpid())
        # A loader without workers names no way to start them, but may have to finish an epoch with some.
        multiprocessing.set_start_method("fork", force=True)
        loader = nw.prepare(make(rank), **options)
        checkpoints = nw.Checkpoints(folder, {"loader": loader})
        start, batches = checkpoints.resume(), []
        for batch in itertools.islice(loader, steps):
            batches.append((batch.tolist(), loader.gather(batch).tolist()))
            random.random()
        checkpoints.save(start + len(batches))
        return batches

    outcomes = jobs.run(run, size)
    real = [sample for _, gathered in outcomes[0].value for sample in gathered]
    batches = [[batch for batch, _ in outcome.value] for outcome in outcomes]
    return batches, real, " ".join(line for outcome in outcomes for line in outcome.warnings)


@pytest.mark.parametrize("seed", range(8))
def test_each_sample_comes_once_whatever_changes_between_attempts(jobs, tmp_path, seed):
    draw, kind = random.Random(seed), [Stream, Stateful][seed % 2]
    count, seen, padding = draw.randrange(80, 120), [], 0
    for steps in draw.randrange(1, 4), draw.randrange(1, 4), None:
        size, batch, workers = draw.randint(1, 3), draw.randint(1, 4), draw.randint(0, 2)

        def make(rank, batch=batch, workers=workers):
            return loader_of(kind(range(count)), batch, num_workers=workers, collate_fn=drawing_collate)

        batches, real, said = attempt(jobs, tmp_path, size, make, steps)
        assert len({len(own) for own in batches}) == 1 and "restarts" not in said
        seen, padding = seen + real, padding + sum(len(each) for own in batches for each in own) - len(real)
    assert sorted(seen) == list(range(count)) and padding <= 2 * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_with_one_global_batch_a_stream_keeps_its_order_on_any_number_of_ranks(jobs, tmp_path, workers):
    def run(folder, size, steps):
        def make(rank):
            torch.manual_seed(0)
            return loader_of(Stream(range(61)), 6 // size, num_workers=workers)

        return attempt(jobs, tmp_path / folder, size, make, steps)[1]

    assert run("a", 2, 3) + run("a", 3, 2) + run("a", 1, None) == run("b", 2, None)


@pytest.mark.parametrize(("kind", "workers"), [(Stream, 0), (Stream, 2), (Stateful, 0)])
def test_streams_that_split_themselves_lend_their_batches_and_resume_meanwhile(jobs, tmp_path, kind, workers):
    def make(rank):
        torch.manual_seed(0)
        return loader_of(kind(range(100 * rank, 100 * rank + (20, 8, 0)[rank])), 2, num_workers=workers)

    whole, real, said = attempt(jobs, tmp_path / "whole", 3, make, split=False)
    assert [len(own) for own in whole] == [5] * 3 and not said
    assert sorted(real) == [*range(20), *range(100, 108)]
    parts = [attempt(jobs, tmp_path / "parts", 3, make, steps, split=False)[0] for steps in (2, 2, None)]
    assert [[batch for part in parts for batch in part[rank]] for rank in range(3)] == whole

    attempt(jobs, tmp_path / "resized", 3, make, 2, split=False)
    with pytest.raises(AssertionError, match="its stream splits itself"):
        attempt(jobs, tmp_path / "resized", 2, make, split=False)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8).filter(any))
def test_loans_take_each_lenders_next_steps_and_pad_only_when_none_is_left(counts):
    plan = loans(counts)
    assert sorted(plan) == [rank for rank, count in enumerate(counts) if not count]
    assert sum(place == 0 for _, place in plan.values()) == max(len(counts) - sum(counts), 0)
    for rank, count in enumerate(counts):
        places = sorted(place for lender, place in plan.values() if lender == rank and place)
        assert places == list(range(1, len(places) + 1)) and len(places) < max(count, 1)


class ShufflesThenSplits(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        yield from random.sample(range(40), 40)[self.rank :: 2]


class Draws(IterableDataset):
    def __iter__(self):
        yield from torch.randint(10**9, (20,)).tolist()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("even", [True, False])
def test_a_stream_that_splits_itself_draws_alike_only_where_the_script_does(jobs, workers, even):
    def run(rank):
        def together(batches):
            return [
                sample for own in nw.all_gather([b.tolist() for b in batches]) for b in own for sample in b
            ]

        def prepared(stream):
            loader = loader_of(stream, 4, num_workers=workers, persistent_workers=bool(workers))
            return nw.prepare(loader, split=False, even=even)

        random.seed(0)
        torch.manual_seed(0)
        loader, draws = prepared(ShufflesThenSplits(rank)), prepared(Draws())
        first, second = together(loader), together(loader)
        assert sorted(first) == sorted(second) == list(range(40)) and first != second

        head = together(itertools.islice(loader, 2))
        state = loader.state_dict()
        torch.manual_seed(rank)
        random.seed(rank)
        loader = prepared(ShufflesThenSplits(rank))
        loader.load_state_dict(state)
        assert sorted(head + together(loader)) == list(range(40))

        random.seed(0)
        assert len(set(together(draws if even else prepared(Draws())))) == 40

    jobs.run(run, 2)


def test_streams_of_every_shape_on_two_ranks(jobs):
    def run(rank):
        def samples(loader):
            return sorted(
                sample for own in nw.all_gather([b.tolist() for b in loader]) for b in own for sample in b
            )

        assert samples(nw.prepare(loader_of(Stream(range(9)), 4), even=False)) == list(range(9))
        assert len(samples(nw.prepare(loader_of(Stream(range(9)), 2)))) == 10
        assert len(samples(nw.prepare(loader_of(Stream(range(9)), 2, drop_last=True)))) == 8
        assert len(list(nw.prepare(loader_of(Stream(range(3 + rank))), split=False, even=False))) == 3 + rank
        assert list(nw.prepare(loader_of(Stream([])))) == []

        stream = Stream(range(40))
        for options in {}, {"num_workers": 1, "persistent_workers": True}:
            loader = nw.prepare(loader_of(stream, 4, **options))
            first, second = ([batch.tolist() for batch in loader] for _ in range(2))
            assert first != second and stream.epochs[-2:] == [0, 1]
            loader.set_epoch(1)
            loader.skip(2)
            assert [batch.tolist() for batch in loader] == second[2:]

        # A state that only rank 0 gave still brings every rank back.
        loader = nw.prepare(loader_of(Stream(range(10 * rank, 10 * rank + 10)), 2), split=False)
        batches = iter(loader)
        next(batches)
        state, rest = nw.broadcast(loader.state_dict()), [batch.tolist() for batch in batches]
        loader.load_state_dict(state)
        assert [batch.tolist() for batch in loader] == rest

        first, second = (nw.prepare(loader_of(Stateful(range(1000)), 100)) for _ in range(2))
        list(itertools.islice(first, 4))
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 1 and second.dataset.read == 200
        assert first.dataset.read == 800  # Its next pass would lose what had been read ahead.

        class Doubling(DataLoader):
            def __iter__(self):
                return (2 * batch for batch in super().__iter__())

        assert samples(nw.prepare(Doubling(Stream(range(8)), 2))) == list(range(0, 16, 2))

        class Range(IterableDataset):
            start, step = 0, 1

            def __iter__(self):
                return iter(range(self.start, 200, self.step))

        def divide(worker):
            get_worker_info().dataset.start, get_worker_info().dataset.step = worker, 2

        seen = []
        for batch in nw.prepare(loader_of(Range(), 5, num_workers=2, worker_init_fn=divide)):
            seen += batch.tolist()
            for worker in torch.multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGTERM)
        assert sorted(itertools.chain(*nw.all_gather(seen))) == list(range(200))

        late = [*range(500), 7 + rank, *range(100)]
        for items in range(rank, 20, 2), range(8 + 4 * rank), late:
            with pytest.raises(nw.NodewiseError, match=r"samples on rank 1 than on rank 0.*split=False"):
                list(nw.prepare(loader_of(Stateful(items), 2)))

    assert not jobs.run(run, 2)[0].warnings


def test_workers_that_each_give_the_whole_stream_are_refused(jobs):
    class Whole(IterableDataset):
        def __init__(self, items, shuffles=False):
            self.items, self.shuffles = items, shuffles

        def __iter__(self):
            return iter(random.sample(self.items, len(self.items)) if self.shuffles else self.items)

    def run(rank):
        for doubled in Whole(itertools.count()), Whole(range(5)), Whole(range(200), shuffles=True):
            with pytest.raises(nw.NodewiseError, match="same samples in each of its 2 workers"):
                list(itertools.islice(nw.prepare(loader_of(doubled, 10, num_workers=2)), 99))
        for innocent in Whole([0] * 20), Draws():
            assert len(list(nw.prepare(loader_of(innocent, 10, num_workers=2)))) == 4

    jobs.run(run, 1)


def test_a_stream_that_has_changed_is_refused(jobs, tmp_path):
    attempt(jobs, tmp_path, 1, lambda rank: loader_of(Stream(range(30)), 4), 3)
    with pytest.raises(AssertionError, match=r"gives other samples than it did.*set_epoch\(1\)"):
        attempt(jobs, tmp_path, 1, lambda rank: loader_of(Stream(range(50, 90)), 4))
