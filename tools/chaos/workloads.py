"""The programs under test. They use only public names, and write down what they see for `checks` to judge.

Each goes on until the file `enough` exists, so that the fault always finds it at work.
"""

import ctypes
import importlib
import itertools
import json
import math
import os
import secrets
import shutil
import socket
import sys
import time
from functools import partial
from pathlib import Path

from plan import ITEMS, MEMORY, NODES, PER_NODE, SAMPLES, plan_of

import nodewise as nw

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
import pretend_device

DEVICE = pretend_device.DEVICE
KEEP = 2
PIECES = 4
RANKS = PER_NODE * len(NODES)
_PRELOADED = nw.broadcast, nw.once, nw.ensure  # a name is imported on first use, which each fork would repeat
BROKEN = "this node is broken"


def note(event, **facts):
    where = {"at": round(time.monotonic(), 3), "host": socket.gethostname(), "pid": os.getpid()}
    attempt = json.loads(os.environ["CHAOS_ATTEMPT"])
    line = json.dumps({"event": event, **where, "attempt": attempt, **facts}) + "\n"
    with open(shared("events"), "ab", buffering=0) as file:
        file.write(line.encode())


def shared(name):
    return Path(os.environ["CHAOS_LAUNCH"], name)


def is_enough():
    return shared("enough").exists()


def misbehave(step):
    """Commit the fault that `faults` has ordered for this rank or its node. `step` counts from the attempt's start.

    It returns True if this step's loss is to be NaN.
    """
    place, host = nw.detect(), socket.gethostname()
    order = shared(f"order-{host}-{place.local_rank}")
    if step < 5:  # the first steps do not count towards a stall
        return False
    if shared(f"broken-{host}").exists():
        raise OSError(BROKEN)
    if order.is_symlink():
        fault = os.readlink(order)
        order.unlink()
        note("obeyed", rank=place.rank, fault=fault)
        if fault == "bad-numbers":
            return True
        if fault == "out-of-memory":
            exhaust_memory()
        if fault == "crash":
            raise ValueError("an ordered crash")
        if fault == "hang" and pretend_device.is_plugged_in():
            DEVICE.hang()  # Its host goes on, and stops on the same line as all others.
            return False
        while True:  # the signal that asks for its stack ends each sleep
            (ctypes.PyDLL(None) if fault == "hold-gil" else time).sleep(500)
    return False


def exhaust_memory():
    held = b"x" * (MEMORY << 20)
    raise AssertionError(f"the job's limit has allowed {len(held)} bytes")


def steps(start=0, left=2):
    """Counts up. After `enough` it gives `left` more, which must work: the fault is over by then."""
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


def join(plan):
    job = nw.init(watchdog=2)
    assert job.backend == (DEVICE.backend if plan.has_gpus else "gloo"), job.backend
    return job


class Training:
    """Replicated, sharded and per-rank state, whose every value follows from the step."""

    def __init__(self, plan, folder):
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        self.rank = join(plan).rank
        self.has_gpus = plan.has_gpus
        self.parts = [torch.zeros(size) for size in (100_000, 20_000, 20_000, 1000)]
        if plan.has_gpus:
            for part in self.parts:
                DEVICE.place(part)
        sharded = DTensor.from_local(self.parts[2], init_device_mesh("cpu", (RANKS,)), [Shard(0)])
        state = {"first": self.parts[0], "second": self.parts[1], "sharded": sharded}
        # Two copies are promised to outlast one lost disk, not a wiped one and a lost one.
        two_disks = plan.workload == "resume" and plan.lost and plan.wiped != plan.victim
        self.checkpoints = nw.Checkpoints(
            folder / "run", state, per_rank={"own": self.parts[3]}, keep=KEEP, copies=3 if two_disks else 2
        )

    def values(self, step):
        return step, -step, step * (self.rank + 1), step * (self.rank + 100)

    def save(self, step):
        assert nw.reduce(step, "sum") == step * RANKS, f"a rank is not at step {step}"
        for part, value in zip(self.parts, self.values(step), strict=True):
            if self.has_gpus:
                DEVICE.launch(partial(part.fill_, value))
            else:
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


def plain_steps(plan, folder):
    if "edit" in plan.twists:
        sys.path.append(str(shared("")))
        note("imported", is_edited=importlib.import_module("edited").IS_EDITED)
    for step in steps():
        misbehave(step)
        if "warning" in plan.twists:
            if nw.should_stop():  # It goes on, so the fault comes between the warning and the last save.
                note("warned")
            elif step % 4 == 0:
                shared("saves").mkdir(exist_ok=True)
                shared(f"saves/{step}").write_text(content(step))
        time.sleep(0.15)
        if nw.detect().rank == 0:
            note("tick")


def train(plan, folder):
    """The model's one weight is the sum of the samples that it has seen, so it shows any that it should not have."""
    import torch
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            yield from torch.randperm(SAMPLES).tolist()

    job = join(plan)
    loader = DataLoader(Stream(), 2) if plan.pick % 2 else DataLoader(range(SAMPLES), 2, shuffle=True)
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    weight = torch.nn.init.zeros_(model.weight)
    model, loader = nw.prepare(model, loader)
    mirror = shared("..").resolve() / "mirror/run" if plan.storage == "local" else None
    state = {"model": model, "loader": loader}
    checkpoints = nw.Checkpoints(folder / "run", state, keep=KEEP, mirror=mirror, mirror_every=1)
    step = start = agreed("resume", 0, checkpoints.resume)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    # A job that begins after `enough` still passes the end of an epoch.
    for step in steps(start + 1, SAMPLES // (2 * job.world_size) + 1 if is_enough() else 2):
        factor = math.nan if misbehave(step - start) else 1
        batch = next(batches)
        note("used", rank=job.rank, step=step, samples=batch.tolist())
        (factor * model(batch.double()[:, None])).sum().backward()
        if plan.has_gpus:
            DEVICE.synchronize()
        weight.data += weight.grad * job.world_size
        weight.grad = None
        if step % 4 == 0:
            checkpoints.save(step)
            note("saved", step=step)
        if job.is_main:
            note("tick")
        time.sleep(0 if is_enough() else 0.15)
    checkpoints.save(step)
    checkpoints.wait()
    note("trained", step=step, weight=round(weight.item()))


def read_inputs(inputs, item):
    return (inputs / "common").read_text() + (inputs / str(item)).read_text()


def obey_greed():
    try:
        shared(f"greed-{socket.gethostname()}").unlink()
    except FileNotFoundError:
        return
    note("obeyed", fault="out-of-memory")
    exhaust_memory()


def task(item, held_from, inputs, may_be_greedy):
    if shared(f"broken-{socket.gethostname()}").exists():
        note("failed", item=item)
        raise OSError(BROKEN)
    token = secrets.token_hex(8)
    read = read_inputs(Path(inputs), item) if inputs else None
    note("tick", item=item, token=token, job=os.environ.get("SLURM_JOB_ID"), read=read)
    time.sleep(0.005 * (item % 8))
    while item >= held_from and not is_enough():
        if may_be_greedy:
            obey_greed()
        time.sleep(0.05)
    return item, token, bytes(1500)  # large enough that a full disk soon refuses one


def map_items(plan, folder):
    options = {"resume": folder / "run", "progress": False, "ignore": ["CHAOS_*"]}
    if plan.launcher == "slurm":
        limit = {"mem": f"{MEMORY}M"} if plan.kills_a_task else {}
        options |= {
            "engine": nw.Slurm(time=60, exclusive=True, jobs=2, **limit),
            "workers_per_node": PER_NODE,
            "grace": 1,
        }
    # A job that is left alone may be slow to meet its fault, so all its workers wait for that in a task.
    held_from = plan.ticks if plan.is_left_alone else ITEMS - 3
    inputs = str(folder / "inputs") if "edit-inputs" in plan.twists else None
    work = partial(task, held_from=held_from, inputs=inputs, may_be_greedy=plan.kills_a_task), range(ITEMS)
    results = nw.start(*work, **options).result() if plan.fault == "kill-driver" else nw.map(*work, **options)
    note("results", results=[result[:2] for result in results])


WORKLOADS = {
    "once": once,
    "save": save,
    "resume": resume,
    "train": train,
    "steps": plain_steps,
    "map": map_items,
}


def main():
    plan, rank = plan_of(int(os.environ["CHAOS_SEED"])), nw.detect().rank
    attempt = [int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "NODEWISE_RUN_RESTARTS")]
    os.environ["CHAOS_ATTEMPT"] = json.dumps(attempt)  # a map's workers do not get the launcher's variables
    note("began", rank=rank, parent=os.getppid())
    try:
        WORKLOADS[plan.workload](plan, Path(os.environ["LOCAL_DIR"]))
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        note("raised", rank=rank, kinds=kinds, text=str(error)[:600], blamed=getattr(error, "host", None))
        raise
    note("finished", rank=rank)
