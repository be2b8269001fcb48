"""What a run depends on and does not list: gradients, schedulers, scalers and optimizers."""

import gc

import numpy as np
import pytest
import torch
from checkpoint.toys import carry
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as lr

import nodewise as nw


def build(kind=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.1, **options)}


def falling(step):
    return 1 - step / 20


def step_by_hand(optimizer, start):
    scheduler = lr.LambdaLR(optimizer, falling)
    for _ in range(start):
        scheduler.step()
    return scheduler


BEFORE = {
    "function": lambda optimizer: lr.LambdaLR(optimizer, falling),
    "flat at first": lambda optimizer: lr.LambdaLR(optimizer, lambda step: 1 if step < 7 else 0.1),
    "one cycle": lambda optimizer: lr.OneCycleLR(optimizer, 0.1, total_steps=12),
    "sequence": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, total_iters=3), lr.StepLR(o, 2, 0.5)], [3]),
}
AFTER = {
    "from its beginning": lambda optimizer, start: lr.CosineAnnealingLR(optimizer, 12),
    "with last_epoch": lambda optimizer, start: lr.LambdaLR(optimizer, falling, last_epoch=start - 1),
    "with an offset": lambda optimizer, start: lr.LambdaLR(optimizer, lambda step: falling(step + start)),
    "stepped by hand": step_by_hand,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("how", [*BEFORE, *AFTER])
@pytest.mark.slow
def test_an_unlisted_schedule_goes_on_as_in_an_unbroken_run(tmp_path, how):
    def rates(folder, stop):
        state = build(momentum=0.9)
        optimizer = state["optimizer"]
        scheduler = BEFORE[how](optimizer) if how in BEFORE else None
        checkpoints = nw.Checkpoints(tmp_path / folder, state)
        start = checkpoints.resume()
        scheduler = scheduler or AFTER[how](optimizer, start)
        found = []
        for _ in range(start, stop):
            optimizer.step()
            found.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
            scheduler.step()
        checkpoints.save(stop)
        checkpoints.wait()
        return found

    assert rates("b", 5) + rates("b", 5) + rates("b", 10) == rates("a", 10)


@pytest.mark.slow
def test_an_unlisted_scaler_keeps_its_scale(tmp_path):
    def scale_after(stop):
        state = build()
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=2)
        checkpoints = nw.Checkpoints(tmp_path, state)
        for _ in range(checkpoints.resume(), stop):
            scaler.scale(state["model"](torch.ones(4)).sum()).backward()
            scaler.step(state["optimizer"])
            scaler.update()
        checkpoints.save(stop)
        checkpoints.wait()
        return scaler.get_scale()

    assert [scale_after(3), scale_after(6)] == [2, 8]


@pytest.mark.slow
def test_an_optimizer_that_no_checkpoints_lists_is_refused_at_the_first_save(tmp_path):
    state = build(torch.optim.Adam)
    state["model"](torch.ones(4)).sum().backward()
    state["optimizer"].step()
    nw.Checkpoints(tmp_path / "never resumed", {"model": state["model"]}).save(1)
    weights = nw.Checkpoints(tmp_path / "weights", {"model": state["model"]})
    weights.resume()
    with pytest.raises(nw.NodewiseError, match=r"optimizer \(Adam\) trains .* is not listed"):
        weights.save(1)
    both = nw.Checkpoints(tmp_path / "both", state)
    weights.save(1)
    assert weights.steps() == [1] and both.steps() == []


@pytest.mark.slow
def test_a_second_optimizer_that_starts_late_is_refused_in_a_run_that_never_called_resume(tmp_path):
    state = build(torch.optim.Adam) | {"critic": nn.Linear(1, 1)}
    late = torch.optim.Adam(state["critic"].parameters())
    checkpoints = nw.Checkpoints(tmp_path, state)
    state["critic"](state["model"](torch.ones(4))).sum().backward()
    state["optimizer"].step()
    checkpoints.save(1)
    late.step()
    with pytest.raises(nw.NodewiseError, match=r"optimizer \(Adam\) trains .* is not listed"):
        checkpoints.save(2)
    state["late"] = late
    checkpoints.save(2)
    assert checkpoints.steps() == [1, 2]


def accumulate(model, optimizer, folder, stop):
    checkpoints = nw.Checkpoints(folder, {"model": model, "optimizer": optimizer})
    for number in range(checkpoints.resume(), stop):
        torch.manual_seed(number * 10 + nw.detect().rank)
        with model.no_sync() if hasattr(model, "no_sync") and number % 3 < 2 else torch.enable_grad():
            model(torch.randn(3, 4)).square().mean().backward()
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    checkpoints.save(stop)
    checkpoints.wait()
    return [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_that_no_step_has_used_come_back_to_each_rank(jobs, tmp_path, ranks):
    def job(_):
        def run(folder, stop):
            state = build()
            return accumulate(nw.prepare(state["model"]), state["optimizer"], tmp_path / folder, stop)

        nw.init(device="cpu")
        run("b", 5)
        assert run("b", 9) == run("a", 9)

    jobs.run(job, ranks)


def test_gradients_that_a_step_has_used_are_not_saved(tmp_path):
    state = build()
    checkpoints = nw.Checkpoints(tmp_path, state)
    state["model"](torch.ones(4)).sum().backward()
    state["optimizer"].step()
    checkpoints.save(1)
    fresh = build()
    nw.Checkpoints(tmp_path, fresh).resume()
    assert fresh["model"].weight.grad is None


@pytest.mark.parametrize("was_on", [False, True])
def test_activation_checkpointing_can_be_turned_on_or_off(tmp_path, was_on):
    def wrapped(is_on):
        model = nn.Sequential(checkpoint_wrapper(nn.Linear(4, 4)) if is_on else nn.Linear(4, 4))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved = wrapped(was_on)
    saved["model"](torch.ones(4)).sum().backward()
    saved["optimizer"].step()
    fresh = carry(tmp_path, saved, wrapped(not was_on))
    for name in saved:
        torch.testing.assert_close(fresh[name].state_dict(), saved[name].state_dict(), rtol=0, atol=0)


def test_a_state_dict_that_needs_arguments_is_refused_at_once(tmp_path):
    class Stream:
        def state_dict(self, used, from_start): ...
        def load_state_dict(self, state): ...

    with pytest.raises(nw.NodewiseError, match="needs arguments"):
        nw.Checkpoints(tmp_path, {"stream": Stream()})


@pytest.mark.parametrize("second", [np.asarray, torch.from_numpy])
def test_values_that_were_separate_stay_so_where_their_arrays_now_overlap(tmp_path, second):
    saved = {"a": np.full(6, 1.0), "b": second(np.full(6, 2.0)), "c": np.full(2, 3.0), "d": np.full(2, 4.0)}
    buffer, table = np.zeros(9), np.zeros((2, 2))
    fresh = {"a": buffer[:6], "b": second(buffer[3:]), "c": table[:, 0], "d": table[:, 1]}
    carry(tmp_path, {"notes": saved}, {"notes": fresh})
    assert all((fresh[key] == saved[key]).all() for key in saved) and table.tolist() == [[3, 4], [3, 4]]


@pytest.mark.slow
def test_a_scheduler_is_found_although_the_collector_has_frozen_it(tmp_path):
    def rate(folder, stop):
        state = build()
        scheduler = lr.StepLR(state["optimizer"], 3, 0.5)
        gc.freeze()
        checkpoints = nw.Checkpoints(tmp_path / folder, state)
        for _ in range(checkpoints.resume(), stop):
            state["optimizer"].step()
            scheduler.step()
        checkpoints.save(stop)
        checkpoints.wait()
        return scheduler.get_last_lr()

    try:
        assert rate("run", 2) == [0.1] and rate("run", 3) == [0.05]
    finally:
        gc.unfreeze()
