"""Does the harm, from the cluster's login host."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from launch import Launch, first_process
from plan import BUSY_FOR, HOME_HANGS_FOR, ITEMS, PER_NODE, Fault

from nodewise._tasks.journal import records

_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
_SLOW_CALL = 0.3  # seconds for which a slow mount's server stands still at a time


@dataclass
class Harm:
    """What a fault really hit."""

    name: str
    host: str
    rank: int | None = None
    what: str = ""
    lasted: float = 0  # a loaded machine may be late to end a passing fault
    ends_all: bool = False  # the death of srun or of the launcher kills the ranks on every node


def twist(launch: Launch) -> None:
    """What comes just before the fault."""
    twists = launch.plan.twists
    if "edit" in twists:
        (launch.folder / "edited.py").write_text("IS_EDITED = True\n")
    if "warning" in twists:
        subprocess.run(["scancel", "--batch", "--signal=USR1", launch.job], check=True)
        launch.wait_for(lambda: launch.events("warned"), "the warning")
    if "busy-controller" in twists:
        controller = int(Path(os.environ["CLUSTER_DIR"], "pids", "slurmctld").read_text())
        launch.passing.callback(_stop([controller], BUSY_FOR))
    if "hung-home" in twists:
        launch.passing.callback(_stop(_mount_servers(launch.nodes), HOME_HANGS_FOR))


def edit_inputs(inputs: Path, dice: random.Random, recorded: Collection[int]) -> set[int]:
    """Change some of a map's inputs, keeping their sizes. Returns the items that read them.

    Of those whose results are `recorded`, some keep their times too, and others get only a new time.
    """
    items = set(dice.sample(range(ITEMS), ITEMS // 8))
    names = list(map(str, items))
    if dice.random() < 0.15:
        names, items = ["common"], set(range(ITEMS))
    for name in names:
        before = (inputs / name).stat()
        with (inputs / name).open("r+") as file:
            file.write(dice.randbytes(4).hex())
        if dice.random() < 0.3 and name in map(str, recorded):
            os.utime(inputs / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    for item in sorted({*recorded} - items)[::4]:
        (inputs / str(item)).touch()
    return items


def _stop(pids: Sequence[int], seconds: float) -> Callable[[], None]:
    """Stop these processes for so long. Returns a function that waits until they run again."""

    def send(number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):  # Its node may have been powered off.
                os.kill(pid, number)

    send(signal.SIGSTOP)
    awakening = threading.Timer(seconds, send, [signal.SIGCONT])
    awakening.start()
    return awakening.join


def _mount_servers(nodes: Sequence[str]) -> list[int]:
    """While one of these is stopped, every call on its mount waits, as on NFS when its server is away."""
    hosts = [psutil.Process(first_process(node)) for node in nodes]
    servers = [child.pid for host in hosts for child in host.children() if child.name() == "bindfs"]
    assert len(servers) == len(nodes), "each node has one such mount"
    return servers


def _hold_up_mount(launch: Launch, harm: Harm) -> None:
    plan = launch.plan
    nodes = launch.nodes if plan.pick % 3 == 0 else [harm.host]
    harm.what = f"of {', '.join(nodes)}"
    servers = _mount_servers(nodes)
    at_a_time = plan.lasts if harm.name == "hung-mount" else _SLOW_CALL
    for _ in range(round(plan.lasts / at_a_time)):
        _stop(servers, at_a_time)()
        time.sleep(0.001)  # long enough for a call or two


def _exhaust_memory(launch: Launch, harm: Harm) -> None:
    """Have a map's tasks on one node pass the job's limit, once or twice."""

    def held() -> list[dict]:
        return [event for event in launch.events("tick") if event["item"] >= launch.plan.ticks]

    def kills() -> int:
        greedy = launch.events("obeyed")
        return sum(launch.pid_here(harm.host, event["pid"]) is None for event in greedy)

    launch.wait_for(held, "a task that waits for the fault")
    harm.host = held()[-1]["host"]
    for number in range(1 + launch.plan.pick % 2):
        (launch.folder / f"greed-{harm.host}").touch()
        launch.wait_for(
            lambda before=number: kills() > before or launch.has_ended(), "the kernel's kill", 0.2
        )


def strike(launch: Launch, fault: Fault, disks: Path) -> Harm:
    """Returns when a short cut, a pause, a full disk or a mount's trouble has passed."""
    plan, harm = launch.plan, Harm(*fault)
    match fault.name:
        case "kill-rank" | "stop-rank" | "kill-agent" | "stop-agent":
            _hit_rank_or_agent(launch, harm)
        case "kill-any" | "pause":
            _hit_any_process(launch, harm)
        case "slow-mount" | "hung-mount":
            _hold_up_mount(launch, harm)
        case "out-of-memory" if plan.kills_a_task:
            _exhaust_memory(launch, harm)
        case "crash" | "hang" | "hold-gil" | "bad-numbers" | "out-of-memory":
            (launch.folder / f"order-{fault.node}-{plan.pick % PER_NODE}").symlink_to(fault.name)
        case "bad-node":
            (launch.folder / f"broken-{fault.node}").touch()
        case "expire" | "cancel":
            _end_worker_job(launch, harm)
        case "kill-driver":
            _kill_driver(launch, harm, disks / "shared/run")
        case "mirror-down":
            _break_mirror(launch)
        case "full-disk":
            _fill(disks / (fault.node if plan.storage == "local" else "shared") / "filler", plan.lasts / 3)
        case "short-cut":
            harm.lasted = _cut_briefly(fault.node, plan.lasts)
        case _:
            _lose_node(launch, fault)
    return harm


def _hit_rank_or_agent(launch: Launch, harm: Harm) -> None:
    verb, whom = harm.name.split("-")
    event = _worker_on(launch, harm.host)
    harm.host, harm.rank = event["host"], event.get("rank") if whom == "rank" else None
    pid = event["pid" if whom == "rank" else "parent"]
    assert pid > 1, "that is no process of the job's"
    with contextlib.suppress(ProcessLookupError):  # An earlier fault may have ended it already.
        if here := launch.pid_here(harm.host, pid):
            os.kill(here, _SIGNALS[verb])


def _lose_node(launch: Launch, fault: Fault) -> None:
    if launch.plan.launcher == "slurm":
        _worker_on(launch, fault.node)
    _node("off" if fault.name.endswith("-off") else "cut", fault.node)


def _worker_on(launch: Launch, node: str) -> dict:
    """An event of one of the node's ranks. A map in a batch script or in worker jobs has none, but has workers."""
    plan = launch.plan
    kind = "began" if launch.has_ranks else "tick"

    def is_late() -> bool:
        """Whether the other nodes have done nearly all the tasks before this one has joined."""
        return len(launch.events("tick")) > plan.ticks + 50

    launch.wait_for(lambda: launch.events(kind, host=node) or is_late(), f"work on {node}")
    events = launch.events(kind, host=node) or launch.events(kind)
    events = [event for event in events if event["attempt"] == events[-1]["attempt"]]
    return events[plan.pick % len(events)]


def _hit_any_process(launch: Launch, harm: Harm) -> None:
    if not (pids := launch.processes(harm.host)):
        pids, harm.host = launch.processes(), ""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(list(pids)[launch.plan.pick % len(pids)])
        harm.what = " ".join(process.cmdline()[1:])[-120:]
        if harm.name == "kill-any":
            harm.ends_all = process.name() == "srun" or "nodewise run" in " ".join(process.cmdline())
            process.kill()
            return
        start = time.monotonic()
        process.send_signal(signal.SIGSTOP)
        time.sleep(launch.plan.lasts)
        process.send_signal(signal.SIGCONT)
        harm.lasted = time.monotonic() - start


def _end_worker_job(launch: Launch, harm: Harm) -> None:
    job = _worker_on(launch, harm.host)["job"]
    # An array's last element has the array's number, which would mean all of them.
    names = dict(map(str.split, subprocess.check_output(["squeue", "-hro", "%A %i"], text=True).splitlines()))
    harm.what = name = names[job]
    if harm.name == "cancel":
        options = ["--full", "--signal=KILL"] if launch.plan.pick % 2 else []
        subprocess.run(["scancel", *options, name], check=True)
    else:  # Slurm looks at the limits twice a minute. With two minutes it warns first, and with none it cannot.
        limit = "TimeLimit=2" if launch.plan.pick % 2 else "EndTime=now+1"
        subprocess.run(["scontrol", "update", f"JobId={name}", limit], check=True)
    launch.wait_for(lambda: name not in launch.queue(), f"the end of job {name}", pause=1)


def _kill_driver(launch: Launch, harm: Harm, resume: Path) -> None:
    owner = records.glance(records.paths(resume)[-1])[0]["owner"]
    harm.host = owner["node"]
    os.kill(launch.pid_here(harm.host, owner["pid"]), signal.SIGKILL)


def _break_mirror(launch: Launch) -> None:
    """Cover it with a mount that we never serve. It holds every call, and fails them all once we have let it go."""
    for node in launch.nodes:
        server = launch.passing.enter_context(open("/dev/fuse", "r+b", buffering=0)).fileno()  # noqa: SIM115
        options = f"fd={server},rootmode=40000,user_id=0,group_id=0"
        mount = ["mount", "-icnt", "fuse", "-o", options, "chaos", launch.folder.parent / "mirror"]
        subprocess.run(["node", "run", node, *mount], check=True, pass_fds=[server])
        if "hung" not in launch.plan.twists:
            launch.passing.close()


def mend(launch: Launch) -> None:
    """End the faults that last until the job has got over them."""
    plan = launch.plan
    launch.passing.close()
    if plan.fault == "mirror-down":
        for node in set(launch.nodes) - set(plan.lost):
            _node("run", node, "umount", "--lazy", "--no-canonicalize", str(launch.folder.parent / "mirror"))
    # A launcher that is cut off waits to hear from Slurm. When its link is back, it must leave the job alone.
    if plan.fault == "first-cut":
        _node("join", plan.victim)


def _cut_briefly(node: str, seconds: float) -> float:
    script = f"date +%s.%N; node cut {node}; sleep {seconds}; node join {node}; date +%s.%N"
    # Ahead of other processes, or a loaded machine would be late to mend the link.
    start, end = map(float, subprocess.check_output(["nice", "-n", "-20", "sh", "-ec", script]).split())
    return end - start


def _node(*arguments: str) -> None:
    subprocess.run(["node", *arguments], check=True)


def _fill(path: Path, seconds: float) -> None:
    """Keep a disk full, taking also the room that the workload frees."""
    deadline = time.monotonic() + seconds
    assert path.parent.is_mount(), "only a small disk of the run's own may be filled"
    with path.open("wb", buffering=0) as file:
        while True:
            try:
                file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
    path.unlink()
