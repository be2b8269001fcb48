"""What watching and judging a map's reads cost, beside another release. The journal is always on.

    python benchmarks/reuse.py [--beside PYTHON] [--items N]

`--beside` names a Python that has the other release installed. The two take turns, and the best of each is shown.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FUNCTIONS = "import nodewise as nw; nw.map(abs, range({items}), resume='run', progress=False)"
FILES = """
import nodewise as nw
from pathlib import Path
def size(name): return len(Path(name).read_text()) + len(Path("common.txt").read_text())
nw.map(size, [f"data/{{n:06}}.txt" for n in range({items})], resume="run", progress=False)
"""


def seconds(words, folder):
    start = time.perf_counter()
    subprocess.run(words, cwd=folder, check=True)
    return time.perf_counter() - start


def measure(python, items):
    figures = {}
    commands = items // 200
    files = items // 200
    with tempfile.TemporaryDirectory() as folder:
        words = [python, "-m", "nodewise", "map", "--resume=run", "--no-progress", "true {}"]
        figures[f"{commands:,} commands, s"] = seconds([*words, *map(str, range(commands))], folder)
    with tempfile.TemporaryDirectory() as folder:
        words = [python, "-c", FUNCTIONS.format(items=items)]
        figures[f"{items:,} functions, s"] = seconds(words, folder)
        plain = os.path.getsize(f"{folder}/run/run-0001.journal") / items
        figures[f"{items:,} with nothing left to do, s"] = seconds(words, folder)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").mkdir()
        for name in "common.txt", *(f"data/{number:06}.txt" for number in range(files)):
            Path(folder, name).write_text(name)
        words = [python, "-c", FILES.format(items=files)]
        figures[f"{files:,} tasks that read two files, s"] = seconds(words, folder)
        reading = os.path.getsize(f"{folder}/run/run-0001.journal") / files
        figures[f"{files:,} of those with nothing left to do, s"] = seconds(words, folder)
    figures["journal bytes for a task that reads nothing"] = plain
    figures["more for one that reads its item and a common file"] = reading - plain
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="PYTHON")
    parser.add_argument("--items", type=int, default=400_000)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    pythons = [sys.executable, *filter(None, [given.beside])]
    rounds = [[measure(python, given.items) for python in pythons] for _ in range(given.rounds)]
    for name in rounds[0][0]:
        ours, *others = (min(each[at][name] for each in rounds) for at in range(len(pythons)))
        print(f"{name}: {ours:.2f}", *(f"beside {theirs:.2f}, {ours / theirs:.2f}x" for theirs in others))
