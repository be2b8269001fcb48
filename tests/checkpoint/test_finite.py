"""A state that is not finite is not saved, and one that an earlier release saved is not taken by default."""

import errno
import math

import pytest
import torch
from checkpoint.toys import Toy, steps_in
from safetensors.torch import load_file
from torch import nn

import nodewise as nw
from nodewise._checkpoint.loading import reader
from nodewise._checkpoint.loading.export import export
from nodewise._checkpoint.saving.staging import StagedFile
from nodewise._checkpoint.state import finite
from nodewise._checkpoint.state.tensor_file import STORABLE, TensorFile
from nodewise._checkpoint.storage.disk import Disk
from nodewise._checkpoint.storage.runs import Run
from nodewise._stopping import requeue

FLOATS = sorted((dtype for dtype in STORABLE if dtype.is_floating_point), key=str)


def trained(width=40):
    model = nn.Linear(width, width)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def spoil(tensor, value=math.nan):
    tensor.detach().view(-1)[-1] = value


def save(checkpoints, step, **options):
    checkpoints.save(step, **options)
    checkpoints.wait()


class Trainer:
    def __init__(self):
        self.model, self.optimizer = trained().values()

    def state_dict(self):
        return {"net": self.model.state_dict(), "solver": self.optimizer.state_dict(), "best": math.inf}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if dtype.itemsize <= 2], ids=str)
def test_exactly_the_codes_that_are_not_finite_are_found(dtype):
    integers = torch.int8 if dtype.itemsize == 1 else torch.int16
    codes = torch.arange(256**dtype.itemsize).to(integers)
    is_finite = codes.view(dtype).float().isfinite()
    good = codes[is_finite]
    assert finite.flaw(good.view(torch.uint8), dtype, finite.Rule.FINITE) is None
    for code in codes[~is_finite][:: 1 if dtype.itemsize == 1 else 127]:
        data = torch.cat([good[:100], code.reshape(1), good[100:]]).view(torch.uint8)
        is_nan = bool(code.view(dtype).float().isnan())
        assert finite.flaw(data, dtype, finite.Rule.FINITE) == ("NaN" if is_nan else "infinity")
        assert finite.flaw(data, dtype, finite.Rule.NO_NAN) == ("NaN" if is_nan else None)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str)
def test_a_diverged_save_is_raised_once_and_pushes_nothing_out(tmp_path, dtype, value):
    model = nn.Linear(40, 40, dtype=dtype)
    checkpoints = nw.Checkpoints(tmp_path, {"model": model}, keep=1, best=("loss", "min"))
    save(checkpoints, 1, metrics={"loss": 1})
    requeue._attempt.progressed = False
    spoil(model.weight, value)
    checkpoints.save(2, metrics={"loss": 0})
    with pytest.raises(nw.Diverged, match="at step 2, 'model/weight' holds"):
        checkpoints.save(3)
    assert steps_in(tmp_path) == [1] and not requeue._attempt.progressed
    assert checkpoints.resume() == 1
    save(checkpoints, 2, metrics={"loss": 0})
    assert steps_in(tmp_path) == [2]


@pytest.mark.slow
def test_parameters_and_optimizer_state_are_found_wherever_they_are(tmp_path):
    def refused(key, tensor, state, per_rank=None, value=math.inf):
        spoil(tensor, value)
        with pytest.raises(nw.Diverged, match=f"'{key}' holds"):
            save(nw.Checkpoints(tmp_path, state, per_rank=per_rank), 1)

    state = trained()
    moment = state["optimizer"].state[state["model"].bias]["exp_avg_sq"]
    refused("optimizer/state/1/exp_avg_sq", moment, state)
    refused("optimizer/state/1/exp_avg_sq", moment, {}, state)
    weight = torch.ones(3, requires_grad=True)
    refused("w", weight, {"w": weight})
    refused("notes/w/0", weight, {"notes": {"w": [weight]}})
    refused("w", weight, {"w": weight.detach(), "optimizer": torch.optim.SGD([weight])})
    average = nn.Linear(3, 3).requires_grad_(False)
    refused("average/bias", average.bias, {"average": average}, value=math.nan)
    refused("copy/bias", average.bias, {"copy": average.state_dict()}, value=math.nan)
    shadow = {"0.weight": torch.ones(3, 3)}
    refused("ema/0.weight", shadow["0.weight"], {"ema": shadow}, value=math.nan)
    trainer = Trainer()
    refused("trainer/net/weight", trainer.model.weight, {"trainer": trainer})
    trainer = Trainer()
    moment = trainer.optimizer.state[trainer.model.weight]["exp_avg"]
    refused("trainer/solver/state/0/exp_avg", moment, {"trainer": trainer})
    assert steps_in(tmp_path) == []


def innocent():
    model = nn.Linear(40, 40)
    model.register_buffer("mask", torch.full((40, 40), -math.inf))
    model.register_buffer("unseen", torch.tensor(math.nan))
    model.frozen_mask = nn.Parameter(torch.full((40, 40), -math.inf), requires_grad=False)
    model.huge = nn.Parameter(torch.full((40, 40), 3e38))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    notes = {"best_loss": math.inf, "best": torch.tensor(math.inf), "history": torch.full((2000,), math.nan)}
    scaler = torch.amp.GradScaler("cpu", init_scale=math.inf)
    return {"model": model, "optimizer": optimizer, "notes": notes, "scaler": scaler, "trainer": Trainer()}


def test_masks_records_and_scalers_need_not_be_finite(tmp_path):
    norms = {"0.weight": torch.tensor(math.nan)}
    save(nw.Checkpoints(tmp_path / "norms", {"norms": norms}), 1)
    save(nw.Checkpoints(tmp_path, innocent()), 1, metrics={"loss": math.nan})
    assert nw.Checkpoints(tmp_path, innocent()).resume() == 1


def test_the_copy_is_checked_and_not_what_training_does_next(tmp_path):
    state = trained()
    checkpoints = nw.Checkpoints(tmp_path, state)
    checkpoints.save(1)
    spoil(state["model"].weight)
    checkpoints.wait()
    assert nw.Checkpoints.read(tmp_path)["model"]["weight"].isfinite().all()


def test_one_ranks_shard_stops_all_ranks_and_the_last_good_save_is_mirrored(jobs, tmp_path, memory):
    def job(rank):
        from torch.distributed.fsdp import fully_shard

        nw.init(device="cpu")
        model = fully_shard(nn.Linear(40, 40))
        checkpoints = nw.Checkpoints(memory / str(rank), {"model": model}, keep=1, mirror=tmp_path)
        save(checkpoints, 1)
        checkpoints.save(2)
        if rank == 1:
            spoil(model.weight.detach().to_local())
        checkpoints.save(3)
        checkpoints.save(4)

    for outcome in jobs.outcomes(job, 2):
        assert isinstance(outcome.error, nw.Diverged), outcome.trace
        assert "step 3, 'model/weight' holds NaN on rank 1" in str(outcome.error)
    assert steps_in(tmp_path) == steps_in(memory / "0") == [2]


def test_a_last_save_that_has_diverged_fails_the_exit(jobs, tmp_path):
    def job(rank):
        state = trained()
        spoil(state["model"].bias, math.nan if rank else 0)
        nw.Checkpoints(tmp_path, {}, per_rank=state).save(1)

    assert [outcome.status for outcome in jobs.outcomes(job, 2)] == [1, 1]
    assert "Diverged" in jobs.stderr and steps_in(tmp_path) == []


@pytest.fixture
def unchecked(monkeypatch):
    """Saves as the releases before the check did."""

    def unchecked(checkpoints, step, **options):
        with monkeypatch.context() as patch:
            patch.setattr(StagedFile, "divergence", lambda self: None)
            patch.setattr(finite, "CHECKED", "unknown")
            patch.setattr(Run, "origin", lambda self: {})
            save(checkpoints, step, **options)

    return unchecked


@pytest.mark.parametrize("place", ["weight", "bias", "moment"])
@pytest.mark.slow
def test_a_stored_checkpoint_that_is_not_finite_is_taken_only_by_its_number(tmp_path, unchecked, said, place):
    state, run = trained(), tmp_path / "run"
    model = state["model"]
    old = nw.Checkpoints(run, state, best=("loss", "min"))
    unchecked(old, 1, metrics={"loss": 2})
    moment = state["optimizer"].state[model.weight]["exp_avg"]
    spoil({"weight": model.weight, "bias": model.bias, "moment": moment}[place], math.inf)
    unchecked(old, 2, metrics={"loss": 1})
    unchecked(old, 3, metrics={"loss": 0})
    new = nw.Checkpoints(run, state, keep=2, best=("loss", "min"))
    for step in "best", None:
        assert export(Disk(run), tmp_path / "out", "model", step).step == 1
        assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "out").values())
        assert "passing over step 3" in said()
        assert new.load(run, step) == [] and model.weight.isfinite().all() and model.bias.isfinite().all()
        assert new.resume(step=3) == export(Disk(run), tmp_path / "out", "model", 3).step == 3
        assert new.resume(step=step) == 1 and "holds infinity" in said()
    save(new, 4)
    assert 1 in steps_in(run)


def test_an_unchecked_checkpoint_takes_the_place_of_no_good_one(tmp_path, unchecked):
    model = nn.Linear(3, 3)
    checkpoints = nw.Checkpoints(tmp_path, {"model": model}, keep=3, best=("loss", "min"))
    unchecked(checkpoints, 1, metrics={"loss": 5})
    spoil(model.weight)
    unchecked(checkpoints, 2, metrics={"loss": 0})
    unchecked(checkpoints, 3, metrics={"loss": 9})
    for step, loss, left in (4, 1, [1, 2, 3, 4]), (5, 7, [1, 2, 3, 4, 5]), (6, 7, [2, 4, 5, 6]):
        checkpoints.resume()
        save(checkpoints, step, metrics={"loss": loss})
        assert steps_in(tmp_path) == left
    save(checkpoints, 7, metrics={"loss": 7})
    assert checkpoints.resume(step="best") == 4


def test_a_folder_with_nothing_finite_is_an_error_and_no_fresh_start(tmp_path, unchecked):
    model = nn.Linear(3, 3)
    spoil(model.weight)
    checkpoints = nw.Checkpoints(tmp_path, {"model": model})
    unchecked(checkpoints, 1)
    for load in checkpoints.resume, lambda: nw.Checkpoints.read(tmp_path), lambda: checkpoints.load(tmp_path):
        with pytest.raises(nw.Diverged, match="'model/weight' holds NaN"):
            load()
    assert nw.Checkpoints.read(tmp_path, 1)["model"]["weight"].isnan().any()


@pytest.mark.slow
def test_stored_masks_and_records_need_not_be_finite_either(tmp_path, unchecked, said):
    unchecked(nw.Checkpoints(tmp_path, innocent()), 1)
    assert nw.Checkpoints(tmp_path, innocent()).resume() == 1
    assert nw.Checkpoints.read(tmp_path)["notes"]["best_loss"] == math.inf and not said()


@pytest.mark.parametrize(
    "error",
    [
        getattr(torch, "AcceleratorError", torch.OutOfMemoryError)("the device is gone"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    ],
)
def test_a_fault_of_the_machine_is_not_taken_for_a_damaged_checkpoint(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    Toy(tmp_path).save(1, 2)
    monkeypatch.setattr(reader.CheckpointReader, "read_box", fail)
    for load in Toy(tmp_path).resume, lambda: nw.Checkpoints.read(tmp_path):
        with pytest.raises(RuntimeError) as caught:
            load()
        assert caught.value is error


def test_read_looks_again_when_another_node_prunes_its_open_file(tmp_path, monkeypatch):
    toy = Toy(tmp_path, keep=1).save(1)

    def stale(*_):
        monkeypatch.setattr(TensorFile, "read_into", read_into)
        toy.save(2)
        raise OSError(errno.ESTALE, "Stale file handle")

    read_into = TensorFile.read_into
    monkeypatch.setattr(TensorFile, "read_into", stale)
    assert nw.Checkpoints.read(tmp_path)["notes"] == {"step": 2}
