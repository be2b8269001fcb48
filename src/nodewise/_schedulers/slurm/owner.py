"""Records which process and which attempt of a job uses a folder, and tells whether that one is still going."""

import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.presence import is_present
from ..._base.waiting import polling
from .controller import own_job, show_job
from .requeueing import RUNNING, held_hosts

Owner = Mapping[str, Any]  # JSON data from a file, so any field may be absent or odd

_PAUSED = "SUSPENDED", "STOPPED"
_LONGEST_END = 60  # seconds for the processes of a job that Slurm is ending; its KillWait is usually 30


def attempt() -> dict[str, Any]:
    """What stays the same through a job's requeues and a launcher's restarts, and how many there have been."""
    env = os.environ
    launch, restarts = env.get("NODEWISE_RUN_ID"), env.get("NODEWISE_RUN_RESTARTS", "0")
    if not launch and (name := env.get("TORCHELASTIC_RUN_ID")):
        # Users choose and reuse torchrun's names, so its agent's process is part of ours.
        launch = f"{name} {socket.gethostname()} {os.getppid()}"
        restarts = env.get("TORCHELASTIC_RESTART_COUNT", "0")
    job = {"job": own_job(env), "cluster": env.get("SLURM_CLUSTER_NAME")}
    return {**job, "attempt": env.get("SLURM_RESTART_COUNT", "0"), "launch": launch, "restarts": restarts}


def me() -> dict[str, Any]:
    process = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "born": _born(os.getpid()),
        "table": _table(),
    }
    return {**process, "user": _user(), "node": os.environ.get("SLURMD_NODENAME"), **attempt()}


def name_of(owner: Owner) -> str:
    job = f", in job {owner['job']}" if owner.get("job") else ""
    return f"process {owner.get('pid')} on {owner.get('host')}{job}"


def is_me(owner: Owner) -> bool:
    ours = me()
    return all(owner.get(name) == ours[name] for name in ("host", "pid", "born", "table"))


def was_restarted(theirs: Owner, ours: Owner) -> bool:
    """Whether our launcher started us in the place of that attempt."""
    return _precedes(theirs, ours, ["launch"], "restarts")


def was_requeued(theirs: Owner, ours: Owner) -> bool:
    """Whether that was an earlier run of our Slurm job."""
    return _precedes(theirs, ours, ["job", "cluster"], "attempt")


def _precedes(theirs: Owner, ours: Owner, names: list[str], count: str) -> bool:
    if not ours.get(names[0]) or any(theirs.get(name) != ours.get(name) for name in names):
        return False
    then, now = str(theirs.get(count)), str(ours.get(count))
    return then.isdecimal() and now.isdecimal() and float(then) < float(now)


def is_alive(owner: Owner, file: Path | None) -> bool | None:
    """None if nothing shows either. The caller then watches for a heartbeat.

    `file` is the one on which the owner holds a `Presence`, if its storage has files.
    """
    seen = _is_in_our_table(owner)
    if seen is not None:
        return seen
    ours = attempt()
    if was_restarted(owner, ours) or was_requeued(owner, ours):
        return False
    for _ in polling(_LONGEST_END, 1):
        is_locked, state = bool(file and is_present(file)), _state_in_slurm(owner, ours)
        if not (is_locked and state == "ending"):
            break
    if state == "paused":
        return True
    if state in ("ending", "gone"):
        # A lock may outlast a node that lost its power, and a process may outlast its job. The heartbeat tells which.
        return None if is_locked else False
    return True if is_locked else None


def _is_in_our_table(owner: Owner) -> bool | None:
    """The kernel's word. A host's name is not enough for that: containers share one, and so may machines."""
    pid, recorded = owner.get("pid"), owner.get("born")
    if owner.get("host") != socket.gethostname() or not isinstance(pid, int) or not 0 < pid < 1 << 31:
        return None
    born = _born(pid)
    is_same = born is not None and isinstance(recorded, int | float) and abs(born - recorded) < 0.005
    if "table" not in owner:
        return True if is_same else None
    if owner["table"] != _table():
        return None
    if born is not None:
        return is_same
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # /proc hides other users' processes where it is mounted with hidepid
        return owner.get("user") != _user()
    return None


def _state_in_slurm(owner: Owner, ours: Owner) -> str | None:
    """One of paused, ending and gone, or None. That a job runs says nothing of one process in it."""
    job = str(owner.get("job") or "")
    if not job[:1].isdecimal() or (ours["job"] and owner.get("cluster") != ours["cluster"]):
        return None
    try:
        records = show_job(job)
        states = {record.state for record in records if str(record.restarts) == owner.get("attempt")}
        if states.intersection(_PAUSED):
            return "paused"
        if not ours["job"]:  # outside a job, we cannot tell that this is the owner's cluster
            return None
        if states.intersection(RUNNING):
            # The components of a heterogeneous job have nodes that its own id does not list.
            has_left = len(records) == 1 and owner.get("node") and owner["node"] not in held_hosts(job)
            return "gone" if has_left else None
    except (NodewiseError, ValueError):
        return None
    if not records and owner.get("user") != _user():
        return None  # with PrivateData=jobs, Slurm denies that another user's job exists
    return "ending" if "COMPLETING" in states else "gone"


def _user() -> str:
    """In a container, every user may seem to be root."""
    return os.environ.get("SLURM_JOB_UID") or str(os.getuid())


def _table() -> str:
    """Names this process table: one of a container's own, in one boot of one machine. Empty if that is not known."""
    with swallow(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _born(pid: int) -> float | None:
    """Tells a process from a later one with its number. None if it cannot be seen, and -1 if it is a zombie."""
    if sys.platform == "linux":
        with swallow(OSError):
            is_own = pid == os.getpid()
            if is_own or os.readlink("/proc/self") == str(os.getpid()):  # or /proc shows another table
                fields = (
                    Path("/proc", "self" if is_own else str(pid), "stat")
                    .read_bytes()
                    .rpartition(b")")[2]
                    .split()
                )
                # It is in ticks since boot, which setting the clock does not move.
                return -1 if fields[0] == b"Z" else float(fields[19])
        return None
    import psutil

    with swallow(psutil.Error, ValueError, OverflowError):
        return psutil.Process(pid).create_time()
    return None
