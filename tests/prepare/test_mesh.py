"""Loaders beside tensor and pipeline parallelism, on torch's real meshes."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import nodewise as nw

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.8", reason="Its FSDP2 does not run on CPUs."),
]


class Augmented(data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return index + random.random() / 2


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def noisy(samples):
    return torch.tensor(samples) + torch.rand(len(samples)) / 2


def check_loaders(mesh, share, folder):
    """Peers get the same batches, however they are seeded, and the epoch is shared out across a resume."""
    own = range(21)[: 21 - mesh.size() + 1] if share == 0 else [21 - share]
    for name, (make, split) in {
        "indexed": (lambda: DataLoader(Augmented(), 2, shuffle=True), True),
        "stream": (lambda: DataLoader(Stream(range(21)), 2, collate_fn=noisy), True),
        "lent": (lambda: DataLoader(Stream(own), 2, collate_fn=noisy), False),
    }.items():
        batches, real = [], []
        for steps in 2, None:
            loader = nw.prepare(make(), mesh=mesh, split=split)
            checkpoints = nw.Checkpoints(folder / name, {"loader": loader})
            start = checkpoints.resume()
            for batch in itertools.islice(loader, steps):
                batches.append(batch.tolist())
                real += loader.gather(batch).int().tolist()
            checkpoints.save(start + 1)
            checkpoints.wait()
        assert sorted(real) == list(range(21)), name
        assert all(
            theirs == batches for other, theirs in nw.all_gather((share, batches)) if other == share
        ), name


def test_two_dimensions(jobs, tmp_path):
    def run(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        nw.init()
        torch.manual_seed(rank), random.seed(rank)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        innocent = (
            fully_shard(nn.Linear(4, 4), mesh=hybrid),
            fully_shard(nn.Linear(4, 4), mesh=hybrid["shard"]),
        )
        assert len(list(nw.prepare(DataLoader(range(8))))) == 2 and innocent
        early = nw.prepare(DataLoader(range(8)))

        model = parallelize_module(nn.Linear(4, 4), mesh["tp"], ColwiseParallel())
        with pytest.raises(nw.NodewiseError, match=r"tensor-parallel.*has no mesh="):
            list(early)
        for wrong, message in (
            (None, "has no mesh="),
            (mesh, "among them"),
            (mesh["tp"], "among"),
            (2, "DeviceMesh"),
        ):
            with pytest.raises(nw.NodewiseError, match=message):
                nw.prepare(DataLoader(range(8)), mesh=wrong)
        by_hand = DataLoader(range(8), sampler=data.DistributedSampler(range(8), 2, rank // 2))
        assert len(list(nw.prepare(by_hand))) == 4
        list(nw.prepare(DataLoader(range(rank, 8, 4)), mesh=mesh["dp"], split=False))
        with pytest.raises(nw.NodewiseError, match="got different batches"):
            nw.barrier()
        check_loaders(mesh["dp"], rank // 2, tmp_path)

        model = nw.prepare(model, mesh=mesh["dp"])
        model(torch.full((1, 4), float(rank // 2))).sum().backward()
        assert model.weight.grad.to_local().unique().tolist() == [0.5]
        del model

        pipes = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
        part = nw.prepare(nn.Linear(4, 4), mesh=pipes["dp"])
        weights = nw.all_gather(part.module.weight.tolist())
        assert weights[0] == weights[1] != weights[2] == weights[3]
        stage = PipelineStage(part.module, rank // 2, 2, torch.device("cpu"), group=pipes.get_group("pp"))
        with pytest.raises(nw.NodewiseError, match=r"pipeline-parallel.*has no mesh="):
            nw.prepare(DataLoader(range(8)))
        schedule, targets = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss), []
        for batch in nw.prepare(DataLoader(torch.arange(32.0).view(8, 4), 2, shuffle=True), mesh=pipes["dp"]):
            schedule.step(batch) if stage.is_first else schedule.step(target=batch)
            targets.append(batch.tolist())
        targets = nw.all_gather(targets)
        assert targets[0] == targets[2] != targets[1] == targets[3]

        del stage, schedule
        rings = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
        for wrong in None, rings:
            with pytest.raises(nw.NodewiseError, match=r"Ranks \d and \d .*context-parallel"):
                nw.prepare(DataLoader(range(8)), mesh=wrong)
        assert len(nw.prepare(DataLoader(range(8)), mesh=rings["dp"])) == 4

    jobs.run(run, 4)


def test_three_dimensions(jobs, tmp_path):
    def run(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        nw.init()
        torch.manual_seed(rank), random.seed(rank)
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("replicate", "shard", "inner"))
        for_data = mesh["replicate", "shard"]
        model = fully_shard(
            parallelize_module(nn.Linear(4, 4), mesh["inner"], ColwiseParallel()), mesh=for_data
        )
        with pytest.raises(nw.NodewiseError, match=r"Ranks 0 and 1 .*has no mesh="):
            nw.prepare(model, DataLoader(range(8)))
        check_loaders(for_data, rank // 2, tmp_path)
        weights = nw.all_gather(nw.prepare(nn.Linear(1, 1), mesh=for_data).module.weight.item())
        assert weights == weights[:2] * 4 and weights[0] != weights[1]

    jobs.run(run, 8)
