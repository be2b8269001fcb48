"""A device's tensors arrive on the receiving rank's own device, and on the CPU for the caller of a map or a spawn."""

import os
import pickle
import sys

import pytest
import torch
from pretend_device import ENVIRONMENT

import nodewise as nw
from nodewise._launch.agent import spawned
from nodewise._tasks.payloads import result_pickler


class Tagged(torch.Tensor):
    pass


def queued(device, number):
    """A tensor whose values are right only for those who wait for the device."""
    tensor = device.place(torch.zeros(2))
    device.launch(lambda: tensor.add_(number))
    return tensor


def test_tensors_arrive_on_each_ranks_own_device(jobs):
    def job(rank):
        from pretend_device import DEVICE

        os.environ.update(ENVIRONMENT, NODEWISE_HOST="one", LOCAL_RANK=str(rank))
        targets = set()
        copy_in = DEVICE.copy_in
        DEVICE.copy_in = lambda tensor, device: targets.add(device) or copy_in(tensor, device)

        early = nw.broadcast(queued(DEVICE, 7))
        nw.init()
        got = [early, nw.once(lambda: {"a": [queued(DEVICE, 8)]})()["a"][0]]
        got += nw.all_gather(queued(DEVICE, rank + 1))
        loader = nw.prepare(torch.utils.data.DataLoader(range(2)))
        for batch in loader:
            got += loader.gather([queued(DEVICE, 10 + batch.item())])
        got.append(nw.broadcast(torch.full((2,), 5.0)))
        DEVICE.synchronize()
        return [(tensor[0].item(), DEVICE.holds(tensor)) for tensor in got], targets

    arrived = [(7, True), (8, True), (1, True), (2, True), (10, True), (11, True), (5, False)]
    assert jobs.values(job, 2) == [(arrived, {"pretend:0"}), (arrived, {"pretend:1"})]


@pytest.fixture
def device(monkeypatch):
    from pretend_device import DEVICE

    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    yield DEVICE
    DEVICE.reset()


def test_a_tensor_keeps_all_but_its_device(device, monkeypatch):
    from nodewise._devices import choice, crossing

    monkeypatch.setattr(choice._selection, "device", "pretend:1")
    layer = torch.nn.Linear(2, 2)
    layer.twin = layer.weight
    device.place(layer.weight)
    tagged = device.place(torch.ones(3, dtype=torch.bfloat16)).as_subclass(Tagged)
    tagged.unit = "m"
    row = device.place(torch.zeros(1000, 100).requires_grad_())[3]
    value = layer, tagged, row, torch.eye(2).to_sparse()

    for data, is_held in (crossing.dumps_for_ranks(value), True), (result_pickler(frozenset())(value), False):
        new_layer, new_tagged, new_row, sparse = pickle.loads(data)
        assert len(data) < 10_000 and (b"nodewise" in data) == is_held
        assert new_layer.twin is new_layer.weight and torch.equal(new_layer.weight, layer.weight)
        assert type(new_layer.weight) is torch.nn.Parameter and new_layer.weight.requires_grad
        assert (type(new_tagged), new_tagged.unit, new_tagged.dtype) == (Tagged, "m", torch.bfloat16)
        assert new_row.requires_grad and new_row.is_leaf and sparse.is_sparse
        moved = new_layer.weight, new_tagged.as_subclass(torch.Tensor), new_row
        assert [device.holds(tensor) for tensor in moved] == [is_held] * 3
        assert not device.holds(new_layer.bias)


def test_what_a_spawned_rank_returns_or_raises_arrives_on_the_cpu(device, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.argv", list(sys.argv))

    def work():
        from pretend_device import DEVICE

        return queued(DEVICE, 3)

    (tmp_path / "call").write_text(spawned.dump_call(work, ()))
    result = spawned.load(spawned.call(os.open(tmp_path / "call", os.O_RDONLY)))
    error = ValueError("bad")
    error.loss = queued(device, 4)
    loss = spawned.load(spawned.dump_error(error, 0)).rebuild().loss
    assert (result.tolist(), loss.tolist()) == ([3, 3], [4, 4])
    assert not device.holds(result) and not device.holds(loss)
