"""Tasks of 0.2 s on a test cluster of 3 nodes x 4 CPUs: `nw.map` beside submitit and datatrove. Needs root."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nodewise as nw

HERE = Path(__file__).resolve()
CORES, FEW, MANY = 12, 48, 480


def task(_):
    start = time.time()
    time.sleep(0.2)
    return start, time.time()


def measure(how):
    called = time.time()
    spans = nw.map(task, range(MANY), resume=f"run-{how}", progress=False)
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    busy = sum(end - start for start, end in spans) / (CORES * (last - first))
    if nw.is_main():
        print(f"nw.map under {how}: started in {first - called:.1f} s, then {busy:.0%} busy", flush=True)


def launch(launcher, *arguments):
    subprocess.run([launcher, "-Q", "-N3", "--exclusive", sys.executable, HERE, *arguments], check=True)


def submitit(per_job):
    import submitit

    executor = submitit.AutoExecutor(f"submitit-{per_job}", cluster="slurm")
    jobs = executor.map_array(
        lambda items: [task(item) for item in items], [range(per_job)] * (FEW // per_job)
    )
    while not all(job.paths.result_pickle.exists() for job in jobs):  # its own wait polls once a second
        time.sleep(0.05)


def datatrove(per_job):
    from datatrove.executor import SlurmPipelineExecutor

    def step(data, rank, world_size):
        import time

        time.sleep(0.2)

    folder = Path(f"datatrove-{per_job}").resolve()
    options = {"logging_dir": str(folder), "tasks_per_job": per_job, "qos": None, "env_command": "true"}
    SlurmPipelineExecutor([step], FEW, "5:00", "main", **options).run()
    while len(list(folder.glob("completions/*"))) < FEW:
        time.sleep(0.05)


def timed(action, *arguments):
    while subprocess.check_output(["squeue", "-h"]):
        time.sleep(0.1)
    start = time.time()
    action(*arguments)
    return time.time() - start


def compare():
    for launcher in "salloc", "srun":
        launch(launcher, "measure", launcher)
    ours = timed(launch, "salloc", "few")
    print(f"{FEW} tasks, from submission to results: nw.map {ours:.1f} s under salloc, ", end="")
    print(f"{timed(launch, 'srun', 'few'):.1f} s under srun", flush=True)
    for peer in submitit, datatrove:
        if not importlib.util.find_spec(peer.__name__):
            print(f"{peer.__name__}: skipped, not installed")
            continue
        single, packed = timed(peer, 1), timed(peer, FEW // CORES)
        print(f"{peer.__name__}: {single:.1f} s with a job a task ({single / ours:.1f}x salloc's), ", end="")
        print(f"{packed:.1f} s packed by hand ({packed / ours:.1f}x)", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", how]:
            measure(how)
        case ["few"]:
            nw.map(task, range(FEW), progress=False)
        case ["compare"]:
            compare()
        case _:
            env = {
                **os.environ,
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "LOGURU_LEVEL": "ERROR",
            }
            with tempfile.TemporaryDirectory() as folder:
                cluster = HERE.parent.parent / "tools/minicluster"
                subprocess.run([cluster, sys.executable, HERE, "compare"], cwd=folder, env=env, check=True)
