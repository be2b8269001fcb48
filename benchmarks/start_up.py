"""Eight ranks, from the command to the end of their first all-reduce: nodewise run beside torchrun."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import time, torch, torch.distributed as dist
{start}
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 0:
    print(time.time())
dist.destroy_process_group()
"""
OURS = "import nodewise; nodewise.init()"
CASES = {
    "torchrun": ("torch.distributed.run --nproc-per-node 8", "dist.init_process_group('gloo')"),
    "nodewise run": ("nodewise run -n 8", OURS),
    "nodewise run --preload torch": ("nodewise run -n 8 --preload torch", OURS),
}


def seconds(command, start):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(SCRIPT.format(start=start))
        began = time.time()
        out = subprocess.check_output(
            [sys.executable, "-m", *command.split(), script], stderr=subprocess.DEVNULL
        )
    return float(out.split()[-1]) - began


turns = [[seconds(*case) for case in CASES.values()] for _ in range(3)]
medians = list(map(statistics.median, zip(*turns, strict=True)))
for name, median in zip(CASES, medians, strict=True):
    print(f"{name}: {median:.1f} s, {median / medians[0]:.2f}x torchrun")
