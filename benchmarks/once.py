"""An empty `once` beside gloo's object broadcast and barrier, and memory over 10,000 calls: 2 nodes x 2 ranks."""

import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

import nodewise as nw

if nw.detect().launcher == "single":
    cluster = Path(__file__).parent.parent / "tools/minicluster"
    sys.exit(
        subprocess.call([cluster, "-n2", "srun", "-N2", "--ntasks-per-node=2", sys.executable, __file__])
    )

import psutil
import torch.distributed as dist


def gloo():
    dist.broadcast_object_list([None])
    dist.barrier()


def ms_per_call(call, count):
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1000 * (time.perf_counter() - start) / count


def footprint():
    gc.collect()
    return psutil.Process().memory_info().rss // 1024, len(gc.get_objects()), psutil.Process().num_fds()


job = nw.init()
once = nw.once(lambda: None)
turns = [(ms_per_call(once, 200), ms_per_call(gloo, 200)) for _ in range(7)]
ours, theirs = map(statistics.median, zip(*turns, strict=True))
footprint()  # counting takes memory itself
before = footprint()
ms_per_call(once, 10_000)
after = footprint()
nw.barrier()
if job.is_main:
    print(f"empty once: {ours:.2f} ms, {ours / theirs:.2f}x gloo's broadcast and barrier ({theirs:.2f} ms)")
    growth = [new - old for old, new in zip(before, after, strict=True)]
    print(
        "10,000 more calls, on the rank that coordinates: {:+} KiB, {:+} objects, {:+} open files".format(
            *growth
        )
    )
