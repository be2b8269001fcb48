"""`nw.map` with its journal on, beside other ways to use two workers on one machine. Times include start-up."""

import contextlib
import heapq
import importlib.util
import logging
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial

import nodewise as nw

WORKERS = 2


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def nothing(item):
    return item


def ours(fn, items):
    with tempfile.TemporaryDirectory() as folder:
        nw.map(fn, items, resume=folder, workers_per_node=WORKERS, progress=False)


def pool(fn, items):
    with multiprocessing.get_context("fork").Pool(WORKERS) as workers:
        workers.map(fn, items)


def joblib(fn, items):
    from joblib import Parallel, delayed
    from joblib.externals.loky import get_reusable_executor

    Parallel(WORKERS)(delayed(fn)(item) for item in items)
    return get_reusable_executor().shutdown  # it would keep its workers for the next call


def distributed(fn, items):
    from distributed import Client, LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, silence_logs=logging.CRITICAL, **local)
    client = Client(cluster)
    client.gather(client.map(fn, items, pure=False))
    return lambda: (client.close(), cluster.close())


def datatrove(fn, items):
    from datatrove.executor import LocalPipelineExecutor

    def step(data, rank, world_size):
        fn(items[rank])

    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as log,
        contextlib.redirect_stderr(log),
    ):
        LocalPipelineExecutor([step], len(items), WORKERS, folder, start_method="fork").run()


def shell(command, fn, items):
    with tempfile.TemporaryDirectory() as folder:
        template = "true {}" if fn is nothing else "sleep {}"
        subprocess.run(
            [*command, template], input="\n".join(map(str, items)), text=True, cwd=folder, check=True
        )


def timed(run, fn, items):
    start = time.perf_counter()
    tidy = run(fn, items)
    seconds = time.perf_counter() - start
    if tidy:
        tidy()
    return seconds


def first_come(lengths):
    """When the last task ends if each goes, at no cost, to the worker that is free first."""
    free = [0.0] * WORKERS
    for length in lengths:
        heapq.heapreplace(free, free[0] + length)
    return max(free)


def first_result():
    with tempfile.TemporaryDirectory() as folder:
        code = (
            "import time; start = time.perf_counter(); import nodewise as nw; "
            f"next(nw.imap(abs, range(100), resume={folder!r}, progress=False)); print(time.perf_counter() - start)"
        )
        return float(subprocess.check_output([sys.executable, "-c", code]))


def main():
    print(f"first result, from before the import: {sorted(first_result() for _ in range(5))[2]:.3f} s")
    our_command = [sys.executable, "-m", "nodewise", "map", f"-j{WORKERS}", "--no-progress", "--resume=run"]
    # Each with the number of no-ops that it gets, and of 1 ms tasks.
    peers = {
        "nw.map": (ours, 300_000, 6000),
        "multiprocessing.Pool": (pool, 300_000, 6000),
        "joblib": (joblib, 300_000, 6000),
        "datatrove": (datatrove, 100, 0),
        "distributed": (distributed, 1000, 1000),
        "nodewise map": (partial(shell, our_command), 500, 0),
        "parallel": (partial(shell, ["parallel", f"-j{WORKERS}", "--joblog=log"]), 500, 0),
    }
    rates = {}
    for name, (run, no_ops, short) in peers.items():
        if name in ("joblib", "datatrove", "distributed") and not importlib.util.find_spec(name):
            print(f"{name}: skipped, not installed")
        elif name == "parallel" and not shutil.which(name):
            print("GNU parallel: skipped, not installed")
        else:
            rates[name] = no_ops / timed(run, nothing, range(no_ops))
            line = f"{name}: {rates[name]:,.0f} no-ops a second over {no_ops:,}, "
            line += f"{rates[name] / rates['nw.map']:.2g}x nw.map"
            if short:
                line += (
                    f"; {short / 1000 / WORKERS / timed(run, spin, [0.001] * short):.0%} busy on 1 ms tasks"
                )
            print(line, flush=True)

    rng = random.Random(0)
    uneven = {
        "uneven tasks": [rng.choice([0.01, 0.01, 0.03, 0.1, 0.4]) for _ in range(100)],
        "slow after 5,000 quick": [0.0] * 5000 + [1.0] * 10,
    }
    for what, lengths in uneven.items():
        runs = {
            name: peers[name][0] for name in ("nw.map", "multiprocessing.Pool", "joblib") if name in rates
        }
        ratios = [
            f"{name} {timed(run, spin, lengths) / first_come(lengths):.2f}x" for name, run in runs.items()
        ]
        print(f"{what}, against ideal first-come scheduling: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
