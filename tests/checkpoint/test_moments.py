"""Going back to a checkpoint reads into the tensors that an optimizer already has, wherever that is safe."""

import copy

import pytest
import torch
from checkpoint.toys import same
from torch import nn

import nodewise as nw


class Picky:
    refuses = False

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        if self.refuses:
            self.refuses = False
            raise ValueError("not this one")


class Run:
    """It has saved its first step, and has made a second."""

    def __init__(self, folder, kind=torch.optim.Adam, **more):
        self.model = nn.Linear(3, 2)
        self.optimizer = kind(self.model.parameters())
        self.checkpoints = nw.Checkpoints(folder, {"model": self.model, "optimizer": self.optimizer, **more})
        self.step()
        self.checkpoints.save(1)
        self.checkpoints.wait()
        self.saved = self.state()
        self.step()

    def step(self):
        self.model(torch.randn(4, 3)).square().sum().backward()
        self.optimizer.step()

    def state(self):
        return copy.deepcopy(self.optimizer.state_dict())

    def moment(self, key="exp_avg"):
        return self.optimizer.state[self.model.weight][key]


@pytest.mark.parametrize(
    ("kind", "key"), [(torch.optim.AdamW, "exp_avg"), (torch.optim.Adagrad, "sum"), (torch.optim.ASGD, "ax")]
)
def test_the_moments_stay_where_they_are(tmp_path, kind, key):
    run = Run(tmp_path, kind)
    before = run.moment(key)
    run.checkpoints.resume()
    assert run.moment(key) is before and same(run.state(), run.saved)


def test_a_resume_that_is_refused_leaves_them_as_they_were(tmp_path):
    picky = Picky()
    run = Run(tmp_path, picky=picky)
    before = run.state()
    picky.refuses = True
    with pytest.raises(ValueError, match="not this one"):
        run.checkpoints.resume()
    assert same(run.state(), before)


def test_a_hook_sees_the_saved_values(tmp_path):
    run = Run(tmp_path)
    seen = []
    run.optimizer.register_load_state_dict_pre_hook(
        lambda _, state: seen.append(copy.deepcopy(state["state"]))
    )
    run.checkpoints.resume()
    assert same(seen, [run.saved["state"]])


def test_a_moment_that_another_item_has_come_to_share_is_separate_again(tmp_path):
    notes = {"best": torch.ones(2, 3)}
    run = Run(tmp_path, notes=notes)
    notes["best"] = run.moment()
    run.checkpoints.resume()
    assert same(run.state(), run.saved) and torch.equal(notes["best"], torch.ones(2, 3))
