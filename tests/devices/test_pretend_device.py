"""Saves, resumes and launches with a device that is not the CPU."""

import gc
import sys
from types import SimpleNamespace

import pytest
import torch
from pretend_device import DEVICE, ENVIRONMENT, FOLDER

import nodewise as nw
from nodewise._devices import accelerators
from nodewise._devices.gpus import visible_gpus
from nodewise._devices.protocol import GroupCounts
from nodewise._watch import progress, sampler


@pytest.fixture
def device(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    yield DEVICE
    gc.collect()  # A buffer is unpinned when it goes.
    DEVICE.reset()


def test_a_save_holds_what_the_queued_work_makes_and_nothing_later(device, tmp_path):
    state = {
        "plain": device.place(torch.zeros(3000)),
        "bf16": device.place(torch.zeros(7, dtype=torch.bfloat16)),
        "channels_last": device.place(
            torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last)
        ),
    }
    expected = {name: tensor + 1 for name, tensor in state.items()}
    checkpoints = nw.Checkpoints(tmp_path, state | {"on_cpu": torch.ones(2)})
    device.launch(lambda: [tensor.add_(1) for tensor in state.values()])
    checkpoints.save(1)
    for tensor in state.values():
        tensor.fill_(-1)
    checkpoints.wait()

    saved = nw.Checkpoints.read(tmp_path)
    assert all(torch.equal(saved[name], expected[name]) for name in state)
    assert saved["on_cpu"].tolist() == [1, 1]
    assert device.copies == {"pinned": 3, "unpinned": 0}


def test_the_buffer_is_pinned_once_and_again_only_when_the_state_outgrows_it(device, tmp_path):
    state = {"data": {"values": device.place(torch.ones(1000))}}
    checkpoints = nw.Checkpoints(tmp_path, state)
    pins = []
    for step, size in enumerate([1000, 1000, 500, 100_000]):
        state["data"]["values"] = device.place(torch.full((size,), float(step)))
        checkpoints.save(step)
        checkpoints.wait()
        pins.append(dict(device.pinned))
        assert nw.Checkpoints.read(tmp_path)["data"]["values"].tolist() == [step] * size
    assert pins[0] == pins[1] == pins[2] != pins[3]
    assert [len(each) for each in pins] == [1, 1, 1, 1]
    assert device.copies == {"pinned": 4, "unpinned": 0}
    del checkpoints
    gc.collect()
    assert not device.pinned


def test_a_save_is_right_where_pinning_is_refused(device, tmp_path):
    device.refuses_pins = True
    weight = device.place(torch.zeros(5))
    checkpoints = nw.Checkpoints(tmp_path, {"weight": weight})
    device.launch(lambda: weight.add_(2))
    checkpoints.save(1)
    checkpoints.wait()
    assert nw.Checkpoints.read(tmp_path)["weight"].tolist() == [2] * 5
    assert device.copies == {"pinned": 0, "unpinned": 1}


def test_a_checkpoint_with_a_devices_generator_resumes_on_a_machine_without_one(
    device, tmp_path, monkeypatch
):
    checkpoints = nw.Checkpoints(tmp_path, {"weight": device.place(torch.ones(2))})
    checkpoints.save(1)
    checkpoints.wait()
    monkeypatch.setenv("PRETEND_VISIBLE_DEVICES", "")
    state = device.generator.manual_seed(5).get_state()
    assert checkpoints.resume() == 1
    assert torch.equal(device.generator.get_state(), state)


JOB = """
    import os, torch, nodewise as nw
    from pretend_device import DEVICE
    from probe import report

    job = nw.init()
    attempt = job.restart_count
    DEVICE.generator.manual_seed(100 * attempt + job.rank)
    weight = DEVICE.place(torch.zeros(2000))
    checkpoints = nw.Checkpoints("run", {}, per_rank={"weight": weight})
    for step in range(checkpoints.resume(), 4):
        noise = torch.rand(2000, generator=DEVICE.generator)
        DEVICE.launch(lambda noise=noise: weight.add_(noise))
        if step == 1:
            checkpoints.save(2)
            checkpoints.wait()
    DEVICE.synchronize()
    report(rank=job.rank, attempt=attempt, weight=weight.tolist(), copies=DEVICE.copies["pinned"])
    nw.barrier()
    if attempt == 0 and job.rank == 0:
        os._exit(1)
    nw.barrier()
"""


def test_each_device_gets_a_rank_whose_generator_resumes_bit_for_bit(shell):
    shell.write("job.py", JOB)
    env = ENVIRONMENT | {"PYTHONPATH": f"{shell.folder}:{FOLDER}"}
    shell.run("nodewise run --restarts 1 --preload torch job.py", env=env)
    unbroken, resumed = shell.reports(attempt=0), shell.reports(attempt=1)
    assert [(row["rank"], row["copies"]) for row in unbroken + resumed] == [(0, 1), (1, 1), (0, 0), (1, 0)]
    assert [row["weight"] for row in resumed] == [row["weight"] for row in unbroken]
    assert resumed[0]["weight"] != resumed[1]["weight"]


def test_counting_gpus_imports_no_torch(shell):
    code = "import sys; from nodewise._devices.gpus import *; print(visible_gpus(), 'torch' in sys.modules)"
    result = shell.run(f'CUDA_VISIBLE_DEVICES=4,5 python -c "{code}"')
    assert result.out == "['4', '5'] False\n"


@pytest.mark.parametrize("name", ["no_such_module:DEVICE", "pretend_device:nothing", "not a name"])
def test_a_stand_in_that_cannot_be_imported_is_named(name):
    with pytest.raises(nw.NodewiseError, match=r"NODEWISE_TEST_ACCELERATOR=.*unset it"):
        visible_gpus({"NODEWISE_TEST_ACCELERATOR": name})


@pytest.mark.parametrize(
    ("backends", "read"), [("cpu:gloo", "gloo"), ("cuda:nccl", "nccl"), ("cpu:gloo,cuda:nccl", "nccl")]
)
def test_the_watcher_reads_nccls_counts_in_a_group_that_names_no_backend(monkeypatch, backends, read):
    dist = SimpleNamespace(
        get_backend=lambda group=None: "undefined", get_backend_config=lambda group: backends
    )
    counts = {"gloo": [GroupCounts(3, 3)], "nccl": [GroupCounts(9, 8)]}
    completed = {"gloo": 3, "nccl": 3 + 8}  # Beside GPUs, gloo's collectives are progress too.
    written = {}
    monkeypatch.setitem(sys.modules, "torch.distributed", dist)
    for kind in type(accelerators.CPU), type(accelerators.gpu()):
        monkeypatch.setattr(kind, "collectives_begun", lambda self, group: 9)
        monkeypatch.setattr(kind, "collective_counts", lambda self: counts[self.backend])
    monkeypatch.setattr(progress, "has_stepped", lambda: True)
    monkeypatch.setattr(progress, "put", written.update)
    sampler._Sampler()._sample(SimpleNamespace(size=lambda: 2), seconds=0.1)
    assert (written["completed"], written["in_torch"]) == (completed[read], read == "nccl")
