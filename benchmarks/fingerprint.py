"""What `resume` costs before the first task: the fingerprint of a usual script, and of a large global."""

import hashlib
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy
import xxhash

from nodewise._tasks.fingerprint.reach import track

EXAMPLE = Path(__file__).parents[1] / "examples/filter_shards.py"
LARGE = None


def uses_large(item):
    return LARGE[item]


def seconds(fn, *args):
    start = time.perf_counter()
    fn(*args)
    return time.perf_counter() - start


def main():
    global LARGE
    if sys.argv[1:] == ["script"]:  # in a new process, so that nothing is cached
        task = partial(runpy.run_path(str(EXAMPLE))["clean_shard"], into=Path("clean"))
        return print(seconds(track, task, None, None, True))
    times = sorted(float(subprocess.check_output([sys.executable, __file__, "script"])) for _ in range(3))
    print(f"{EXAMPLE.name}: {times[1] * 1000:.1f} ms")

    LARGE = numpy.ones(1 << 27)
    runs = [
        [seconds(track, uses_large, None, None, True), seconds(xxhash.xxh3_128_digest, LARGE)]
        for _ in range(3)
    ]
    ours, quickest = map(min, zip(*runs, strict=True))
    usual = seconds(hashlib.sha256, LARGE)
    print(f"an array of 1 GiB: {ours:.3f} s, {ours / quickest:.2f}x XXH3 and {ours / usual:.2f}x SHA-256")
    LARGE = {f"word {number}": number for number in range(1_000_000)}
    print(f"a dict of a million words: {seconds(track, uses_large, None, None, True):.2f} s")


if __name__ == "__main__":
    main()
