"""The memory of `nw.imap` over many items, and what a million recorded items cost."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
import resource, sys, nodewise as nw
count, resume = int(sys.argv[1]), sys.argv[2] or None
assert sum(nw.imap(abs, iter(range(count)), resume=resume, progress=False)) == count * (count - 1) // 2
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
MILLION = 1_000_000


def python(*arguments):
    start = time.perf_counter()
    out = subprocess.check_output([sys.executable, *map(str, arguments)])
    return out, time.perf_counter() - start


def imap(count, resume=""):
    """The caller's peak memory in MiB, and the seconds."""
    out, seconds = python("-c", PROGRAM, count, resume)
    return int(out) / 1024, seconds


(small, _), (large, seconds) = imap(MILLION), imap(10 * MILLION)
print(
    f"imap: {small:.1f} MiB for 1 million items, {large:.1f} MiB for 10 million ({large / small:.2f}x, {seconds:.0f} s)"
)
with tempfile.TemporaryDirectory() as folder:
    memory, _ = imap(MILLION, folder)
    disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    print(
        f"with resume: {(memory - small) * 2**20 / MILLION:.0f} bytes an item, and {disk / MILLION:.0f} on disk"
    )
    page = Path(folder, "page.html")
    _, seconds = python("-m", "nodewise", "status", folder, "--html", page)
    print(f"status --html for 1 million tasks: {seconds:.1f} s, {page.stat().st_size / 1024:.0f} KiB")
    memory, seconds = imap(MILLION, folder)
    print(
        f"skipping 1 million recorded items: {seconds:.1f} s, {(memory - small) * 2**20 / MILLION:.0f} bytes an item"
    )
