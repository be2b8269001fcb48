"""`nw.map` with its journal on, beside joblib, on two workers. Times include start-up, and the median counts.

To compare with an earlier release too, give the path of a Python that has it.
"""

import statistics
import subprocess
import sys

import farm

ROUNDS = 3
NO_OPS = 300_000


def nothing(item):
    return item


def median(run, fn, items):
    return statistics.median(farm.timed(run, fn, items) for _ in range(ROUNDS))


def main(baseline=None):
    ours, theirs = (median(run, nothing, range(NO_OPS)) for run in (farm.ours, farm.joblib))
    print(f"{NO_OPS:,} no-ops: {ours:.2f} s, {ours / theirs:.2f}x joblib's {theirs:.2f} s", flush=True)
    if baseline:
        earlier = float(subprocess.check_output([baseline, __file__, "--no-ops"]))
        print(f"{ours / earlier:.2f}x the earlier release's {earlier:.2f} s", flush=True)
    short = median(farm.ours, farm.spin, [0.001] * 6000)
    print(f"6,000 tasks of 1 ms: {6 / farm.WORKERS / short:.1%} busy", flush=True)
    long = farm.timed(farm.ours, farm.spin, [0.001] * 30_000)
    print(f"30,000 tasks of 1 ms: {30 / farm.WORKERS / long:.1%} busy")


if __name__ == "__main__":
    if sys.argv[1:] == ["--no-ops"]:
        print(median(farm.ours, nothing, range(NO_OPS)))
    else:
        main(*sys.argv[1:])
