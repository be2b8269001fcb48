"""A prepared loader keeps `pin_memory=True`, also where it reads without workers."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import nodewise as nw


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("dataset", [Stream(), range(4)], ids=["stream", "indexed"])
def test_each_batch_is_pinned_once_if_that_was_asked_for(jobs, dataset):
    def job(rank):
        nw.init(device="cpu")
        torch.accelerator.is_available = torch.cuda.is_available = lambda: True
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor + 100
        loaders = (nw.prepare(DataLoader(dataset, batch_size=2, pin_memory=pins)) for pins in (True, False))
        return [[batch.tolist() for batch in loader] for loader in loaders]

    assert jobs.values(job, 1) == [[[[100, 101], [102, 103]], [[0, 1], [2, 3]]]]
