"""Tasks of different sizes, on a test cluster with real memory limits. Needs root.

sizes.py memory [TASKS]   One task in a hundred needs eight times the memory. Compares the memory that the jobs held
                          when nobody said which with what they held when `mem_per_task` did.
sizes.py mixed [TASKS]    Sleeping tasks of 1 to 8 CPUs on three nodes of 16: the share of the cores that were busy.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nodewise as nw
from nodewise._schedulers.slurm.sbatch_options import parse_time

HERE = Path(__file__).resolve()
SHARE = 100  # A usual task has this many MiB.
NODES, CPUS = 3, 16


def is_large(item):
    return item % 100 == 50


def hold_memory(item):
    held = b"x" * ((7 * SHARE if is_large(item) else 1) << 20)
    time.sleep(0.3)
    return len(held)


def held_by_all_jobs():
    """In MiB times seconds, by Slurm's own count."""
    while subprocess.check_output(["squeue", "-h"]):
        time.sleep(0.1)
    rows = subprocess.check_output(["squeue", "-hr", "-tall", "-o%m %M"], text=True).splitlines()
    return sum(int(memory.rstrip("M")) * parse_time(used) for memory, used in map(str.split, rows)), len(rows)


def memory(count=1000):
    jobs = nw.Slurm(cpus_per_task=4, mem=f"{5 * SHARE}M", jobs=4, snapshot=False)
    told = {"mem_per_task": lambda item: f"{(10 if is_large(item) else 1) * SHARE}M"}
    totals = [(0, 0)]
    for options in told, {}:
        assert len(nw.map(hold_memory, range(count), engine=jobs, progress=False, **options)) == count
        totals.append(held_by_all_jobs())
    (with_sizes, first_jobs), (both, all_jobs) = totals[1:]
    print(f"told: {with_sizes / 1024:.1f} GiB-seconds in {first_jobs} jobs")
    print(f"not told: {(both - with_sizes) / 1024:.1f} GiB-seconds in {all_jobs - first_jobs} jobs, ", end="")
    print(f"{(both - with_sizes) / with_sizes:.2f}x")


def sleep(item):
    _, seconds = item
    time.sleep(seconds)


def mixed(count=800):
    draw = random.Random(0)
    items = [(draw.choice([1, 1, 1, 2, 4, 8]), draw.uniform(0.5, 1.5)) for _ in range(count)]
    nw.map(sleep, items, cpus_per_task=lambda item: item[0], resume="run", progress=False)
    subprocess.run([sys.executable, "-m", "nodewise", "status", "run"], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["inside"]:
        {"memory": memory, "mixed": mixed}[sys.argv[2]](*map(int, sys.argv[3:]))
        sys.exit()
    cluster = [HERE.parent.parent / "tools/minicluster", f"-n{NODES}", f"-c{CPUS}"]
    before = {"memory": ["-m"], "mixed": ["salloc", "-Q", f"-N{NODES}", "--exclusive"]}
    for name in sys.argv[1:2] or before:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, HERE, "inside", name, *sys.argv[2:]]
            subprocess.run([*cluster, *before[name], *command], cwd=folder, check=True)
