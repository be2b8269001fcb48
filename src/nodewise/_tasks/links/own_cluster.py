"""The caller's side of a run's own Dask cluster: the scheduler's process, and a client."""

import contextlib
import json
import signal
import subprocess
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ..._base.arguments import require
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.processes import Reaper, end_tree, python_running
from . import tls


def require_dask(needed_by: str) -> None:
    """Without importing it, which is better done while the scheduler starts."""
    for module in "distributed", "cryptography":
        if not find_spec(module):
            require(module, "dask", needed_by)


def command(name: str) -> list[str]:
    """What runs a program of `daemons`."""
    return python_running("_tasks.links.daemons", name)


def look_after(
    stack: contextlib.ExitStack,
    process: subprocess.Popen[bytes],
    *,
    end: Callable[[], object],
    if_killed: int,
) -> None:
    """Have a process that leads a session end with `stack`: its pipes close, and then `end` is called.

    If we are killed, it gets the signal `if_killed`.
    """

    def close() -> None:
        for pipe in process.stdin, process.stdout:
            if pipe:
                with swallow(OSError):
                    pipe.close()
        end()
        reaper.forget(process.pid)

    reaper = stack.enter_context(Reaper())
    reaper.watch(process.pid, if_killed)
    stack.callback(close)


def start_scheduler(stack: contextlib.ExitStack, hand_over: Callable[[dict[str, Any]], object]) -> Any:
    """Returns a client. Before that connects, `hand_over` gets the credentials with which workers join."""
    scheduler = subprocess.Popen(
        command("scheduler"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )
    look_after(stack, scheduler, end=lambda: end_tree(scheduler, grace=1), if_killed=signal.SIGHUP)
    import distributed  # This takes as long as the scheduler's own start, so the two overlap.

    assert scheduler.stdout
    line = scheduler.stdout.readline()
    if not line:
        raise NodewiseError("Dask's scheduler did not start. Its own message is above.")
    credentials = json.loads(line)
    hand_over(credentials)

    def close() -> None:
        with swallow(Exception):
            client.close(timeout=2)

    host, port = credentials["places"][0]
    client = distributed.Client(
        f"tls://{host}:{port}", security=tls.security(credentials), set_as_default=False
    )
    stack.callback(close)
    return client
