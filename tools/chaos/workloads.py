"""The programs under test. They use only public names, and write down what they see for `checks` to judge.

Each goes on until the file `enough` exists, so that the fault always finds it at work.
"""

import itertools
import json
import os
import secrets
import shutil
import socket
import sys
import time
from functools import partial
from pathlib import Path

from plan import ITEMS, RANKS, plan_of

import nodewise as nw

KEEP = 2
PIECES = 4


def note(event, **facts):
    where = {"at": round(time.monotonic(), 3), "host": socket.gethostname(), "pid": os.getpid()}
    line = json.dumps({"event": event, **where, **facts}) + "\n"
    with open(Path(os.environ["CHAOS_LAUNCH"], "events"), "ab", buffering=0) as file:
        file.write(line.encode())


def is_enough():
    return Path(os.environ["CHAOS_LAUNCH"], "enough").exists()


def steps(start=0):
    """Counts up. After `enough` it gives two more, which must work: the fault is over by then."""
    left = 2
    for step in itertools.count(start):
        if nw.broadcast(is_enough()):
            if not left:
                return
            left -= 1
        yield step


def agreed(what, step, action):
    """Run something that must end the same way on every rank. A full disk is survived."""
    try:
        outcome = action()
    except OSError as error:
        if "No space" not in str(error):
            raise
        outcome = "full"
    note("agreed", rank=nw.detect().rank, what=what, step=step, outcome=outcome)
    return outcome


def content(step):
    return f"{step:7}\n" * 4096


def build(step, tmp):
    note("built", step=step)
    tmp.mkdir()
    for piece in range(PIECES):
        (tmp / str(piece)).write_text(content(step))
        time.sleep(0.01)


def once(plan, folder):
    rank = nw.detect().rank
    by_node = [other - other % 2 for other in range(RANKS)]
    groups = {"job": [0] * RANKS, "node": by_node}
    groups[nw.filesystem(folder)] = by_node if plan.storage == "local" else [0] * RANKS

    def lead(step):
        time.sleep(0.01)
        (folder / f"once-{step}-{rank}").write_text(content(step))
        return step, rank

    def call(per, step):
        result = nw.once(lead, per=per)(step)
        assert result == (step, groups[per][rank]), f"once(per={per}) gave {result} at step {step}"

    for step in steps():
        for per in groups:
            agreed("once", step, partial(call, per, step))
        ensure(folder, step)
        if rank == 0:
            note("tick")
    # Whatever an earlier launch was building must be whole or absent.
    for step in range(int(os.environ["CHAOS_REACHED"]) + 2):
        ensure(folder, step)


def ensure(folder, step):
    try:
        path = nw.ensure(folder / f"built-{step}", partial(build, step))
    except (OSError, nw.NodewiseError) as error:
        if "No space" not in str(error):
            raise
        note("refused", step=step)
    else:
        whole = [(path / str(piece)).read_text() == content(step) for piece in range(PIECES)]
        assert all(whole), f"{path} is not whole"


class Training:
    """Replicated, sharded and per-rank state, whose every value follows from the step."""

    def __init__(self, plan, folder):
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        self.rank = nw.init(watchdog=2).rank
        self.parts = [torch.zeros(size) for size in (100_000, 20_000, 20_000, 1000)]
        sharded = DTensor.from_local(self.parts[2], init_device_mesh("cpu", (RANKS,)), [Shard(0)])
        state = {"first": self.parts[0], "second": self.parts[1], "sharded": sharded}
        # Two copies are promised to outlast one lost disk, not a wiped one and a lost one.
        two_disks = plan.workload == "resume" and plan.loses_node and plan.wiped != plan.victim
        self.checkpoints = nw.Checkpoints(
            folder / "run", state, per_rank={"own": self.parts[3]}, keep=KEEP, copies=3 if two_disks else 2
        )

    def values(self, step):
        return step, -step, step * (self.rank + 1), step * (self.rank + 100)

    def save(self, step):
        assert nw.reduce(step, "sum") == step * RANKS, f"a rank is not at step {step}"
        for part, value in zip(self.parts, self.values(step), strict=True):
            part.fill_(value)
        note("saving", step=step)
        self.checkpoints.save(step)
        self.parts[0].fill_(0.5)  # training goes on while the save does
        nw.reduce(1, "sum")
        self.checkpoints.wait()
        return "committed"

    def resume(self):
        for part in self.parts:
            part.zero_()
        step = self.checkpoints.resume()
        for part, value in zip(self.parts, self.values(step), strict=True):
            assert (part == value).all(), f"step {step} came back with {part.unique()}, not {value}"
        return step


def save(plan, folder):
    training = Training(plan, folder)
    for step in steps(agreed("resume", 0, training.resume) + 1):
        if training.rank == 0:
            note("tick")
        agreed("save", step, partial(training.save, step))


def resume(plan, folder):
    training = Training(plan, folder)
    start = agreed("resume", 0, training.resume)
    for step in start + 1, start + 2:
        agreed("save", step, partial(training.save, step))

    def wipe():
        if plan.storage == "local" and socket.gethostname() == plan.wiped:
            shutil.rmtree(folder / "run", ignore_errors=True)

    for turn in steps(1):
        nw.once(wipe, per="node")()
        if training.rank == 0:
            note("tick")
        while agreed("resume", turn, training.resume) == "full":  # never a second wipe before it is mended
            time.sleep(0.1)


def task(item):
    token = secrets.token_hex(8)
    note("tick", item=item, token=token)
    time.sleep(0.005 * (item % 8))
    while item >= ITEMS - 3 and not is_enough():
        time.sleep(0.05)
    return item, token, bytes(1500)  # large enough that a full disk soon refuses one


def map_items(plan, folder):
    results = nw.map(task, range(ITEMS), resume=folder / "run", progress=False)
    note("results", results=[result[:2] for result in results])


def main():
    plan, rank = plan_of(int(os.environ["CHAOS_SEED"])), nw.detect().rank
    workload = {"once": once, "save": save, "resume": resume, "map": map_items}[plan.workload]
    note("began", rank=rank)
    try:
        workload(plan, Path(os.environ["LOCAL_DIR"]))
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        note("raised", rank=rank, kinds=kinds, text=str(error)[:600], blamed=getattr(error, "host", None))
        raise
    note("finished", rank=rank)


if __name__ == "__main__":
    sys.exit(main())
