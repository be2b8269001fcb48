"""One run: a new cluster, and a job that meets the fault. It must get over that, or a second job must pick up."""

import dataclasses
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import audit
import checks
import faults
import namespaces
import psutil
from launch import Launch, Stuck, adopt_environment
from plan import ITEMS, NODES, OF_A_MOUNT, PER_NODE, Plan
from workloads import pretend_device

MINICLUSTER = Path(__file__).resolve().parents[1] / "minicluster"
_PATIENCE = 15  # a requeued job starts only when Slurm has given its lost node up, after about this long
_LAG = "negative_timeout=0.5,entry_timeout=0.5,attr_timeout=0.5"


def run(plan: Plan, folder: Path) -> int:
    """For a process of its own. Leaves `verdict.json` in `folder`."""
    os.setsid()  # Linux shares CPUs out by session, and in one session the runs would starve each other
    namespaces.keep_mounts_private()
    for name in *plan.cluster, "shared":
        (disk := folder / "disks" / name).mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "chaos", disk], check=True)
    (folder / "mirror").mkdir()
    inherited = "SLURM", "NODEWISE_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    env["NODEWISE_HOME"] = str(folder / "home")
    # Each node has room for two jobs, because Slurm keeps one that has lost a node for minutes.
    argv = [MINICLUSTER, f"-n{len(plan.cluster)}", f"-c{2 * PER_NODE}"]
    if plan.is_requeued or plan.fault == "kill-driver":
        argv.append("-r")
    if plan.is_requeued and plan.lost:
        argv.append(f"-t{_PATIENCE}")
    if plan.fault == "out-of-memory":
        argv.append("-m")
    if plan.place == "ssh":
        argv.append("-s")
    if plan.has_gpus:
        argv += ["-g", str(2 * PER_NODE)]
        env = pretend_device.plugged_into(env)
    argv += ["sh", "-c", "echo; read _ || :"]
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
    verdict = {"problems": [], "hit": []}
    try:
        _conduct(plan, folder, verdict)
    except Stuck as error:
        verdict["problems"].append(f"hang: {error}")
    shutil.copytree(Path(os.environ["CLUSTER_DIR"], "log"), folder / "slurm")
    (folder / "verdict.json").write_text(json.dumps(verdict))


def _set_up_storage(plan: Plan, folder: Path) -> dict[str, Path]:
    """Returns the disk that each node has as its LOCAL_DIR."""
    disks = {
        node: folder / "disks" / (node if plan.storage == "local" else "shared") for node in plan.cluster
    }
    if plan.workload != "steps":
        mount = ["bindfs"] if plan.fault in OF_A_MOUNT else ["mount", "--bind"]
        if plan.storage == "lagging":
            mount = ["bindfs", "-o", _LAG]
        for node, disk in disks.items():
            subprocess.run(["node", "run", node, *mount, disk, os.environ["LOCAL_DIR"]], check=True)
    if plan.launcher == "slurm":
        subprocess.run(["mount", "--bind", disks[NODES[0]], os.environ["LOCAL_DIR"]], check=True)
    if "hung-home" in plan.twists:
        (home := Path(os.environ["NODEWISE_HOME"])).mkdir(mode=0o700)
        for node in plan.cluster:
            subprocess.run(["node", "run", node, "bindfs", "-o", _LAG, home, home], check=True)
    if "edit-inputs" in plan.twists:
        (inputs := disks[NODES[0]] / "inputs").mkdir()
        for name in "common", *range(ITEMS):
            (inputs / str(name)).write_text("original")
    return disks


def _conduct(plan: Plan, folder: Path, verdict: dict) -> None:
    disks = _set_up_storage(plan, folder)
    edit_inputs = partial(faults.edit_inputs, disks[NODES[0]] / "inputs", random.Random(plan.seed))
    (folder / "first").mkdir()
    first = Launch(plan, folder / "first", NODES)
    # Only a node that has never finished a task is set aside.
    if (plan.workload, plan.fault) != ("map", "bad-node"):
        first.wait_for_ticks(plan.ticks - plan.is_left_alone)
        time.sleep(plan.delay)
    recorded = dict(checks.results_in(disks[NODES[0]]))
    harms = []
    if "edit-inputs" in plan.twists:
        first.edited = edit_inputs(recorded)
    faults.twist(first)
    for fault in plan.faults:
        time.sleep(plan.gap if harms else 0)
        harms.append(faults.strike(first, fault, folder / "disks"))
        verdict["hit"].append(" ".join(str(part) for part in vars(harms[-1]).values() if part))
    _let_it_tell(first)
    faults.mend(first)
    first.end()
    verdict["idle"] = first.idlest[0]
    verdict["too_long"] = checks.was_too_long(first, harms[0])
    verdict["problems"] += [*audit.idleness(first), *audit.causes(first, harms), *audit.tasks(first, harms)]
    if plan.is_left_alone:
        verdict["problems"] += checks.left_alone(first, harms, recorded, disks[NODES[0]])
        verdict["problems"] += audit.samples([first])
        return
    verdict["problems"] += checks.struck(first, harms[0])
    recorded = dict(checks.results_in(disks[NODES[0]])) | recorded

    if plan.fault == "mirror-down":  # from here on, the mirror has the only copy
        for disk in disks.values():
            shutil.rmtree(disk / "run", ignore_errors=True)
    nodes = [node for node in plan.cluster if node not in plan.lost][: plan.second_size]
    reached = max((event["step"] for event in first.events("agreed")), default=0)
    (folder / "second").mkdir()
    (folder / "second/enough").touch()
    edited = first.edited | edit_inputs(recorded) if first.edited else set()
    cheaply = plan if plan.starts_afresh else dataclasses.replace(plan, launcher="srun")
    second = Launch(cheaply, folder / "second", nodes, reached)
    second.edited = edited
    second.end()
    verdict["problems"] += checks.recovered(first, second, recorded, sorted({disks[node] for node in nodes}))
    verdict["problems"] += audit.samples([first, second])


def _let_it_tell(launch: Launch) -> None:
    """Keep the workload going until the faults have had their effect."""
    plan = launch.plan
    if (plan.workload, plan.fault) == ("map", "bad-node"):
        launch.wait_for(lambda: len(launch.events("failed")) > 2 or launch.has_ended(), "the first failures")
    elif plan.label == "mirror-down":
        launch.wait_for_ticks(len(launch.events("tick")) + round(5 * plan.lasts))
        if "hung" not in plan.twists:  # Reads are tried again, which can outlast a short outage.
            launch.wait_for(lambda: "Cannot copy to the mirror" in launch.output(), "a copy to fail")
    elif plan.label == "spare-off":  # the job may end before the loss is noticed, or after
        time.sleep(plan.gap)
    elif plan.is_left_alone and plan.launcher != "slurm" and not plan.kills_a_task:
        launch.wait_for_recovery()
