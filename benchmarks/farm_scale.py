"""What each node and each task costs the caller and Dask's scheduler, on test clusters of 4 and 16 nodes. Needs root.

Tasks sleep, so that two real cores can stand in for many. Costs are CPU time, which the sharing barely changes.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import nodewise as nw

HERE = Path(__file__).resolve()
CPUS = 2


def spent():
    """The CPU seconds of this process and of the scheduler so far, and the scheduler's memory."""
    me = psutil.Process()
    (scheduler,) = [child for child in me.children() if "scheduler()" in " ".join(child.cmdline())]
    return time.time(), sum(me.cpu_times()[:2]), sum(scheduler.cpu_times()[:2]), scheduler.memory_info().rss


def measure(nodes):
    cores, called = nodes * CPUS, time.time()
    # Each phase has the seconds of a task and the number of tasks. The first lets every node start.
    phases = {
        "start": (0.5, 16 * cores),
        "2 s tasks": (2, 3 * cores),
        "0.2 s tasks": (0.2, 30 * cores),
        "no-ops": (0, 200_000),
    }

    def task(seconds):
        start = time.time()
        if seconds:
            time.sleep(seconds)
        return start

    # The last item keeps the cluster up for the last reading.
    items = [seconds for seconds, count in phases.values() for _ in range(count)] + [1]
    results = nw.imap(task, items, resume=f"run{nodes}", progress=False)
    before = None
    for name, (seconds, count) in phases.items():
        starts = [next(results) for _ in range(count)]
        now = spent()
        if before is None:
            print(
                f"{nodes} nodes: first task after {min(starts) - called:.1f} s; scheduler {now[3] / 2**20:.0f} MiB"
            )
        else:
            wall, caller, scheduler = (now[part] - before[part] for part in range(3))
            if seconds:
                busy = seconds * count / cores / (max(starts) - min(starts) + seconds)
                costs = f"{caller / wall / nodes:.2%} of a core in the caller, {scheduler / wall / nodes:.2%}"
                print(f"  {name}: {busy:.0%} busy; each node costs {costs} in the scheduler", flush=True)
            else:
                costs = f"{1e6 * caller / count:.1f} us in the caller, {1e6 * scheduler / count:.1f} us"
                print(
                    f"  {name}: {count / wall:,.0f} a second; each costs {costs} in the scheduler", flush=True
                )
        before = now
    list(results)


if sys.argv[1:]:
    measure(int(sys.argv[1]))
else:
    for nodes in 4, 16:
        with tempfile.TemporaryDirectory() as folder:
            cluster = [HERE.parent.parent / "tools/minicluster", f"-n{nodes}", f"-c{CPUS}"]
            job = ["salloc", "-Q", f"-N{nodes}", "--exclusive", sys.executable, HERE, str(nodes)]
            subprocess.run([*cluster, *job], cwd=folder, check=True)
