"""Made `checkpoints/`, `mirror/` and job 1 at that commit, on two ranks. Its first attempt crashes."""

import os
import sys

import torch

import nodewise as nw

job = nw.init()
torch.manual_seed(0)
data = torch.arange(48.0).reshape(24, 2) / 48
loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
model, loader = nw.prepare(torch.nn.Linear(2, 2), loader)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
seen = {"samples": []}
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
checkpoints = nw.Checkpoints(
    "checkpoints", state, per_rank={"seen": seen}, mirror="mirror", best=("loss", "min")
)
start = step = checkpoints.resume()
for batch in loader:
    optimizer.zero_grad()
    loss = (model(batch) - batch + torch.rand(()) / 100).square().mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    seen["samples"] += (batch[:, 0] * 24).round().int().tolist()
    step += 1
    if step in (2, 4):
        checkpoints.save(step, metrics={"loss": loss.item()})
        checkpoints.wait()
    if step == 3 and start == 0 and job.rank == 1 and "crash" in sys.argv:
        raise ValueError("the first attempt fails")
weights = [round(value, 5) for value in model.module.weight.flatten().tolist()]
os.write(1, f"from {start}: {seen['samples']} {weights}\n".encode())
