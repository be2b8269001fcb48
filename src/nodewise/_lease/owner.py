"""The record of which process, and which attempt of a job, owns a folder. Its fields are stored, and must stay."""

import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base.debug import swallow
from .._schedulers import current

Owner = Mapping[str, Any]  # JSON data from a file, so any field may be absent or odd

_ZOMBIE = -1.0  # in place of a time of birth
_STATE_FIELD = 0  # in /proc/PID/stat, after the command's name
_START_FIELD = 19


def attempt() -> dict[str, Any]:
    """What stays the same through a job's requeues and a launcher's restarts, and how many there have been."""
    env = os.environ
    launch = env.get("NODEWISE_RUN_ID")
    restarts = env.get("NODEWISE_RUN_RESTARTS", "0")
    if not launch and env.get("TORCHELASTIC_RUN_ID"):
        # Users choose and reuse torchrun's names, so its agent's process is part of ours.
        launch = f"{env['TORCHELASTIC_RUN_ID']} {socket.gethostname()} {os.getppid()}"
        restarts = env.get("TORCHELASTIC_RESTART_COUNT", "0")
    queued: dict[str, str | None] = {"job": None, "cluster": None, "attempt": "0"}
    if job := current.own_job():
        queued = {"job": job.id, "cluster": job.cluster, "attempt": str(job.restarts)}
    return {**queued, "launch": launch, "restarts": restarts}


def me() -> dict[str, Any]:
    return {**_process(), "user": user(), "node": current.node_name(), **attempt()}


def user() -> str:
    """The scheduler's word comes first, because in a container every user may seem to be root."""
    job = current.own_job()
    return job.user if job and job.user else str(os.getuid())


def name_of(owner: Owner | None) -> str:
    if not owner:
        return "another process"
    job = f", in job {owner['job']}" if owner.get("job") else ""
    return f"process {owner.get('pid')} on {owner.get('host')}{job}"


def is_me(owner: Owner) -> bool:
    return all(owner.get(name) == value for name, value in _process().items())


def was_restarted(theirs: Owner, ours: Owner) -> bool:
    """Whether our launcher started us in the place of that attempt."""
    return _precedes(theirs, ours, ["launch"], "restarts")


def was_requeued(theirs: Owner, ours: Owner) -> bool:
    """Whether that was an earlier run of our job."""
    return _precedes(theirs, ours, ["job", "cluster"], "attempt")


def is_in_our_table(owner: Owner) -> bool | None:
    """The kernel's word, or None if it has none. A host's name proves nothing: containers and machines share them."""
    pid = owner.get("pid")
    if owner.get("host") != socket.gethostname() or not isinstance(pid, int) or not 0 < pid < 1 << 31:
        return None
    born = _born(pid)
    recorded = owner.get("born")
    is_same = born is not None and isinstance(recorded, int | float) and abs(born - recorded) < 0.005
    if "table" not in owner:  # Some stored records name none.
        return True if is_same else None
    if owner["table"] != _table():
        return None
    if born is not None:
        return is_same
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # Where /proc is mounted with hidepid, it hides other users' processes.
        return owner.get("user") != user()
    return None


def _precedes(theirs: Owner, ours: Owner, names: list[str], count: str) -> bool:
    if not ours.get(names[0]) or any(theirs.get(name) != ours.get(name) for name in names):
        return False
    then = str(theirs.get(count))
    now = str(ours.get(count))
    return then.isdecimal() and now.isdecimal() and float(then) < float(now)


def _process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "born": _born(os.getpid()), "table": _table()}


def _table() -> str:
    """Names this process table: one of a container's own, in one boot of one machine. Empty if that is not known."""
    with swallow(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _born(pid: int) -> float | None:
    """Tells a process from a later one with its number. None if it cannot be seen."""
    if sys.platform == "linux":
        with swallow(OSError):
            return _ticks_at_birth(pid)
        return None
    import psutil

    with swallow(psutil.Error, ValueError, OverflowError):
        return psutil.Process(pid).create_time()
    return None


def _ticks_at_birth(pid: int) -> float | None:
    """They count from the boot, so setting the clock does not move them."""
    if pid == os.getpid():
        entry = "self"
    elif os.readlink("/proc/self") == str(os.getpid()):
        entry = str(pid)
    else:
        return None  # This /proc shows another table.
    fields = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
    if fields[_STATE_FIELD] == b"Z":
        return _ZOMBIE
    return float(fields[_START_FIELD])
