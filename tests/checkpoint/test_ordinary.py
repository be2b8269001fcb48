"""The checks refuse none of the things that ordinary scripts do, and such a script resumes exactly."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset

import nodewise as nw

ROWS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + 0.1 * torch.randn(4)


def train(folder, rank, stop):
    """A GAN with accumulation, mixed precision, BatchNorm, two averages, a teacher and an evaluation."""
    torch.manual_seed(0)
    teacher = nn.Linear(4, 4).requires_grad_(False)
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
    average, shadow = AveragedModel(plain, use_buffers=True), copy.deepcopy(plain.state_dict())
    model, critic = nw.prepare(plain, nn.Linear(4, 1))
    loader, held_out = nw.prepare(DataLoader(Augmented(), 2, shuffle=True), DataLoader(ROWS[:7], 2))
    torch.manual_seed(1 + rank)
    first, second = (torch.optim.Adam(each.parameters()) for each in (model, critic))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    notes = {"loss": 0.0, "total": torch.zeros(()), "best": float("inf")}
    state = {"model": model, "critic": critic, "first": first, "second": second, "teacher": teacher}
    state |= {"average": average, "shadow": shadow, "loader": loader, "notes": notes}
    checkpoints = nw.Checkpoints(folder, state)
    for step, real in zip(range(checkpoints.resume() + 1, stop + 1), loader, strict=False):
        with torch.autocast("cpu"):
            fake = model(torch.randn(2, 4))
        second.zero_grad()
        scaler.scale(critic(torch.cat([real, -fake.detach()])).mean()).backward()
        scaler.step(second)
        loss = critic(fake.float()).mean() + (fake - teacher(real)).square().mean()
        scaler.scale(loss).backward()
        notes["loss"] += loss.item()
        notes["total"] += loss.detach()
        if step % 2 == 0:
            scaler.step(first)
            first.zero_grad()
            average.update_parameters(plain)
            for key, value in plain.state_dict().items():
                shadow[key].copy_(0.9 * shadow[key] + 0.1 * value)
        scaler.update()
        with torch.no_grad():
            notes["best"] = min(notes["best"], sum(teacher(batch).sum().item() for batch in held_out))
        checkpoints.save(step)
    checkpoints.wait()
    weights = [*model.parameters(), *critic.parameters(), *average.parameters(), shadow["0.weight"]]
    return [weight.tolist() for weight in weights], notes["loss"], notes["total"].item(), scaler.get_scale()


@pytest.mark.slow
def test_a_script_with_every_common_trick_resumes_exactly(jobs, tmp_path):
    def job(rank):
        nw.init(device="cpu")
        train(tmp_path / "broken", rank, 3)
        assert train(tmp_path / "broken", rank, 6) == train(tmp_path / "whole", rank, 6)

    assert [outcome.warnings for outcome in jobs.run(job, 2)] == [[], []]
