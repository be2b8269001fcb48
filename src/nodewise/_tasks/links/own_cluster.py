"""The caller's side of a run's own Dask cluster: the scheduler's process, and a client."""

import contextlib
import json
import signal
import subprocess
from collections.abc import Callable, Sequence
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


def start_daemon(
    stack: contextlib.ExitStack,
    name: str,
    *,
    prefix: Sequence[str] = (),
    if_killed: int = signal.SIGHUP,
    grace: Callable[[], float] = lambda: 1,
    **options: Any,
) -> Any:
    """Start a program of `daemons`. It ends with `stack`, and gets the signal `if_killed` if we are."""

    def end() -> None:
        for pipe in process.stdin, process.stdout:
            with swallow(OSError):
                pipe and pipe.close()
        end_tree(process, grace())
        reaper.forget(process.pid)

    reaper = stack.enter_context(Reaper())
    argv = [*prefix, *python_running("_tasks.links.daemons", name)]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True, **options)
    reaper.watch(process.pid, if_killed)
    stack.callback(end)
    return process


def start_scheduler(stack: contextlib.ExitStack, hand_over: Callable[[dict[str, Any]], object]) -> Any:
    """Returns a client. Long before that, `hand_over` gets the credentials with which workers join."""
    scheduler = start_daemon(stack, "scheduler", stdout=subprocess.PIPE)
    if line := scheduler.stdout.readline():
        hand_over(credentials := json.loads(line))
    import distributed  # while the scheduler does, and the workers start

    if not scheduler.stdout.readline():
        raise NodewiseError("Dask's scheduler did not start. Its own message is above.")

    def close() -> None:
        with swallow(Exception):
            client.close(timeout=2)

    address = "tls://{}:{}".format(*credentials["places"][0])
    client = distributed.Client(address, security=tls.security(credentials), set_as_default=False)
    stack.callback(close)
    return client
