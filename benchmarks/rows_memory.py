"""The peak memory of `Run.records()` and `nodewise status --csv`, for a map and for one of a tenth its size.

`--items 10000000` gives the full figure, in about five minutes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

# Each runs in a process of its own, since a child's peak begins at its parent's size.
MAP = "import sys, nodewise as nw; nw.map(abs, range(int(sys.argv[2])), resume=sys.argv[1], progress=False)"
RECORDS = """
import sys, nodewise as nw
assert sum(row["item"] == row["result"] for row in nw.Run(sys.argv[1]).records()) == int(sys.argv[2])
"""


def peak_and_seconds(*arguments):
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return usage.ru_maxrss / 1024, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    most = parser.parse_args().items
    peaks = {}
    for count in most // 10, most:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", MAP, folder, str(count)], check=True)
            ways = {
                "records()": ["-c", RECORDS, folder, str(count)],
                "status --csv": ["-m", "nodewise", "status", folder, "--csv"],
            }
            for name, arguments in ways.items():
                peak, seconds = peak_and_seconds(*arguments)
                ratio = peak / peaks.setdefault(name, peak)
                print(f"{name} of {count:,} items: {peak:.0f} MiB ({ratio:.2f}x), {seconds:.1f} s")


if __name__ == "__main__":
    main()
