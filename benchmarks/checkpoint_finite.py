"""What the check for finite weights adds to a save's stall, and to its time to commit.

Saves with and without the check take turns. The size in MiB and the number of rounds may be given as arguments.
The files go under TMPDIR.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from unittest import mock

from checkpoint import build

import nodewise as nw
from nodewise._checkpoint.saving import snapshot
from nodewise._checkpoint.saving.staging import StagedFile


@contextlib.contextmanager
def without_check():
    """Leaves out both the search for parameters during the stall, and the look at their copies behind it."""
    with (
        mock.patch.object(snapshot, "parameter_rules", lambda live: {}),
        mock.patch.object(StagedFile, "divergence", lambda self: None),
    ):
        yield


def timed_save(checkpoints, step):
    start = time.perf_counter()
    checkpoints.save(step)
    stall = time.perf_counter() - start
    checkpoints.wait()
    return stall, time.perf_counter() - start


def measure(folder, mebibytes=256, rounds=60):
    checkpoints = nw.Checkpoints(folder, build(mebibytes), keep=1)
    timed_save(checkpoints, 0)
    times = {True: [], False: []}
    for step in range(1, rounds + 1):
        for is_checked in (True, False) if step % 2 else (False, True):
            with contextlib.nullcontext() if is_checked else without_check():
                times[is_checked].append(timed_save(checkpoints, step))
    print(f"{mebibytes} MiB of weights and Adam's moments, median of {rounds} saves each")
    for column, name in enumerate(["stall", "committed"]):
        checked, plain = (statistics.median(row[column] for row in times[each]) for each in (True, False))
        figures = f"{checked * 1000:7.1f} ms with the check, {plain * 1000:7.1f} ms without"
        print(f"  {name:10}{figures}  {checked / plain:5.3f} x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(folder, *map(int, sys.argv[1:]))
