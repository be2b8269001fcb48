"""A small state whose every value tells its step and rank, a small training run, and ways to compare or harm."""

import collections
import itertools
import os
import signal
import socket
from pathlib import Path

import torch
from pretend_device import DEVICE, is_plugged_in
from torch import nn

import nodewise as nw
from nodewise._collective.session import Session


class Toy:
    def __init__(self, folder, rank=0, *, per_rank=True, size=2048, **options):
        self.rank, self.per_rank = rank, per_rank
        self.weights = nn.ParameterList(torch.zeros(size) for _ in range(6)).requires_grad_(False)
        self.notes, self.own = {"step": 0}, {"rank": None, "data": torch.zeros(size)}
        if is_plugged_in():
            for tensor in *self.weights, self.own["data"]:
                DEVICE.place(tensor)
        self.checkpoints = nw.Checkpoints(
            folder,
            {"weights": self.weights, "notes": self.notes},
            per_rank={"own": self.own} if per_rank else None,
            **options,
        )

    def start_saving(self, step, **options):
        def fill():
            for number, weight in enumerate(self.weights):
                weight.fill_(step * (number + 1))
            self.own["data"].fill_(step * 100 + self.rank)

        if is_plugged_in():
            DEVICE.launch(fill)
        else:
            fill()
        self.notes["step"], self.own["rank"] = step, self.rank
        self.checkpoints.save(step, **options)

    def save(self, *steps, **options):
        for step in steps:
            self.start_saving(step, **options)
        self.checkpoints.wait()
        return self

    def resume(self, own=True, **options):
        """The step, once it is certain that everything loaded belongs to it and to this rank."""
        step = self.checkpoints.resume(**options)
        assert self.notes == {"step": step}
        assert all((weight == step * (number + 1)).all() for number, weight in enumerate(self.weights))
        if own and step and self.per_rank:
            assert self.own["rank"] == self.rank and (self.own["data"] == step * 100 + self.rank).all()
        elif self.per_rank:
            assert self.own["rank"] is None
        return step


def carry(folder, saved, fresh):
    checkpoints = nw.Checkpoints(folder, saved)
    checkpoints.save(1)
    checkpoints.wait()
    assert nw.Checkpoints(folder, fresh).resume() == 1
    return fresh


def bits(tensor):
    plain = (
        tensor.detach().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    )
    return tensor.dtype, tensor.shape, plain.view(torch.uint8).tolist() if plain.numel() else []


def same(a, b):
    if isinstance(a, torch.Tensor):
        return bits(a.to_dense()) == bits(b.to_dense()) and a.layout == b.layout
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | collections.deque):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b if isinstance(a, set | frozenset) else repr(a) == repr(b)


def steps_in(folder):
    """In the order of saving. Anything else in the folder is an error, but an owner's record and our marks."""
    marks = ".owner-", ".mirrored-", ".temporary", ".diverged"
    names = [name for name in sorted(os.listdir(folder)) if not name.startswith(marks)]
    return [int(name.split("-")[2]) for name in names]


def home(folder, step):
    return max(Path(folder).glob(f"*-step-{step}-*"))


def flip_bit(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def die_at(number):
    """Kill this process just before its `number`th act on a disk, a peer or the other ranks. Lists the acts."""
    acts, count = [], itertools.count()

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            if arguments and ".owner-" in str(arguments[0]):  # giving up the folder is no part of a save
                return original(*arguments, **options)
            if next(count) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            acts.append(name)
            return original(*arguments, **options)

        setattr(owner, name, watched)

    for name in ("mkdir", "fsync", "replace", "unlink", "rmdir"):
        watch(os, name)
    watch(socket.socket, "sendall")
    watch(Session, "exchange")
    return acts


def train(folder, *, fsdp, stop_at=None, steps=14):
    """Dropout, Adam, a schedule and a shuffled loader. Returns the first step, and the last weights' bytes."""
    job = nw.init(device="auto" if is_plugged_in() else "cpu")
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(
        torch.randn(20 * job.world_size, 48), torch.randn(20 * job.world_size, 1)
    )
    model = nn.Sequential(nn.Linear(48, 47), nn.Dropout(0.3), nn.ReLU(), nn.Linear(47, 47), nn.Linear(47, 1))
    if fsdp:
        from torch.distributed.fsdp import fully_shard

        for module in (model[0], model[3], model):
            fully_shard(module)
    elif is_plugged_in():
        for parameter in model.parameters():
            DEVICE.place(parameter)
    model, loader = nw.prepare(model, torch.utils.data.DataLoader(data, batch_size=4, shuffle=True))
    torch.manual_seed(1 + job.rank)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    checkpoints = nw.Checkpoints(folder, state)
    start = checkpoints.resume()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(start, stop_at or steps):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
        if step + 1 == stop_at:
            checkpoints.save(stop_at)
    checkpoints.wait()
    weights = [weight.full_tensor() if fsdp else weight for weight in model.parameters()]
    return start, b"".join(weight.detach().numpy().tobytes() for weight in weights).hex()
