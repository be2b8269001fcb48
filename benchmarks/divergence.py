"""Seeded injections of a NaN or an overflow, and what the checks cost a step that goes well.

Each try builds everything afresh in this process, as a restart would. The number of injections may be given.
"""

import logging
import math
import random
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
from torch import nn

import nodewise as nw
from nodewise._checkpoint.state import gradients

STEPS = 20
GLITCHES = "loss", "gradient", "weight", "moment"


def one_try(folder, *, glitch=None, poisoned=None, dropped=None):
    torch.manual_seed(0)
    data = torch.randn(STEPS, 8)
    if poisoned:
        data[poisoned[0]] = poisoned[1]
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
    loader = nw.prepare(torch.utils.data.DataLoader(data))
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoints = nw.Checkpoints(folder, state, keep=1, skip_bad=1)
    start = step = checkpoints.resume()
    for number, batch in enumerate(loader):
        if number == dropped:
            continue
        place, value = glitch[1:] if glitch and glitch[0] == step else (None, None)
        optimizer.zero_grad()
        (model(batch).square().mean() * (value if place == "loss" else 1)).backward()
        weight = model[2].weight
        if place in GLITCHES[1:]:
            targets = {
                "gradient": weight.grad,
                "weight": weight.data,
                "moment": optimizer.state[weight]["exp_avg"],
            }
            targets[place][0, 0] = value
        optimizer.step()
        step += 1
        if step % 5 == 0:
            checkpoints.save(step)
    checkpoints.save(step)
    checkpoints.wait()
    return start, [weight.tolist() for weight in model.parameters()]


def inject(folder, seed, unbroken):
    """Whether the run kept its last good checkpoint, and whether it ended right."""
    draw = random.Random(seed)
    step = draw.randrange(1, STEPS)
    value = draw.choice([math.nan, math.inf, -math.inf])
    if seed % 4:
        tries = [{"glitch": (step, draw.choice(GLITCHES), value)}]
        last = {}
        wanted = unbroken
    else:
        last = {"poisoned": (step, draw.choice([value, 3e38]))}
        tries = [last, last]
        _, wanted = one_try(folder / "without", dropped=step)
    for options in tries:
        try:
            one_try(folder / "run", **options)
        except nw.Diverged:
            continue
        return False, False
    start, weights = one_try(folder / "run", **last)
    return start == step // 5 * 5, weights == wanted


def cost_of_a_step(tensors=300):
    """Outside a second try, all that a step pays for is the note of which gradients it has used."""
    parameters = [nn.Parameter(torch.ones(1)) for _ in range(tensors)]
    for parameter in parameters:
        parameter.grad = torch.ones(1)
    optimizer = torch.optim.SGD(parameters)
    timer = timeit.Timer(lambda: gradients._after_step(optimizer), timer=time.thread_time)
    return min(timer.repeat(number=200, repeat=5)) / 200


def main(count=100):
    logging.getLogger("nodewise").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, unbroken = one_try(folder / "unbroken")
        outcomes = [inject(folder / str(seed), seed, unbroken) for seed in range(count)]
    kept, right = map(sum, zip(*outcomes, strict=True))
    print(f"{count} injections: {kept} kept their last good checkpoint, and {right} ended bit for bit right")
    cost = cost_of_a_step()
    print(f"the checks, with 300 tensors: {cost * 1e6:.0f} us a step, {cost / 0.010:.2%} of a 10 ms step")
    return kept == right == count


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
