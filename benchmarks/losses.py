"""How long the other ranks take to raise RankLost under plain srun, with the default settings."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nodewise as nw

SCRIPT = """
srun -N3 --ntasks-per-node=2 "$1" "$2" $3 2>/dev/null &
until [[ -s victim ]]; do sleep 0.05; done
date +%s.%N > struck
if [[ $4 == off ]]; then node off $5; else node run $5 kill -KILL $(<victim); fi
until [[ $(cat told 2>/dev/null | wc -l) == $6 ]] || ((SECONDS > 90)); do sleep 0.05; done
"""

if nw.detect().launcher == "slurm":
    nw.barrier()
    if nw.detect().rank == int(sys.argv[1]):
        Path("victim").write_text(str(os.getpid()))
        time.sleep(500)
    try:
        nw.barrier()
    except nw.RankLost:
        with open("told", "a") as file:
            file.write(f"{time.time()}\n")
    sys.exit()

here = Path(__file__).resolve()
for fault, words, survivors in ("kill", "is killed", 5), ("off", "loses its node", 4):
    for rank, node in (0, "node1"), (5, "node3"):
        with tempfile.TemporaryDirectory() as folder:
            arguments = map(str, [sys.executable, here, rank, fault, node, survivors])
            cluster = here.parent.parent / "tools/minicluster"
            subprocess.run([cluster, "bash", "-c", SCRIPT, "bash", *arguments], cwd=folder, check=True)
            told = [float(line) for line in Path(folder, "told").read_text().split()]
            delay = max(told) - float(Path(folder, "struck").read_text())
        print(f"rank {rank} {words}: {len(told)} of {survivors} others know within {delay:.2f} s", flush=True)
