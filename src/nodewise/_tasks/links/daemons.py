"""The programs of a run's own Dask cluster: the scheduler beside the caller, and one Dask worker on each node.

The run's keys reach a worker on its standard input. Each program ends when the caller does, but for a worker job
that waits for the map's next driver.
"""

import asyncio
import gc
import json
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import Any, NoReturn
from urllib.parse import urlsplit

from ..._base import sockets
from ..._base.debug import is_debugging, swallow
from ..._base.own_process import allow_open_files
from ..._placement.cpus import usable_cpus
from ..._recovery import requeue, sentinel
from ..._recovery.background import in_background
from ..._schedulers import current
from ..._schedulers.container import Container
from ..._stopping import signals
from . import dask_private, own_cluster, tls
from .held_output import HeldStream

_MOST_FILES = 65_536
_scratch: list[str] = []  # Dask's folder, once there is one
_TIME_TO_RECORD = 2.0  # A job that outlives its drivers keeps its last results for so many seconds.
_is_orphaned = threading.Event()
_silence = sentinel.Silence()  # of the caller's node
_held: list[HeldStream] = []
_closing: set[asyncio.Future[Any]] = set()  # The event loop itself keeps no task alive.


def scheduler() -> None:
    """Once it listens, it prints a line with the credentials: the run's keys, and where to connect."""
    signals.ignore()  # The caller still needs it to collect what has finished.
    signal.signal(signal.SIGHUP, lambda *_: _exit(0))
    threading.Thread(target=_exit_with_input, name="nodewise-input", daemon=True).start()
    allow_open_files(_MOST_FILES)  # Each node takes about four, and the usual limit is 1,024.
    keys = tls.new_keys()
    distributed = _load_dask()
    # Each address is named. Given a wildcard, Dask looks for its own address by a route to the internet.
    hosts = [sockets.LOOPBACK, *_own_addresses()]

    async def serve() -> None:
        server = await dask_private.without_http(distributed.Scheduler)(
            host=[_bracketed(host) for host in hosts],
            port=[0 for _ in hosts],
            protocol="tls",
            security=tls.security(keys),
            dashboard=False,
        )
        addresses = [urlsplit(listener.listen_address) for listener in server.listeners]
        ports = {address.hostname: address.port for address in addresses}
        places = [(host, ports[host]) for host in hosts]
        print(json.dumps({**keys, "places": places, "host": socket.gethostname()}), flush=True)
        await server.finished()

    try:
        asyncio.run(serve())
    except Exception:
        traceback.print_exc()
    _exit(1)


def worker_job() -> None:
    """What a job of `nw.Slurm` runs: a worker here, or a step with one on each of its nodes."""
    signals.install()
    allocation = current.allocation()
    assert allocation
    credentials = json.load(sys.stdin)
    credentials["cpus"] = dict(zip(allocation.hosts, allocation.cpus, strict=True))
    container = Container(*credentials.get("container", []))
    if len(allocation.hosts) == 1 and not container.is_given:
        _work(credentials)
    step = allocation.inside(container).step(own_cluster.command("worker"))
    with tempfile.TemporaryFile("w+") as file:
        print(json.dumps(credentials), file=file)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    os.execvpe(step.argv[0], step.argv, step.env)


def worker() -> None:
    """One node's copy in a step."""
    signals.install()
    signal.signal(signal.SIGINT, lambda *_: None)
    _load_dask()  # The scheduler is starting meanwhile.
    line = sys.stdin.readline()
    if not line:
        _exit(0)
    credentials = json.loads(line)
    if credentials.get("shares_the_job"):  # Then the step is the caller's child, and our input is its pipe.
        threading.Thread(target=_exit_with_input, name="nodewise-input", daemon=True).start()
        if credentials["host"] != socket.gethostname() and requeue.batch_job():
            _held.extend(HeldStream(stream, _silence) for stream in (1, 2))
    _work(credentials)


def leave() -> None:
    """The caller runs this on a worker that it needs no more. The answer goes out first."""
    from . import dask_calls

    def exit_unless_orphaned() -> None:
        if not _is_orphaned.is_set():
            if dask_calls.keeper:  # The driver may not have asked for all that an earlier one gave us.
                dask_calls.keeper.store_results()
            _exit(0)

    delay = _TIME_TO_RECORD if dask_calls.keeper else 0.05
    asyncio.get_running_loop().call_later(delay, exit_unless_orphaned)


def _work(credentials: dict[str, Any]) -> NoReturn:
    async def serve(lifeline: socket.socket) -> None:
        watched = lifeline, lifeline.getpeername()[:2], credentials
        threading.Thread(
            target=_exit_with_caller, args=watched, name="nodewise-lifeline", daemon=True
        ).start()
        server = await _dask_worker(lifeline, credentials)
        await server.finished()

    try:
        asyncio.run(
            _serve_each_driver(credentials) if "succession" in credentials else serve(_reach(credentials))
        )
    except Exception as error:
        _say_cannot_join(error)
        _exit(1)
    _exit(0)


def _say_cannot_join(error: Exception) -> None:
    print(f"nodewise: {socket.gethostname()} cannot join the run: {error}", file=sys.stderr)


def _dask_worker(lifeline: socket.socket, credentials: dict[str, Any]) -> Any:
    """Awaiting it starts it."""
    host, port = lifeline.getpeername()[:2]
    return dask_private.without_http(_load_dask().Worker)(
        f"tls://{_bracketed(host)}:{port}",
        host=_bracketed(lifeline.getsockname()[0]),
        protocol="tls",
        security=tls.security(credentials),
        nthreads=credentials["cpus"].get(current.node_name()) or usable_cpus(),
        memory_limit=0,
        data={},
        dashboard=False,
        local_directory=_scratch[0],
    )


async def _serve_each_driver(credentials: dict[str, Any]) -> NoReturn:
    """Each driver has a Dask cluster of its own, and so gets a new Dask worker. The pool stays."""
    _load_dask()
    from ..workers.keeper import Keeper
    from . import dask_calls, orphan

    driver: dict[str, Any] | None = orphan.latest_address(credentials) or credentials
    assert driver
    keeper = dask_calls.keeper = Keeper(len(credentials["cpus"]), orphan.driver_in(driver))
    status = 0
    while driver:
        patience = sockets.connect_timeout()
        try:
            await _serve_driver(driver)
            status = 0
        except OSError as error:
            status = 1
            if not isinstance(error, ConnectionRefusedError) or not orphan.latest_address(driver):
                _say_cannot_join(error)
            if not isinstance(error, ConnectionRefusedError) and orphan.is_driver_running(driver):
                patience = sockets.lost_after()  # It is probably behind a firewall.
        _is_orphaned.set()
        dask_calls.forget_driver()
        driver = await orphan.await_driver(keeper, driver, patience)
        _is_orphaned.clear()
    _exit(status)


async def _serve_driver(credentials: dict[str, Any]) -> None:
    """Returns when the driver is gone, at whatever moment that is."""
    lifeline = await asyncio.to_thread(_reach, credentials)
    place = lifeline.getpeername()[:2]
    server = _dask_worker(lifeline, credentials)
    starting = asyncio.ensure_future(server.start())
    await asyncio.wrap_future(
        in_background("nodewise-lifeline", lambda: sentinel.is_lost(lifeline, place, 0))
    )
    starting.cancel()
    # Dask's own shutdown may wait for the peer that is gone, so it is left to end in its own time.
    closing = asyncio.ensure_future(server.close(timeout=1, executor_wait=False))
    _closing.add(closing)
    closing.add_done_callback(_closing.discard)


def _load_dask() -> Any:
    """Import and configure Dask, and give it a scratch folder of its own."""
    if _scratch:
        return sys.modules["distributed"]
    _scratch.append(tempfile.mkdtemp(prefix="nodewise-"))
    gc.disable()  # The import makes many objects and no garbage.
    import dask
    import distributed

    from . import dask_calls  # noqa: F401  (The caller's first call need not wait for it.)

    gc.freeze()
    gc.enable()
    dask.config.set(
        {
            "temporary-directory": _scratch[0],
            "distributed.worker.use-file-locking": False,
            # The caller decides when a node is lost, and sooner.
            "distributed.scheduler.worker-ttl": None,
            "distributed.comm.timeouts.tcp": max(60, 3 * int(sockets.lost_after())),
            "distributed.comm.socket-backlog": 65535,  # All nodes connect at once.
            "distributed.scheduler.idle-timeout": None,
            "distributed.scheduler.work-stealing": False,
            "distributed.scheduler.active-memory-manager.start": False,
            "distributed.scheduler.reuse-broadcast-comm": True,
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.worker.profile.enabled": False,
            "distributed.diagnostics.nvml": False,  # It would hold memory on a task's GPU.
            "distributed.admin.tick.interval": "500ms",
            "distributed.admin.system-monitor.interval": "60s",
        }
    )
    # Dask takes our way of ending for an error, so even its warnings would mislead anyone but a maintainer.
    logging.disable(logging.INFO if is_debugging() else logging.CRITICAL)
    return distributed


def _own_addresses() -> list[str]:
    """The one that this machine's name stands for comes first."""
    addresses = sockets.whereabouts()[1:]
    addresses = [host for host in addresses if ":" not in host] or addresses  # IPv4, if there is any
    with swallow(OSError):
        named = socket.gethostbyname(socket.gethostname())
        addresses.sort(key=lambda host: host != named)
    return addresses


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _reach(credentials: dict[str, Any]) -> socket.socket:
    """A connection to the scheduler, by the first of its addresses that answers."""
    places = credentials["places"]
    if credentials["host"] != socket.gethostname():
        places = [(host, port) for host, port in places if host != sockets.LOOPBACK]
    try:
        return sockets.reach(places)
    except OSError as error:
        tried = ", ".join(f"{host}:{port}" for host, port in places) or "any address"
        has_ended = "The run may have ended. " if isinstance(error, ConnectionRefusedError) else ""
        raise (ConnectionRefusedError if has_ended else OSError)(
            f"it cannot reach the caller on {credentials['host']} at {tried} ({error.strerror or error}). "
            f"{has_ended}If a firewall guards that machine, run the script in a batch job, or on one of the hosts."
        ) from None


def _exit_with_input() -> None:
    while os.read(0, 4096):
        pass
    _exit(0)


def _exit_with_caller(lifeline: socket.socket, place: tuple[str, int], credentials: dict[str, Any]) -> None:
    """An idle connection to the scheduler shows when it has ended, and when the caller's node has gone off."""
    turn = current.node_number() if credentials.get("shares_the_job") else 0
    if not sentinel.is_lost(lifeline, place, turn, _silence):
        _exit(0)
    if credentials.get("shares_the_job"):
        _tidy_up()
        sentinel.become(place, turn)
    print(
        f"nodewise: {socket.gethostname()} has lost the caller's node, {credentials['host']}.",
        file=sys.stderr,
    )
    _exit(1)


def _exit(status: int) -> NoReturn:
    # Dask's own shutdown waits for peers that may be gone. The pool's reaper ends any worker that is left.
    _tidy_up()
    os._exit(status)


def _tidy_up() -> None:
    for stream in _held:
        stream.restore()
    for folder in _scratch:
        shutil.rmtree(folder, ignore_errors=True)
