"""Whether a node has a fast network, and whether NCCL took it."""

import contextlib
import os
import re
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .._base.debug import swallow

SOCKETS = "Socket"  # NCCL's name for plain TCP


def rdma_devices(root: Path = Path("/")) -> list[str]:
    """The InfiniBand, RoCE and EFA adapters that have a port up."""
    names = set()
    for state in root.glob("sys/class/infiniband/*/ports/*/state"):
        with swallow(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:  # as in "4: ACTIVE"
                names.add(state.parents[2].name)
    return sorted(names)


def lockable_memory() -> int | None:
    """`ulimit -l` in bytes, or None if it is unlimited."""
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if soft == resource.RLIM_INFINITY else soft


@contextlib.contextmanager
def nccl_log() -> Iterator[Callable[[], str | None]]:
    """Around NCCL's first use. Yields a call that names the network which it took, since only its log tells.

    A log that the user has asked for is left alone, and the network is then unknown.
    """
    is_users = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    if is_users or "NCCL_DEBUG_FILE" in os.environ:
        yield lambda: None
        return
    with tempfile.NamedTemporaryFile("r", prefix="nodewise-", errors="replace") as log, _output_aside():
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=log.name)
        try:
            yield lambda: _network_in(log.read())
        finally:
            log.seek(0)
            sys.stderr.writelines(line for line in log if "NCCL WARN" in line)


def _network_in(log: str) -> str | None:
    found = re.search(r"NCCL INFO Using network (.+)", log)
    return found[1].strip() if found else None


@contextlib.contextmanager
def _output_aside() -> Iterator[None]:
    """With a log, older releases of NCCL also print their version, which is no part of a report in JSON."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)
