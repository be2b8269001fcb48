"""Saving and resuming a model with Adam from one process, beside torch.save and torch's async_save.

Sizes in MiB may be given as arguments. The files go under TMPDIR.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import nodewise as nw
from nodewise._checkpoint.storage import freeing


def build(mebibytes):
    """Square layers whose weights and two moments come to about that size."""
    layers = 21 if mebibytes <= 256 else 53
    width = round((mebibytes * 2**20 / 12 / layers) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    moments = [tensor for each in state["optimizer"].state.values() for tensor in each.values()]
    return [*state["model"].state_dict().values(), *moments]


def timed(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def measure(mebibytes, folder):
    state = build(mebibytes)
    tensors = tensors_of(state)
    twins = [tensor.clone() for tensor in tensors]
    ours = nw.Checkpoints(folder / "ours", state, keep=1)

    def copy():
        for twin, tensor in zip(twins, tensors, strict=True):
            twin.copy_(tensor)

    def torch_save():
        with open(folder / "torch.pt", "wb") as file:
            torch.save({name: item.state_dict() for name, item in state.items()}, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load():
        for name, saved in torch.load(folder / "torch.pt").items():
            state[name].load_state_dict(saved)

    def copy_and_stall(checkpoints, step):
        copying, stall = timed(copy)[0], timed(lambda: checkpoints.save(step))[0]
        return copying, stall, stall + timed(checkpoints.wait)[0]

    rounds = []
    for _ in range(6 if mebibytes <= 256 else 2):
        # Each begins with nothing to remove.
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()
        times = dict(
            zip(("one memory copy", "save: stall", "save: committed"), copy_and_stall(ours, 1), strict=True)
        )
        times["save: committed and pruned"] = copy_and_stall(ours, 2)[2]
        freeing.wait()  # It would slow torch.save down.
        os.sync()
        times["torch.save and fsync"], _ = timed(torch_save)
        if mebibytes <= 256:
            times["async_save: stall"], future = timed(
                lambda: dcp.async_save(state, checkpoint_id=folder / "dcp")
            )
            times["async_save: ended"] = times["async_save: stall"] + timed(future.result)[0]
        for name, load in ("torch.load", torch_load), ("resume, with checksums", ours.resume):
            forget_cache(folder)
            times[name], _ = timed(load)
        rounds.append(times)

    warm = {name: statistics.median(times[name] for times in rounds[1:]) for name in rounds[0]}
    warm["save: first stall"] = rounds[0]["save: stall"]  # That one gets its buffer from the kernel.
    del ours
    mirrored = nw.Checkpoints(folder / "near", state, keep=1, mirror=folder / "far")
    stalls = [copy_and_stall(mirrored, step)[1] for step in range(6 if mebibytes <= 256 else 2)]
    warm["save: stall, with a mirror"] = statistics.median(stalls[1:])
    size = sum(tensor.nbytes for tensor in tensors) / 2**20
    print(f"{size:,.0f} MiB in {len(tensors)} tensors, median of {len(rounds) - 1} warm rounds")
    for name, seconds in warm.items():
        base = "one memory copy" if "stall" in name or "copy" in name else "torch.save and fsync"
        base = "torch.load" if "load" in name or "resume" in name else base
        print(f"  {name:28}{seconds * 1000:8.0f} ms  {seconds / warm[base]:5.2f} x {base}", flush=True)


def forget_cache(folder):
    """So that a load starts from the disk."""
    for path in folder.rglob("*.*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    for mebibytes in map(int, sys.argv[1:] or [256, 2560]):
        with tempfile.TemporaryDirectory() as folder:
            measure(mebibytes, Path(folder))
