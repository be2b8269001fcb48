"""Does the harm, from the cluster's login host."""

import contextlib
import errno
import subprocess
import time
from pathlib import Path

import psutil
from launch import Launch, wait_for


def strike(launch: Launch, disks: Path) -> tuple[str, float]:
    """Returns when a passing fault has passed: with what was hit, and how long a short cut really took."""
    plan, hit = launch.plan, launch.plan.victim
    if plan.fault == "kill-rank":
        # A batch script's map has no ranks, so there it is one of the workers.
        kind = "tick" if plan.launcher == "batch" else "began"
        wait_for(lambda: launch.events(kind, host=plan.victim) or _is_late(launch), f"work on {plan.victim}")
        events = launch.events(kind, host=plan.victim) or launch.events(kind)
        event = events[plan.pick % len(events)]
        _node("run", event["host"], "sh", "-c", f"kill -KILL {event['pid']}")
        hit = f"rank {event['rank']}" if "rank" in event else "a worker"
    elif plan.fault == "kill-any":
        processes = launch.processes(plan.victim) or launch.processes()
        process = processes[plan.pick % len(processes)]
        with contextlib.suppress(psutil.NoSuchProcess):
            hit = " ".join(process.cmdline()[1:])[-120:]
            process.kill()
    elif plan.fault == "full-disk":
        _fill(disks / (plan.victim if plan.storage == "local" else "shared") / "filler", plan.lasts / 3)
    elif plan.fault == "short-cut":
        return hit, _cut_briefly(plan.victim, plan.lasts)
    else:
        _node("off" if plan.fault == "power-off" else "cut", plan.victim)
    return hit, 0


def _cut_briefly(node: str, seconds: float) -> float:
    script = f"date +%s.%N; node cut {node}; sleep {seconds}; node join {node}; date +%s.%N"
    # Ahead of other processes, or a loaded machine would be late to mend the link.
    start, end = map(float, subprocess.check_output(["nice", "-n", "-20", "sh", "-ec", script]).split())
    return end - start


def _is_late(launch: Launch) -> bool:
    """Whether the other nodes have done nearly all the tasks before the victim has joined."""
    return len(launch.events("tick")) > launch.plan.ticks + 50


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
