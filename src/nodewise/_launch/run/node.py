"""What an agent needs to know about its node, and to do to it."""

import contextlib
import importlib
import os
import random
import re
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._control import net
from ..._control.meeting import master_port
from ..._errors import BadValue
from ..._placement.cpus import usable_cpus
from ..._placement.detect import without_launcher
from ..._placement.gpus import visible_gpus
from ..._placement.slurm import step_name
from .bootstrap import SPAWNED, search_folder

_PR_SET_CHILD_SUBREAPER = 36


def prepare(options: dict[str, Any], node: int, command: list[str]) -> dict[str, Any]:
    """Set up what this node's ranks will inherit, and describe the node."""
    host = os.environ.get("NODEWISE_HOST") or socket.gethostname()
    if command[0] not in ("-m", SPAWNED) and not os.path.isfile(command[0]):
        raise BadValue(f"{os.path.abspath(command[0])} is not there. Put it on storage that all nodes share.")
    simulated = options["simulated"]
    gpus = visible_gpus() if simulated > 1 or not options["per_node"] else []
    if simulated > 1 and len(gpus) >= simulated:
        gpus = gpus[node::simulated][: len(gpus) // simulated]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    count = options["per_node"] or len(gpus) or 1
    cpus = str(max(1, usable_cpus() // simulated // count))
    os.environ.setdefault("OMP_NUM_THREADS", cpus)
    if simulated > 1:
        os.environ["NODEWISE_CPUS"] = cpus
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 3 * count + 64:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3 * count + 64, hard))
    _preload(options["preload"], command)
    address = os.environ.get("SLURMD_NODENAME", host) if options["node"] is None else net.LOOPBACK
    return {"host": host, "count": count, "address": address, "port": _free_port() if node == 0 else None}


def _preload(modules: list[str], command: list[str]) -> None:
    sys.path.insert(0, search_folder(command))
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise BadValue(
                f"--preload {module} failed: {error}. Install it, or leave the option out."
            ) from None
        torch = sys.modules.get("torch")
        if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
            raise BadValue(
                f"--preload {module} started a thread or CUDA, and neither survives the fork that makes the ranks. "
                "Leave it out of --preload."
            )


def _free_port() -> int:
    # Below the ephemeral range, so that no outgoing connection takes it before rank 0 does.
    for port in [master_port(os.environ), *random.sample(range(10000, 20000), 100)]:
        with contextlib.suppress(OSError), socket.socket() as probe:
            if port:
                probe.bind(("", port))
                return port
    raise BadValue("No port from 10000 to 19999 is free. Set MASTER_PORT to one that is.")


def rank_environments(plan: dict[str, Any], node: int) -> Iterator[tuple[int, dict[str, str]]]:
    counts = plan["counts"]
    common = {**without_launcher(os.environ, keep_slurm=True), **plan["env"]}
    for local in range(counts[node]):
        rank = sum(counts[:node]) + local
        numbers = {
            "RANK": rank,
            "WORLD_SIZE": sum(counts),
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": counts[node],
            "NODE_RANK": node,
            "NODEWISE_RUN_NODES": len(counts),
            "NODEWISE_RUN_STEP": step_name(os.environ),
        }
        yield rank, {**common, **{name: str(value) for name, value in numbers.items()}}


def call_file(call: str) -> int:
    with tempfile.TemporaryFile() as file:
        file.write(call.encode())
        file.seek(0)
        return os.dup(file.fileno())


def reseed() -> None:
    """Forked ranks would otherwise all draw the same numbers. Python's own generator sees to itself."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def handles(pid: int, number: int) -> bool:
    """Whether a process has a handler for a signal. Where that cannot be known, yes."""
    with contextlib.suppress(OSError):
        if caught := re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return True


def adopt_orphans() -> None:
    """So that a process which leaves its rank's group is still found at the end."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_descendants() -> None:
    """First by asking: multiprocessing's tracker ignores that, and frees shared memory once the rest have gone."""
    import psutil

    for number, patience in (signal.SIGTERM, 1), (signal.SIGKILL, 10):
        deadline = time.monotonic() + patience
        while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            time.sleep(0.01)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


def remove_pretend_disk() -> None:
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
    with contextlib.suppress(OSError):  # the last node's agent succeeds
        os.rmdir(os.path.dirname(os.environ["TMPDIR"]))
