"""Loaders that are not plain DataLoaders. The real libraries' are tested in tests/compat."""

import itertools
import random

import pytest
import torch
from prepare.test_loader import flat, forever, prepared, take
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import nodewise as nw


class CountsItsPasses(IterableDataset):
    passes = skip = 0

    def __init__(self, items=range(20)):
        self.items = items

    def __iter__(self):
        order = random.Random(self.passes).sample(self.items, len(self.items))
        skip, self.skip = self.skip, 0
        self.passes += 1
        yield from order[skip:]

    def state_dict(self, used):  # Only its loader knows how to call it.
        return {"epoch": self.passes - 1, "used": used}

    def load_state_dict(self, state):
        self.passes, self.skip = state["epoch"], state["used"]


class Resuming(DataLoader):
    def __iter__(self):
        self.used = self.dataset.skip
        for batch in super().__iter__():
            self.used += len(batch)
            yield batch

    def state_dict(self):
        return self.dataset.state_dict(self.used)

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


@pytest.mark.parametrize("kind", [Resuming, DataLoader])
@pytest.mark.parametrize("stop", [0, 2, 5, 7, 13])
def test_a_stream_that_counts_its_own_epochs_resumes_in_any_of_them(kind, stop):
    first, second = (prepared(kind(CountsItsPasses(), 4)) for _ in range(2))
    batches = forever(first)
    take(batches, stop)
    second.load_state_dict(first.state_dict())
    assert take(forever(second), 12) == take(batches, 12)


def test_an_own_state_survives_a_save_between_epochs_a_second_save_and_a_look():
    first, second, third = (prepared(Resuming(CountsItsPasses(), 4)) for _ in range(3))
    flat(first), flat(first)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    take(third, 1)
    assert flat(third) == flat(second) == flat(first)


def test_own_states_and_other_iterables_on_several_ranks(jobs, tmp_path):
    class Plain:
        def __iter__(self):
            return iter(torch.arange(20).split(2))

    def run(rank):
        def real(loader, steps=None):
            return [
                item for batch in itertools.islice(loader, steps) for item in loader.gather(batch).tolist()
            ]

        shares = range(14), range(14, 18), range(18, 20)
        for split, steps in itertools.product([True, False], [1, 2]):
            seen = []
            for count in steps, None:
                stream = CountsItsPasses(range(20) if split else shares[rank])
                loader = nw.prepare(Resuming(stream, 2), split=split)
                checkpoints = nw.Checkpoints(tmp_path / f"{split}{steps}", {"loader": loader})
                start = checkpoints.resume()
                seen += real(loader, count)
                checkpoints.save(start + 1)
                checkpoints.wait()
            assert sorted(seen) == list(range(20)), (split, steps)

        assert real(nw.prepare(Plain())) == list(range(20))
        with pytest.raises(nw.NodewiseError, match="a dataset and not a loader"):
            nw.prepare(TensorDataset(torch.ones(3)))
        with pytest.raises(nw.NodewiseError, match="only once"):
            nw.prepare(itertools.cycle(DataLoader(range(3))))

    jobs.run(run, 3)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_stream_without_workers_is_pinned(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    assert sorted(flat(prepared(DataLoader(CountsItsPasses(), 4, pin_memory=True)))) == list(range(-19, 1))
