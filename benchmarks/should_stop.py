"""What a call of `should_stop` costs, beside a gloo all-reduce of a flag: 2 nodes x 2 ranks."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import nodewise as nw

if nw.detect().launcher == "single":
    cluster = Path(__file__).parent.parent / "tools/minicluster"
    sys.exit(subprocess.call([cluster, "-n2", "srun", "-N2", "-n4", sys.executable, __file__]))

import torch

job = nw.init()
flag = torch.zeros(1)


def by_hand():
    torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX)
    return bool(flag)


def cost(call, step, count):
    """The slowest rank's mean milliseconds inside `call`, in a loop whose steps take `step` seconds."""
    spent = 0.0
    for number in range(-min(count, 20), count):  # the first calls let should_stop find its stride
        if step:
            time.sleep(step)
            nw.barrier()  # as DDP lines the ranks up at each step
        start = time.perf_counter()
        call()
        spent += (time.perf_counter() - start) * (number >= 0)
    return nw.reduce(1000 * spent / count, "max")


for step, count in (0, 1000), (0.005, 160), (0.11, 15):
    turns = [(cost(nw.should_stop, step, count), cost(by_hand, step, count)) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    if job.is_main:
        print(
            f"steps of {1000 * step:g} ms: should_stop {ours:.3f} ms a call, "
            f"{ours / theirs:.2f}x an all-reduce of a flag ({theirs:.2f} ms)"
        )
