"""What `nw.log` costs and leaves on disk, and how `nodewise jobs` grows with the number of local runs."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nodewise as nw
from nodewise._jobs import logged, record

NODEWISE = [sys.executable, "-m", "nodewise"]


def log_steps(steps):
    """This runs under `nodewise run`. The time includes what the writing thread takes from the loop."""
    losses = [random.random() for _ in range(steps)]
    start = time.perf_counter()
    for step, loss in enumerate(losses):
        nw.log(step, loss=loss, lr=0.001)
    ours = (time.perf_counter() - start) / steps
    with tempfile.TemporaryFile("w", buffering=1) as file:
        start = time.perf_counter()
        for step, loss in enumerate(losses):
            file.write(json.dumps({"step": step, "loss": loss, "lr": 0.001}) + "\n")
        theirs = (time.perf_counter() - start) / steps
    print(f"nw.log of two numbers: {1e6 * ours:.1f} µs a call, {ours / theirs:.2f}x a line of JSONL")


def add_runs(numbers):
    curves = logged.Curves({"loss": [(step, 1 / (step + 1)) for step in range(500)]})
    for number in numbers:
        folder = record.folder(f"local-{number:08x}")
        writer = record.Writer(folder)
        writer.attempts.append(record.Attempt(requeue=0, started=1, seen=2, outcome="finished"))
        writer.close()
        logged.CurveFile(folder).write(curves)


def seconds_to_list(runs):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        listing = subprocess.check_output([*NODEWISE, "jobs", "--json", "-n", str(runs)])
        times.append(time.perf_counter() - start)
        assert len(json.loads(listing)) == runs
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    if nw.detect().launcher != "single":
        log_steps(options.steps)
        return
    with tempfile.TemporaryDirectory() as home:
        os.environ["NODEWISE_HOME"] = home
        subprocess.run([*NODEWISE, "run", "-n", "1", __file__, *sys.argv[1:]], check=True)
        (path,) = Path(home).glob("jobs/*/logged-*")
        size = path.stat().st_size
        print(f"{options.steps:,} steps leave {size / 1024:.0f} KiB, of at most {record.LARGEST >> 10:,} KiB")

        start_up = seconds_to_list(1)
        add_runs(range(options.runs))
        fewer = seconds_to_list(options.runs)
        add_runs(range(options.runs, 4 * options.runs))
        more = seconds_to_list(4 * options.runs)
        print(
            f"nodewise jobs: {fewer:.2f} s for {options.runs:,} local runs, and {more:.2f} s for four times as many, "
            f"which is {(more - start_up) / (fewer - start_up):.1f}x without the start-up of {start_up:.2f} s"
        )


if __name__ == "__main__":
    main()
