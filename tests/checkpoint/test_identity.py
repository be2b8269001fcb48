"""Each value comes back to its own place: through shared memory, other orders, and ranks that differ."""

import argparse
import collections
import contextlib
import copy
import random
import types

import numpy as np
import pytest
import torch
from checkpoint.toys import carry, same
from torch import nn

import nodewise as nw


@pytest.mark.parametrize("best_first", [False, True])
@pytest.mark.parametrize("has_moved_on", [False, True])
def test_a_copy_of_the_weights_that_starts_as_a_view_of_them_gets_its_own(tmp_path, best_first, has_moved_on):
    def build():
        model = nn.Linear(3, 3)
        views = {
            "weights": model.state_dict(),
            "row": model.weight.detach()[1],
            "array": model.bias.detach().numpy(),
        }
        state = {"model": model, "best": views, "alias": {"bias": model.bias}}
        return dict(reversed(state.items())) if best_first else state

    saved = build()
    saved["best"].update(copy.deepcopy(saved["best"]))
    saved["model"].weight.data += has_moved_on
    saved["model"].bias.data += has_moved_on
    fresh = carry(tmp_path, saved, build())
    assert same(fresh["model"].state_dict(), saved["model"].state_dict())
    assert fresh["alias"]["bias"] is fresh["model"].bias
    fresh["model"].weight.data += 1
    fresh["model"].bias.data += 1
    assert same(fresh["best"], saved["best"])


def test_views_of_one_tensor_stay_views(tmp_path):
    def build():
        flat = torch.randn(6)
        return {"notes": {"flat": flat, "head": flat[:2], "tail": flat[2:]}, "other": [flat]}

    saved, fresh = build(), build()
    flat = fresh["notes"]["flat"]
    assert same(carry(tmp_path, saved, fresh), saved)
    flat.zero_()
    assert not any(tensor.any() for tensor in [*fresh["notes"].values(), *fresh["other"]])


def test_weights_that_were_apart_do_not_load_into_tied_ones(tmp_path):
    def build(tied):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model

    shapes = [
        lambda model: {"model": model},
        lambda model: {"model": model.state_dict()},
        lambda model: {"first": model[0], "second": model[1]},
        lambda model: {"weights": {"a": model[0].weight, "b": model[1].weight}},
    ]
    for number, shape in enumerate(shapes):
        before = (tied := build(True))[0].weight.clone()
        with pytest.raises(nw.NodewiseError, match="tied now, and were saved with different values"):
            carry(tmp_path / str(number), shape(build(False)), shape(tied))
        assert torch.equal(tied[0].weight, before)
        carry(tmp_path / str(number), shape(saved := build(True)), shape(tied))
        assert torch.equal(tied[1].weight, saved[0].weight)


def test_containers_come_back_with_their_types_and_tied_only_if_they_were(tmp_path):
    one, two = [1], [0]
    saved = {
        "a": {"x": one, "y": (one,), "counts": collections.defaultdict(int, k=1), "p": [2]},
        "b": [one, [3]],
    }
    fresh = carry(tmp_path, saved, {"a": {"x": [], "counts": {}, "p": two}, "b": [[], two]})
    assert same(fresh, saved) and fresh["a"]["x"] is fresh["a"]["y"][0] is fresh["b"][0]
    assert fresh["a"]["counts"]["new"] == 0


def test_generators_and_namespaces_are_restored_in_place(tmp_path):
    def build(seed):
        return {
            "torch": torch.Generator().manual_seed(seed),
            "numpy": np.random.default_rng(seed),
            "legacy": np.random.RandomState(seed),
            "python": random.Random(seed),
            "args": argparse.Namespace(
                lr=seed, more=types.SimpleNamespace(sizes=[seed]), **{f"only{seed}": 1}
            ),
        }

    def draws(state):
        numbers = [state[name].random() for name in ("numpy", "legacy", "python")]
        return [torch.rand(1, generator=state["torch"]).item(), *numbers, state["args"]]

    top, nested = build(2), build(3)
    carry(
        tmp_path,
        build(1) | {"in": build(1), "late": build(1)},
        top | {"in": dict(nested), "late": (late := {})},
    )
    assert (
        draws(top) == draws(nested) == draws(late) == draws(nw.Checkpoints.read(tmp_path)) == draws(build(1))
    )
    with pytest.raises(nw.NodewiseError, match="it is a Philox generator, and was saved as a PCG64"):
        carry(tmp_path / "x", {"g": np.random.default_rng()}, {"g": np.random.Generator(np.random.Philox())})


@pytest.mark.parametrize("groups", [["cba"], ["b", "ca"], ["ab", "c"], ["ca", "b"]])
def test_moments_follow_their_parameters_into_another_order(tmp_path, said, groups):
    def build(groups):
        model = nn.ParameterDict({name: torch.randn(3) for name in "abcd"})
        options = [{"params": [model[name] for name in group], "lr": len(group)} for group in groups]
        return {"optimizer": torch.optim.Adam(options), "model": model}

    saved = build(["abc"] if len(groups) == 1 else ["ac", "b"])
    sum(parameter.square().sum() for parameter in saved["model"].values()).backward()
    saved["optimizer"].step()
    if groups == ["ab", "c"]:
        with pytest.raises(nw.NodewiseError, match="another group than was saved, and that has another 'lr'"):
            carry(tmp_path, saved, build(groups))
        return
    fresh = carry(tmp_path, saved, build(groups))
    for name in "abc":
        assert same(*(state["optimizer"].state[state["model"][name]] for state in (saved, fresh)))
    assert [group["lr"] for group in fresh["optimizer"].param_groups] == list(map(len, groups))
    assert not said()
    with pytest.raises(nw.NodewiseError, match=r"other parameters.*'model/d'"):
        nw.Checkpoints(tmp_path, build([group.replace("a", "d") for group in groups])).resume()


def test_a_zero_optimizer_carries_on_with_another_number_of_ranks(jobs, tmp_path):
    def train(stop):
        def job(rank):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            nw.init(device="cpu")
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 1))
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
            checkpoints = nw.Checkpoints(tmp_path / str(bool(stop)), {"model": model, "optimizer": optimizer})
            for _ in range(checkpoints.resume(), stop or 4):
                optimizer.zero_grad()
                model(torch.ones(40)).square().sum().backward()
                optimizer.step()
            checkpoints.save(stop or 4)
            return model[0].weight.tolist()

        return job

    assert not jobs.run(train(2), 2)[0].warnings
    assert jobs.values(train(4), 3) == jobs.values(train(None), 1) * 3


def test_whatever_differs_between_ranks_comes_back_or_is_refused_at_the_first_save(jobs, tmp_path):
    class Offset:
        def __init__(self, offset):
            self.offset = offset

        def state_dict(self):
            return {"offset": self.offset}

        def load_state_dict(self, state):
            self.offset = state["offset"]

    def job(rank):
        experts, norm = nn.ParameterList(torch.zeros(5000) for _ in range(9)), nn.BatchNorm1d(2)
        for number in (1, 4, 7):
            experts[number].data[1] = rank + 1
        norm.running_mean += rank
        alike = {"set": set(range(0, 800, 8)[:: 1 - 2 * rank]), "array": np.arange(3)}
        state = {"experts": experts, "norm": norm, "alike": alike, "offset": Offset(rank)}
        state["draws"] = torch.Generator().manual_seed(rank)
        checkpoints = nw.Checkpoints(tmp_path, state)
        with pytest.raises(nw.NodewiseError, match=r"state\['experts'\] are not the same on rank 1"):
            checkpoints.save(1)
        del state["experts"]
        checkpoints.save(2)
        state["draws"].manual_seed(9)
        state["offset"].offset = 9
        checkpoints.resume()
        assert state["draws"].initial_seed() == state["offset"].offset == rank
        norm.register_buffer("queue", torch.zeros(2 + rank))
        with pytest.raises(nw.NodewiseError, match=r"state\['norm'\] has tensors of other names, shapes"):
            checkpoints.save(3)

    assert not jobs.run(job, 2)[0].warnings


@pytest.mark.parametrize("argument", ["state", "per_rank"])
def test_an_item_that_merges_its_ranks_states_gets_them_all_on_any_world_size(jobs, tmp_path, argument):
    class Stream:
        def __init__(self, rank):
            self.state = {"seen": torch.full([2000], rank)}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

        def _merge_states(self, states):
            return {"seen": torch.cat([state["seen"] for state in states])}

        def _saved_with(self, items):
            pass

        def _saving(self, step, is_resumed_step):
            return contextlib.nullcontext()

    def job(rank):
        stream = Stream(rank)
        checkpoints = nw.Checkpoints(tmp_path, **{"state": {}, argument: {"stream": stream}})
        if not checkpoints.resume():
            checkpoints.save(1)
        return stream.state["seen"].unique().tolist()

    assert not jobs.run(job, 3)[0].warnings
    assert jobs.values(job, 2) == [[0, 1, 2]] * 2
