"""One run: a new cluster, a job that meets the fault, and a second job that must pick up after it."""

import dataclasses
import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import checks
import faults
import namespaces
import psutil
from launch import Launch, Stuck, adopt_environment
from plan import NODES, PER_NODE, SPARE, Plan

MINICLUSTER = Path(__file__).resolve().parents[1] / "minicluster"
_LAG = "negative_timeout=0.5,entry_timeout=0.5,attr_timeout=0.5"


def run(plan: Plan, folder: Path) -> int:
    """For a process of its own. Leaves `verdict.json` in `folder`."""
    os.setsid()  # Linux shares CPUs out by session, and in one session the runs would starve each other
    namespaces.keep_mounts_private()
    for name in *NODES, SPARE, "shared":
        (disk := folder / "disks" / name).mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "chaos", disk], check=True)
    inherited = "SLURM", "NODEWISE_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    # Each node has room for two jobs, because Slurm keeps one that has lost a node for minutes.
    argv = [MINICLUSTER, "-n", str(len(NODES) + 1), "-c", str(2 * PER_NODE), "sh", "-c", "echo; read _ || :"]
    with (
        tempfile.TemporaryDirectory(prefix="nw") as root,  # short, because Slurm makes sockets in it
        subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env | {"TMPDIR": root}
        ) as cluster,
    ):
        assert cluster.stdout.readline(), "the cluster did not start"
        family = psutil.Process(cluster.pid).children(recursive=True)
        login = next(process.pid for process in family if _is_our_shell(process, argv[-3:]))
        adopt_environment(Path(f"/proc/{login}/environ").read_bytes())
        os.environ["NODEWISE_LOST_AFTER"] = str(plan.lost_after)
        return namespaces.status_of(namespaces.fork_beside(login, partial(_on_login_host, plan, folder)))


def _is_our_shell(process: psutil.Process, argv: list[str]) -> bool:
    try:
        return process.cmdline() == argv
    except psutil.Error:
        return False


def _on_login_host(plan: Plan, folder: Path) -> None:
    verdict = {"problems": []}
    try:
        _conduct(plan, folder, verdict)
    except Stuck as error:
        verdict["problems"].append(f"hang: {error}")
    (folder / "verdict.json").write_text(json.dumps(verdict))


def _conduct(plan: Plan, folder: Path, verdict: dict) -> None:
    disks = {
        node: folder / "disks" / (node if plan.storage == "local" else "shared") for node in (*NODES, SPARE)
    }
    for node, disk in disks.items():
        mount = ["bindfs", "-o", _LAG] if plan.storage == "lagging" else ["mount", "--bind"]
        subprocess.run(["node", "run", node, *mount, disk, os.environ["LOCAL_DIR"]], check=True)
    for name in "first", "second":
        (folder / name).mkdir()

    first = Launch(plan, folder / "first", NODES)
    first.wait_for_ticks(plan.ticks)
    time.sleep(plan.delay)
    recorded = dict(checks.results_in(disks[NODES[0]]))
    verdict["hit"], lasted = faults.strike(first, folder / "disks")
    start = time.monotonic()
    first.end()
    verdict["ended_after"] = time.monotonic() - start
    verdict["last"] = first.last
    verdict["too_long"] = plan.fault == "short-cut" and lasted >= plan.lost_after
    verdict["problems"] += checks.struck(first, verdict["hit"], lasted)
    recorded = dict(checks.results_in(disks[NODES[0]])) | recorded

    nodes = [node for node in disks if node != (plan.victim if plan.loses_node else SPARE)]
    reached = max((event["step"] for event in first.events("agreed")), default=0)
    cheaply = dataclasses.replace(plan, launcher="srun") if plan.needs_torch else plan
    second = Launch(cheaply, folder / "second", nodes, reached)
    second.end()
    verdict["problems"] += checks.recovered(first, second, recorded, sorted({disks[node] for node in nodes}))
