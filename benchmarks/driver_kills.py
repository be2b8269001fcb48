"""Kills a detached map's driver at seeded moments, while two worker jobs run tasks of 5 s. Needs root.

Counts the tasks that were lost or ran twice, and the workers' busy share by the tasks' own clocks. `--kills 100`
gives the full figure, in about four minutes.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import nodewise as nw
from nodewise._tasks.journal import records

HERE = Path(__file__).resolve()
JOBS, CPUS, SECONDS = 2, 4, 5.0
LONGEST_PAUSE = 4.0


def task(number):
    with open("starts.log", "a") as file:
        file.write(f"{number} {time.time()}\n")
    time.sleep(SECONDS)
    return -number


def measure(kills, seed):
    draw = random.Random(seed)
    pauses = [draw.uniform(0, LONGEST_PAUSE) for _ in range(kills)]
    tasks = JOBS * CPUS * (int(sum(pauses) / SECONDS) + 3)
    run = nw.start(task, range(tasks), resume="r", engine=nw.Slurm(time=60, cpus_per_task=CPUS, jobs=JOBS))
    Path("starts.log").touch()
    while len(Path("starts.log").read_text().splitlines()) < JOBS * CPUS:
        time.sleep(0.1)

    # The driver is the only child of its job's first process.
    owner = records.glance(Path("r/run-0001.journal"))[0]["owner"]
    on_its_node = ["node", "run", owner["node"], "bash", "-c"]
    parent = int(subprocess.check_output([*on_its_node, f"ps -o ppid= -p {owner['pid']}"]))
    killed = 0
    for pause in pauses:
        time.sleep(pause)
        killed += not subprocess.run(
            [*on_its_node, f"kill -KILL $(pgrep -P {parent})"], check=False
        ).returncode

    results = run.result(600)
    starts = [line.split() for line in Path("starts.log").read_text().splitlines()]
    tries = Counter(number for number, _ in starts)
    lost = sum(result != -number for number, result in enumerate(results)) + tasks - len(results)
    times = [float(at) for _, at in starts]
    busy = tasks * SECONDS / (JOBS * CPUS * (max(times) + SECONDS - min(times)))
    print(
        f"{killed} kills, {tasks} tasks: {lost} lost, {tries.total() - tasks} repeated, workers {busy:.1%} busy"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "CLUSTER_DIR" in os.environ:
        measure(arguments.kills, arguments.seed)
    else:
        with tempfile.TemporaryDirectory() as folder:
            command = [HERE.parent.parent / "tools/minicluster", sys.executable, HERE, *sys.argv[1:]]
            subprocess.run(
                command, cwd=folder, env=os.environ | {"NODEWISE_HOME": f"{folder}/home"}, check=True
            )
