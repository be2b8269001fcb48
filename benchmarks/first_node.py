"""From the loss of a job's first node until its requeue is asked for, with NODEWISE_LOST_AFTER=5.

Each trial has a test cluster of its own, with Slurm's default timeouts. They run side by side, since they mostly
wait. The argument is their number.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

JOB = """
import time, nodewise as nw
nw.barrier()
open("up", "w").close()
while True:
    nw.barrier()
    time.sleep(0.2)
"""
SCRIPT = """
export NODEWISE_HOME=$PWD/home NODEWISE_LOST_AFTER=5
nodewise submit -Q -N2 -o log -- nodewise run job.py
until [[ -e up ]] || ((SECONDS > 60)); do sleep 0.1; done
sleep $1
node off node1
date +%s.%N > times
until scontrol show job 1 | grep -q Restarts=1; do ((SECONDS < 150)) || exit 1; sleep 0.25; done
date +%s.%N >> times
"""
CLUSTER = Path(__file__).resolve().parent.parent / "tools/minicluster"


def trial(number):
    """The loss falls at another moment of the keepalive's period in each."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        command = [CLUSTER, "-n2", "bash", "-c", SCRIPT, "bash", str(1 + 0.7 * number)]
        subprocess.run(command, cwd=folder, env=env, check=True)
        lost, asked = map(float, Path(folder, "times").read_text().split())
    return asked - lost


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 4
    with ThreadPoolExecutor(4) as pool:
        times = sorted(pool.map(trial, range(count)))
    print(f"the requeue is asked for after {', '.join(f'{seconds:.1f}' for seconds in times)} s")
