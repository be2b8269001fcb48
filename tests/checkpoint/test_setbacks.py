"""Getting past bad numbers. A try is one call of `train`, which builds everything afresh as a restart does."""

import math
import os

import pytest
import torch
from checkpoint.toys import steps_in
from torch import nn
from torch.utils.data import DataLoader

import nodewise as nw
from nodewise._checkpoint.setbacks import Verdict, judge
from nodewise._checkpoint.storage.setback import BadStep, Setback
from nodewise._watch import progress


def fetching_ahead(loader, depth):
    waiting = []
    for batch in loader:
        waiting.append(batch.clone())
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting


def train(
    folder, *, poisoned=(), glitch=None, dropped=(), window=1, scaled=False, crash=None, ahead=0, **options
):
    ranks = nw.init(device="cpu").world_size if "RANK" in os.environ else 1
    torch.manual_seed(0)
    data = torch.randn(48 * ranks, 4)
    data[list(poisoned)] = math.nan
    model, loader = nw.prepare(nn.Linear(4, 1), DataLoader(data, batch_size=2))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "scaler": scaler}
    checkpoints = nw.Checkpoints(folder, state, **options)
    step = checkpoints.resume()
    for number, batch in enumerate(fetching_ahead(loader, ahead), 1):
        if number in dropped:
            continue
        scaler.scale(model(batch).square().mean()).backward()
        if number % window:
            continue
        if step + 1 == glitch:
            next(model.parameters()).data[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        step += 1
        if step == crash:
            return checkpoints.wait()
        if step % 5 == 0:
            checkpoints.save(step)
    checkpoints.save(step)
    checkpoints.wait()
    return step, [weight.tolist() for weight in model.parameters()]


def diverged(folder, **options):
    with pytest.raises(nw.Diverged) as caught:
        train(folder, **options)
    return str(caught.value), hasattr(caught.value, "why_final")


def test_only_a_repeat_stops_the_run_or_costs_a_step():
    step, other = BadStep(3, {"loader": [(0, 2)]}), BadStep(4, {"loader": [(0, 3)]})
    assert judge(None, None, 1) is Verdict.TRY_AGAIN
    assert judge(Setback(0, 5, True, None, []), step, 1) is Verdict.LEAVE_OUT
    assert judge(Setback(0, 5, True, None, []), step, 0) is Verdict.STOP
    assert judge(Setback(0, 5, True, None, []), BadStep(3, {}), 1) is Verdict.STOP
    assert judge(Setback(0, 5, True, other, []), step, 1) is Verdict.TRY_AGAIN
    assert judge(Setback(0, 5, False, None, [other]), step, 1) is Verdict.TRY_AGAIN


@pytest.mark.parametrize("glitches", [[2], [12], [24], [7, 18]])
@pytest.mark.slow
def test_a_glitch_costs_a_try_and_changes_nothing(tmp_path, glitches):
    for glitch in glitches:
        assert not diverged(tmp_path / "run", glitch=glitch, skip_bad=1)[1]
    assert train(tmp_path / "run", skip_bad=1) == train(tmp_path / "whole")
    assert not (tmp_path / "run/.diverged").exists()


@pytest.mark.slow
def test_a_bad_sample_is_named_on_the_second_try_and_can_then_be_left_out(tmp_path, said, monkeypatch):
    run = tmp_path / "run"
    assert not diverged(run, poisoned=[25])[1]
    text, is_final = diverged(run, poisoned=[25])
    assert is_final and "at step 13, on rank 0" in text and "samples 24, 25 of" in text
    assert steps_in(run) == [5, 10]
    assert not diverged(run, poisoned=[25], skip_bad=1)[1]
    news = []
    monkeypatch.setattr(progress._own, "listeners", [lambda *told: news.append(told)])
    train(run, poisoned=[25], skip_bad=1, crash=14)
    assert "step 13 are left out" in said() and {("went back", 10), ("skipped", 13)} <= set(news)
    assert train(run, poisoned=[25], skip_bad=1) == train(tmp_path / "whole", dropped=[13])


@pytest.mark.slow
def test_skip_bad_counts_through_the_whole_run(tmp_path):
    options = {"poisoned": [2, 6, 40], "skip_bad": 2}
    assert [diverged(tmp_path, **options)[1] for _ in range(5)] == [False] * 5
    text, is_final = diverged(tmp_path, **options)
    assert is_final and "samples 40, 41" in text and "left out 2 steps" in text


@pytest.mark.slow
def test_all_the_batches_of_an_accumulated_step_are_left_out(tmp_path):
    options = {"poisoned": [25], "window": 2, "skip_bad": 1}
    diverged(tmp_path / "run", **options)
    assert "at step 7," in diverged(tmp_path / "run", **options)[0]
    assert train(tmp_path / "run", **options) == train(tmp_path / "whole", window=2, dropped=[13, 14])


@pytest.mark.parametrize(
    ("ahead", "window", "poisoned", "named"),
    [(1, 1, 0, "0, 1"), (1, 1, 5, "4, 5"), (3, 1, 5, "4, 5"), (1, 1, 47, "46, 47"), (1, 2, 7, "6, 7")],
)
@pytest.mark.slow
def test_a_loop_that_fetches_ahead_has_the_batch_that_it_trained_on_left_out(
    tmp_path, ahead, window, poisoned, named
):
    options = {"poisoned": [poisoned], "ahead": ahead, "window": window, "skip_bad": 1}
    diverged(tmp_path, **options)
    text, _ = diverged(tmp_path, **options)
    assert f"samples {named} of the dataset. That" in text and text.count("of the dataset") == window
    assert all(map(math.isfinite, train(tmp_path, **options)[1][1]))


@pytest.mark.slow
def test_a_step_that_a_scaler_skips_is_no_divergence_and_takes_no_blame(tmp_path):
    assert train(tmp_path / "a", poisoned=[25], scaled=True)[0] == 24
    options = {"poisoned": [22], "scaled": True, "glitch": 13}
    diverged(tmp_path / "b", **options)
    text, _ = diverged(tmp_path / "b", **options)
    assert "at step 13," in text and "had samples 24, 25 of the dataset." in text


def test_skip_bad_needs_a_prepared_loader(tmp_path):
    with pytest.raises(nw.NodewiseError, match="state has none"):
        nw.Checkpoints(tmp_path, {"model": nn.Linear(1, 1)}, skip_bad=1)


def test_only_the_rank_with_the_bad_sample_is_named(jobs, tmp_path):
    def job(rank):
        train(tmp_path / "ab"[rank], poisoned=[51])

    jobs.outcomes(job, 2)
    for outcome in jobs.outcomes(job, 2):
        assert "step 13, on rank 1 on node1. Rank 1 had samples 49, 51 of the dataset. That" in str(
            outcome.error
        )
        assert outcome.error.why_final


def test_a_skip_after_going_back_is_not_repeated_at_a_restart(jobs, tmp_path):
    def attempt(restarts, last, back=None):
        def job(_):
            os.environ.update(NODEWISE_RUN_ID=f"launch {back}", NODEWISE_RUN_RESTARTS=str(restarts))
            loader = nw.prepare(DataLoader(range(100)))
            checkpoints = nw.Checkpoints(tmp_path, {"loader": loader}, keep=9)
            start = checkpoints.resume(step=back)
            loader.skip(10 if back else 0)
            for step, batch in zip(range(start + 1, last + 1), loader, strict=False):
                checkpoints.save(step)
                seen = int(batch)
            return seen

        return jobs.values(job, 1)[0]

    assert [attempt(0, 5), attempt(0, 4, back=2), attempt(1, 5, back=2)] == [4, 13, 14]
