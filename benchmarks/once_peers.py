"""An empty `once` beside SpeechBrain's, Accelerate's and Fabric's equivalents: 2 nodes x 2 ranks, one torch group.

Run it in the drop-ins' environment: make .venv-compat/ready && .venv-compat/bin/python benchmarks/once_peers.py
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import nodewise as nw

if nw.detect().launcher == "single":
    step = ["srun", "-N2", "--ntasks-per-node=2", sys.executable, __file__]
    sys.exit(subprocess.call([Path(__file__).parent.parent / "tools/minicluster", "-n2", *step]))

sys.path.append(str(Path(__file__).parent.parent / "tests/compat"))

import originals
from accelerate import PartialState
from lightning_fabric import Fabric

from nodewise.compat import speechbrain as drop_in

job = nw.init()
speechbrain, accelerate = originals.speechbrain(), PartialState(cpu=True)
fabric = Fabric(accelerator="cpu", devices=job.local_world_size, num_nodes=job.num_nodes)
fabric.launch()
assert fabric.world_size == accelerate.num_processes == job.world_size == 4


def nothing():
    pass


def enter(block):
    with block():
        pass


def ms_per_call(call, count):
    nw.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1000 * (time.perf_counter() - start) / count


CALLS = {
    "nw.once": (nw.once(nothing), 200),
    "our drop-in run_on_main": (lambda: drop_in.run_on_main(nothing), 200),
    "SpeechBrain run_on_main": (lambda: speechbrain.run_on_main(nothing), 100),
    "Accelerate main_process_first (no result)": (lambda: enter(accelerate.main_process_first), 200),
    "Fabric rank_zero_first (no result)": (lambda: enter(fabric.rank_zero_first), 10),
}
turns = [[ms_per_call(*each) for each in CALLS.values()] for _ in range(7)]
if job.is_main:
    ours = statistics.median(turn[0] for turn in turns)
    for name, times in zip(CALLS, zip(*turns, strict=True), strict=True):
        ms = statistics.median(times)
        print(f"{name}: {ms:.2f} ms ({min(times):.2f} to {max(times):.2f}), {ms / ours:.2f}x nw.once")
