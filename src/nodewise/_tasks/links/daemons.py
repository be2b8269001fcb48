"""The programs of a run's own Dask cluster: the scheduler beside the caller, and one Dask worker on each node.

The run's keys reach a worker on its standard input. Each program ends when the caller does.
"""

import asyncio
import gc
import importlib
import json
import logging
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
from typing import Any, NoReturn

from ..._base import sockets
from ..._base.debug import swallow
from ..._base.processes import python_running
from ..._base.variables import number
from ..._schedulers.slurm.allocation import allocation
from ..._schedulers.slurm.srun import per_node_step
from ..._stopping import signals
from ..._watch.lost_node import requeue_if_first_node_is_lost
from . import tls

_MOST_FILES = 65_536
_scratch: list[str] = []  # Dask's folder, once there is one


def scheduler() -> None:
    signals.ignore()  # the caller still needs it to collect what has finished
    signal.signal(signal.SIGHUP, lambda *_: _exit(0))
    threading.Thread(target=_exit_with_input, daemon=True).start()
    # Each node takes about four files, and the usual limit is 1,024.
    files, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with swallow(ValueError, OSError):
        files = max(files, _MOST_FILES if ceiling == resource.RLIM_INFINITY else min(ceiling, _MOST_FILES))
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, ceiling))
    # The ports open before Dask is loaded, so that jobs can be submitted meanwhile. Each address is named: given a
    # wildcard, Dask looks for its own address by a route to the internet.
    listeners = {host: _listen(host) for host in (sockets.LOOPBACK, *_own_addresses())}
    places = [(host, listener.getsockname()[1]) for host, listener in listeners.items()]
    keys = tls.new_keys()
    print(json.dumps({**keys, "places": places, "host": socket.gethostname()}), flush=True)
    distributed = _load_dask()
    # Dask takes no open socket. If it stopped calling this, it would fail to bind those ports, and say so.
    vars(sys.modules["tornado.netutil"])["bind_sockets"] = lambda _, address, **__: [listeners[address]]

    async def serve() -> None:
        server = await _without_http(distributed.Scheduler)(
            host=[_bracketed(host) for host, _ in places],
            port=[port for _, port in places],
            protocol="tls",
            security=tls.security(keys),
            dashboard=False,
        )
        print("ready", flush=True)
        await server.finished()

    asyncio.run(serve())
    _exit(1)


def worker_job() -> None:
    """What a job of `nw.Slurm` runs: a worker here, or a step with one on each of its nodes."""
    signals.install()
    job = allocation(os.environ)
    assert job
    credentials = json.load(sys.stdin) | {"cpus": dict(zip(job.hosts, job.cpus, strict=True))}
    if len(job.hosts) == 1:
        _work(credentials)
    argv, env = per_node_step(job, options=["--input=all"])
    with tempfile.TemporaryFile("w+") as file:
        print(json.dumps(credentials), file=file)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    os.execvpe(argv[0], [*argv, *python_running("_tasks.links.daemons", "worker")], env)


def worker() -> None:
    """One task of a job step."""
    signals.install()
    signal.signal(signal.SIGINT, lambda *_: None)
    _load_dask()  # while the scheduler starts
    if not (line := sys.stdin.readline()):
        _exit(0)
    credentials = json.loads(line)
    if credentials.get("shares_the_job"):  # then srun is the caller's child, and our input is its pipe
        threading.Thread(target=_exit_with_input, daemon=True).start()
    _work(credentials)


def outlive_caller() -> None:
    """A worker becomes this when it has lost the caller's node. Slurm would leave the job running, and idle."""

    def is_back() -> bool:
        try:
            sockets.connect(sys.argv[1], int(sys.argv[2]), 1).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return True

    import psutil

    psutil.wait_procs(psutil.Process().children(), timeout=10)  # the pool's, or they would stay as zombies
    requeue_if_first_node_is_lost(turn=max(0, (number(os.environ, "SLURM_NODEID") or 0) - 1), is_back=is_back)
    sys.exit(1)


def leave() -> None:
    """The caller runs this on a worker that it needs no more. The answer goes out first."""
    asyncio.get_running_loop().call_later(0.05, _exit, 0)


def _work(credentials: dict[str, Any]) -> NoReturn:
    async def serve(lifeline: socket.socket) -> None:
        (host, port), own = lifeline.getpeername()[:2], lifeline.getsockname()[0]
        threading.Thread(target=_exit_with_caller, args=[lifeline, credentials], daemon=True).start()
        server = await _without_http(_load_dask().Worker)(
            f"tls://{_bracketed(host)}:{port}",
            host=_bracketed(own),
            protocol="tls",
            security=tls.security(credentials),
            nthreads=credentials["cpus"].get(os.environ.get("SLURMD_NODENAME"))
            or number(os.environ, "SLURM_CPUS_ON_NODE"),
            memory_limit=0,
            data={},
            dashboard=False,
            local_directory=_scratch[0],
        )
        await server.finished()

    try:
        asyncio.run(serve(_reach(credentials)))
    except Exception as error:
        print(f"nodewise: {socket.gethostname()} cannot join the run: {error}", file=sys.stderr)
        _exit(1)
    _exit(0)


def _load_dask() -> Any:
    """Import and configure Dask, and give it a scratch folder of its own."""
    if _scratch:
        return sys.modules["distributed"]
    _scratch.append(tempfile.mkdtemp(prefix="nodewise-"))
    # Only bytes pass through these programs, and they show no page. Dask would spend half of its start-up on these
    # optional modules, on reading its defaults with the slower of YAML's parsers, and on collecting garbage.
    unused: dict[str, Any] = dict.fromkeys(
        {"numpy", "pandas", "scipy", "pyarrow", "jinja2"} - sys.modules.keys()
    )
    sys.modules.update(unused)
    yaml = vars(importlib.import_module("yaml"))
    yaml["SafeLoader"] = yaml.get("CSafeLoader", yaml["SafeLoader"])
    gc.disable()
    import dask
    import distributed

    from . import dask_calls  # noqa: F401  (the caller's first call need not wait for it)

    gc.freeze()
    gc.enable()
    dask.config.set(
        {
            "temporary-directory": _scratch[0],
            "distributed.worker.use-file-locking": False,
            # The caller decides when a node is lost, and sooner.
            "distributed.scheduler.worker-ttl": None,
            "distributed.comm.timeouts.tcp": max(60, 3 * int(sockets.lost_after())),
            "distributed.scheduler.idle-timeout": None,
            "distributed.scheduler.work-stealing": False,
            "distributed.scheduler.active-memory-manager.start": False,
            "distributed.scheduler.reuse-broadcast-comm": True,
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.worker.profile.enabled": False,
            "distributed.diagnostics.nvml": False,  # it would hold memory on a task's GPU
            "distributed.admin.tick.interval": "500ms",
            "distributed.admin.system-monitor.interval": "60s",
        }
    )
    logging.disable(logging.CRITICAL)
    return distributed


def _without_http(server: Any) -> Any:
    """Even with no dashboard, Dask would open an HTTP port that asks for no certificate."""
    return type(server.__name__, (server,), {"start_http_server": lambda *_, **__: None})


def _own_addresses() -> list[str]:
    """The one that this machine's name stands for comes first."""
    addresses = sockets.whereabouts()[1:]
    addresses = [host for host in addresses if ":" not in host] or addresses  # IPv4, if there is any
    with swallow(OSError):
        named = socket.gethostbyname(socket.gethostname())
        addresses.sort(key=lambda host: host != named)
    return addresses


def _listen(host: str) -> socket.socket:
    listener = socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=65535
    )
    listener.setblocking(False)
    return listener


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _reach(credentials: dict[str, Any]) -> socket.socket:
    """A connection to the scheduler, by the first of its addresses that answers."""
    is_here = credentials["host"] == socket.gethostname()
    places = credentials["places"][0 if is_here else 1 :]  # the first is loopback
    try:
        return sockets.reach(places)
    except OSError as error:
        tried = ", ".join(f"{host}:{port}" for host, port in places) or "any address"
        has_ended = "The run may have ended. " if isinstance(error, ConnectionRefusedError) else ""
        raise OSError(
            f"it cannot reach the caller on {credentials['host']} at {tried} ({error.strerror or error}). "
            f"{has_ended}If a firewall guards the login node, run the script in a batch job."
        ) from None


def _exit_with_input() -> None:
    while os.read(0, 4096):
        pass
    _exit(0)


def _exit_with_caller(lifeline: socket.socket, credentials: dict[str, Any]) -> None:
    """An idle connection to the scheduler shows when it has ended, and when the caller's node has gone off."""
    place = lifeline.getpeername()[:2]
    while not sockets.is_lost_with(lifeline):
        lifeline.close()
        try:
            lifeline = sockets.reach([place])  # something between us may have closed it
        except OSError:
            _exit(0)
    if credentials.get("shares_the_job"):
        # As a new program it holds nothing open, so the pool's reaper ends the tasks meanwhile.
        shutil.rmtree(_scratch[0], ignore_errors=True)
        os.execv(
            sys.executable, [*python_running("_tasks.links.daemons", "outlive_caller"), *map(str, place)]
        )
    print(
        f"nodewise: {socket.gethostname()} has lost the caller's node, {credentials['host']}.",
        file=sys.stderr,
    )
    _exit(1)


def _exit(status: int) -> NoReturn:
    # Dask's own shutdown waits for peers that may be gone. The pool's reaper ends any worker that is left.
    for folder in _scratch:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)
