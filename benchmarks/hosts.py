"""Starting, restarting and mapping over ssh and in a container, each beside the same under srun on the same cluster."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MINICLUSTER = Path(__file__).resolve().parents[1] / "tools/minicluster"
HOSTS = int(os.environ.get("HOSTS", 16))
REPEATS, RESTARTS = 3, 8
TASKS, TASK_SECONDS, WORKERS = 400, 0.05, 4
BOX = "bwrap --dev-bind / / --unshare-pid --proc /proc --die-with-parent"

STARTING = "import nodewise as nw; nw.barrier()"
RESTARTING = f"""
import os, time
import nodewise as nw

attempt = nw.detect().restart_count
nw.barrier()
if not nw.is_main():
    with open("times", "a") as file:
        print(time.time(), file=file)
    if attempt < {RESTARTS}:
        os.kill(os.getpid(), 9)
nw.barrier()
"""
MAPPING = f"""
import sys, time
import nodewise as nw

def work(_):
    began = time.time()
    time.sleep({TASK_SECONDS})
    return began, time.time()

engine = nw.Hosts("node[1-2]") if sys.argv[1:] else None
spans = nw.map(work, range({TASKS}), engine=engine, workers_per_node={WORKERS}, progress=False)
whole = max(end for _, end in spans) - min(began for began, _ in spans)
print(sum(end - began for began, end in spans) / (whole * 2 * {WORKERS}))
"""


def run(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


def start(command):
    """Timed inside the allocation, so that Slurm's grant of it does not count."""
    timed = f"bash -c 'TIMEFORMAT=%R; {{ time {command} starting.py; }} 2>&1'"
    return min(float(run(f"salloc -Q -N{HOSTS} {timed}").split()[-1]) for _ in range(REPEATS))


def restart(command):
    Path("times").unlink(missing_ok=True)
    run(f"{command} --restarts {RESTARTS} restarting.py")
    times = [float(word) for word in Path("times").read_text().split()]
    return statistics.median(after - before for before, after in itertools.pairwise(times))


def measure():
    for name, text in ("starting", STARTING), ("restarting", RESTARTING), ("mapping", MAPPING):
        Path(f"{name}.py").write_text(text)
    plain = start("nodewise run")
    over_ssh = start(f"nodewise run --hosts node[1-{HOSTS}]")
    print(f"start of {HOSTS} hosts: {over_ssh:.2f} s over ssh, {over_ssh / plain:.2f}x that under srun")
    plain = restart("salloc -N2 nodewise run")
    for name, command in [
        ("over ssh", "nodewise run --hosts node1,node2"),
        ("in a container", f"salloc -N2 nodewise run --inside '{BOX}'"),
    ]:
        seconds = restart(command)
        print(f"restart {name}: {seconds:.2f} s, {seconds / plain:.2f}x that under srun")
    plain = float(run(f"salloc -Q -N2 -c{WORKERS} python mapping.py"))
    print(f"busy workers: {float(run('python mapping.py ssh')):.1%} over ssh, {plain:.1%} in an allocation")


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        measure()
    else:
        with tempfile.TemporaryDirectory() as folder:
            env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            command = [MINICLUSTER, "-s", f"-n{HOSTS}", sys.executable, Path(__file__).resolve(), "--inside"]
            sys.exit(subprocess.run(command, cwd=folder, env=env, check=False).returncode)
