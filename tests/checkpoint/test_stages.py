"""Pipeline stages and sub-meshes, with torch's own DeviceMesh, tensor parallelism and schedules."""

import math
import os
import signal
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nodewise as nw
from nodewise._checkpoint.loading import export_dcp
from nodewise._checkpoint.storage.disk import Disk

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage is deprecated"),
]


def mesh_of(**sizes):
    nw.init(device="cpu")
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()


def values_of(state):
    """By name, each parameter and its first moment."""
    moments = state["optimizer"].state
    return {name: (whole(p), whole(moments[p]["exp_avg"])) for name, p in state["model"].named_parameters()}


def layers(numbers, seed, mesh=None):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = nn.Sequential()
    for number in numbers:
        torch.manual_seed(seed + number)
        model.add_module(str(number), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
        if mesh and "tp" in mesh.mesh_dim_names:
            parallelize_module(model[-1][0], mesh["tp"], ColwiseParallel())
    if mesh and "dp" in mesh.mesh_dim_names:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def stage_layers(mesh, seed):
    stages = mesh["pp"].size()
    return layers([n for n in range(4) if n * stages // 4 == mesh["pp"].get_local_rank()], seed, mesh)


def test_stages_with_unique_names_are_joined_and_resume_on_any_layout(jobs, tmp_path):
    def save(_):
        checkpoints = nw.Checkpoints(tmp_path, stage_layers(mesh_of(pp=2, dp=2, tp=2), 0))
        checkpoints.save(1)
        checkpoints.resume()

    def resume(_):
        nw.init(device="cpu")
        for sizes in (
            {"pp": 4},
            {"dp": 2, "pp": 2},
            {"pp": 2, "replicas": 1, "tp": 2},
            {"pp": 1, "replicas": 2, "tp": 2},
        ):
            state = stage_layers(mesh_of(**sizes), 9)
            checkpoints = nw.Checkpoints(tmp_path, state)
            step = checkpoints.resume()
            assert values_of(state).items() <= wanted.items(), sizes
            checkpoints.save(step + 1)
            checkpoints.wait()

    wanted = values_of(layers(range(4), 0))
    jobs.run(save, 8)
    weights = nw.Checkpoints.read(tmp_path)["model"]
    assert {name: weight.tolist() for name, weight in weights.items()} == {
        n: w for n, (w, _) in wanted.items()
    }
    jobs.run(resume, 4)
    state = layers(range(4), 9)
    assert nw.Checkpoints(tmp_path, state).resume() == 5 and values_of(state) == wanted
    with pytest.raises(nw.NodewiseError, match="in the checkpoint only"):
        nw.Checkpoints(tmp_path, layers(range(3), 9)).resume(step=4)


@pytest.mark.parametrize("kind", ["fsdp", "ddp", "plain"])
def test_stages_with_equal_names_each_get_their_own_back(jobs, tmp_path, kind):
    def job(_):
        from torch.distributed.pipelining import PipelineStage

        def build(mesh, seed):
            number = mesh["pp"].get_local_rank()
            state = layers([0], seed + number, mesh if kind == "fsdp" else None)
            if kind == "ddp":
                state["model"] = nn.parallel.DistributedDataParallel(state["model"], device_mesh=mesh["dp"])
            if kind != "plain":
                return state, None
            return state, PipelineStage(
                state["model"], number, 2, torch.device("cpu"), group=mesh["pp"].get_group()
            )

        mesh = mesh_of(pp=2, dp=2)
        saved, _stage = build(mesh, 0)
        nw.Checkpoints(tmp_path, saved).save(1)
        fresh, _stage = build(mesh, 9)
        nw.Checkpoints(tmp_path, fresh).resume()
        assert values_of(fresh) == values_of(saved)
        fresh, _stage = build(mesh_of(dp=2, pp=2), 9)
        with pytest.raises(nw.NodewiseError, match="Several stages or meshes saved their own"):
            nw.Checkpoints(tmp_path, fresh).resume()

    jobs.run(job, 4)
    with pytest.raises(nw.NodewiseError, match="cannot be joined"):
        nw.Checkpoints.read(tmp_path)


@pytest.mark.fsdp2
def test_what_fsdp_must_refuse_and_which_files_a_rank_opens(jobs, tmp_path):
    def job(rank):
        mesh = mesh_of(replicas=2, dp=2)
        model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        model.weight.detach().to_local().fill_(rank // 2)
        model.bias.detach().zero_()
        with pytest.raises(nw.NodewiseError, match="not the same on rank 2 as on rank 0"):
            nw.Checkpoints(tmp_path, {"model": model}).save(1)

        model = fully_shard(nn.Linear(4, 4), mesh=mesh_of(dp=4))
        checkpoints = nw.Checkpoints(
            tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        )
        model(torch.ones(4)).sum().backward()
        gradient = whole(model.weight.grad)
        checkpoints.save(1)
        checkpoints.wait()
        model.zero_grad()
        opened = set()
        sys.addaudithook(
            lambda event, facts: opened.add(os.path.basename(str(facts[0]))) if event == "open" else None
        )
        checkpoints.resume()
        assert whole(model.weight.grad) == gradient
        assert [name for name in opened if name.startswith("shard-")] == [f"shard-0000{rank}.safetensors"]
        model.set_requires_gradient_sync(False)
        model(torch.ones(4)).sum().backward()
        with pytest.raises(nw.NodewiseError, match="gradients that FSDP has not reduced"):
            checkpoints.save(2)

    jobs.run(job, 4)


class Transformer(nn.Module):
    """A stage has only its own parts, under the whole model's names."""

    def __init__(self, stages=(0, 1)):
        super().__init__()
        torch.manual_seed(0)
        embed, head = nn.Linear(4, 8), nn.Linear(8, 4)
        blocks = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)]
        self.embed = embed if 0 in stages else nn.Identity()
        self.blocks = nn.ModuleDict({str(stage): blocks[stage] for stage in stages})
        self.head = head if 1 in stages else nn.Identity()

    def forward(self, inputs):
        hidden = self.embed(inputs)
        for block in self.blocks.values():
            hidden = block(hidden)
        return self.head(hidden)


@pytest.mark.fsdp2
def test_a_pipelined_transformer_meets_a_kill_and_a_poisoned_sample_and_is_exported(jobs, tmp_path):
    def train(folder, *, kill_at=None, is_poisoned=True):
        def job(rank):
            from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

            mesh = mesh_of(pp=2, dp=2)
            number = mesh["pp"].get_local_rank()
            model = fully_shard(Transformer([number]), mesh=mesh["dp"])
            data = torch.randn(64, 3, 4)
            if is_poisoned:
                data[43] = math.nan
            loader = nw.prepare(torch.utils.data.DataLoader(data, batch_size=4), mesh=mesh["dp"])
            widths = (4, 8) if number == 0 else (8, 4)
            inputs, outputs = (torch.zeros(2, 3, width, requires_grad=width == 8) for width in widths)
            stage = PipelineStage(
                model, number, 2, torch.device("cpu"), inputs, outputs, group=mesh["pp"].get_group()
            )
            schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
            optimizer = torch.optim.AdamW(model.parameters())
            state = {"model": model, "optimizer": optimizer, "loader": loader}
            checkpoints = nw.Checkpoints(tmp_path / folder, state, skip_bad=1)
            step = checkpoints.resume()
            for index, batch in enumerate(loader):
                if index == 5 and not is_poisoned:
                    continue
                optimizer.zero_grad()
                schedule.step(batch) if number == 0 else schedule.step(target=batch)
                optimizer.step()
                step += 1
                if step == kill_at:
                    checkpoints.wait()
                    if rank == 3:
                        os.kill(os.getpid(), signal.SIGKILL)
                    nw.barrier()
                if step % 2 == 0:
                    checkpoints.save(step)
            checkpoints.save(step)
            checkpoints.wait()
            return step

        return jobs.outcomes(job, 4)

    assert train("run", kill_at=3)[3].status == -signal.SIGKILL
    assert all(isinstance(outcome.error, nw.Diverged) for outcome in train("run")), jobs.stderr
    assert all("step 6" in str(o.error) and "samples 41, 43, 45, 47" in str(o.error) for o in train("run")), (
        jobs.stderr
    )
    assert [outcome.value for outcome in train("run")] == [7] * 4, jobs.stderr
    train("whole", is_poisoned=False)
    export_dcp.export(Disk(tmp_path / "run"), tmp_path / "out", None, None)
    state = {"model": Transformer().state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "out", no_dist=True)
    torch.testing.assert_close(
        state["model"], nw.Checkpoints.read(tmp_path / "whole")["model"], rtol=0, atol=0
    )


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Its gloo keeps no record, so this ends as a hang.")
def test_a_save_on_one_rank_while_another_waits_in_ddp_is_out_of_step(jobs, tmp_path):
    def job(rank):
        from nodewise._collective.protocol import deadlock

        deadlock.PATIENCE = 0.1
        nw.init(device="cpu")
        model = nw.prepare(nn.Linear(4, 1))
        checkpoints = nw.Checkpoints(tmp_path, {"model": model})
        for step in range(2):
            model(torch.ones(4)).sum().backward()
            if rank == 0:
                checkpoints.save(step)

    first, second = jobs.outcomes(job, 2)
    assert isinstance(first.error, nw.OutOfStep) and "rank 1 on node1 has not made" in str(first.error)
    assert second.status != 0
