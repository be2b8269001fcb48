"""Starts torch's default process group among ranks that have already met."""

import os
import socket
import threading
import time
import weakref
from datetime import timedelta
from typing import Any

from .._base import exit_hooks, quick_exit, sockets
from .._base.debug import swallow
from .._base.sockets import connect_timeout
from .._base.text import warn
from .._base.waiting import Notices
from .._collective.session import Session
from .._collective.startup.rendezvous import master_port
from .._devices import accelerators
from .._watch import progress

# Rank 0's store serves the others until its process ends, even after its group is destroyed.
_stores: list[Any] = []

# This is torch's timeout for NCCL alone. A group with two backends would get gloo's, which is longer.
_GPU_TIMEOUT = 600.0
_SLOW_FIRST_SUM = 60.0
_DESTROY_SECONDS = 10.0


def beside_gloo(backend: str, device_type: str) -> str:
    """The backends to start a group with, so that a collective on a CPU tensor works as it does without GPUs."""
    if backend == accelerators.CPU.backend or device_type == accelerators.CPU.name:
        return backend
    return f"cpu:gloo,{device_type}:{backend}"


def backend_for(device_type: str, backends: str) -> str:
    """Of a group's backends, as in "cpu:gloo,cuda:nccl", the one for this type of device, or else the first."""
    by_type = dict(pair.split(":") for pair in backends.split(","))
    return by_type.get(device_type) or next(iter(by_type.values()))


def start(torch: Any, session: Session, backend: str, device: str, timeout: float | None) -> None:
    gpu = accelerators.gpu()
    joins_gpus = gpu.backend != accelerators.CPU.backend and gpu.backend in backend
    if joins_gpus and timeout is None:
        timeout = _GPU_TIMEOUT
    _choose_interface(session.address)
    dist = torch.distributed
    patience = timedelta(seconds=connect_timeout())

    def serve() -> tuple[str, int] | None:
        if session.rank != 0:
            return None
        listener = _listen(session.address)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            sockets.LOOPBACK,
            port,
            is_master=True,
            timeout=patience,
            wait_for_workers=False,
            multi_tenant=True,  # A library that later starts a group from MASTER_PORT shares this server.
            master_listen_fd=listener.detach(),
            use_libuv=_release(torch) >= (2, 8),  # In older releases, that server refuses our listener.
        )
        _stores.append(store)
        return session.address, port

    address, port = session.together("init", serve)[0]
    if session.rank != 0:
        _stores.append(dist.TCPStore(address, port, timeout=patience))
    recorded = gpu if joins_gpus else accelerators.CPU
    os.environ.update(recorded.recording_variables(os.environ))
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("nodewise", _stores[-1]),
        rank=session.rank,
        world_size=session.world_size,
        # Connecting is under this timeout too, so the ranks have just been lined up.
        timeout=None if timeout is None else timedelta(seconds=timeout),
    )
    _destroy_at_exit(dist)
    if joins_gpus and session.tree:
        _join_gpus(torch, session, device)
    # torchrun's own store is at its MASTER_PORT, and libraries will expect it there.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))


def _join_gpus(torch: Any, session: Session, device: str) -> None:
    """Make a first all-reduce, and wait for it. A broken network then shows here, and not on a line of the script.

    It also shows torch this rank's GPU, which its barrier would otherwise guess from the rank. `device_id` would
    do that too, but changes how every later group is made.
    """
    done = threading.Event()

    def report_wait() -> None:
        notices = Notices(_SLOW_FIRST_SUM)
        start = time.monotonic()
        while not done.wait(_SLOW_FIRST_SUM / 10):
            waited = time.monotonic() - start
            if notices.is_due(waited):
                warn(
                    f"nw.init() has waited {waited:.0f} s for the GPUs' first all-reduce, so the network between "
                    "them may be broken. Run `nodewise doctor` in such a job, or set NCCL_DEBUG=INFO."
                )

    if session.rank == 0:
        threading.Thread(target=report_wait, name="nodewise-first-sum", daemon=True).start()
    progress.discount_reduction()
    try:
        torch.distributed.all_reduce(torch.zeros(1, device=device))
        accelerators.gpu().synchronize()
    except RuntimeError as error:
        error.add_note("This was the GPUs' first all-reduce. Run `nodewise doctor`, or set NCCL_DEBUG=INFO.")
        raise
    finally:
        done.set()


def _release(torch: Any) -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def _destroy_at_exit(dist: Any) -> None:
    """NCCL warns of a leak if the group is left as it is.

    Destroying it may wait for peers, so a thread does that. It starts now, because Python may allow none at exit.
    """
    group = weakref.ref(dist.group.WORLD)
    asked = threading.Event()
    script = quick_exit.script_frame()

    def destroy() -> None:
        asked.wait()
        with swallow(Exception):
            if dist.is_initialized() and dist.group.WORLD is group():
                dist.destroy_process_group()

    def ask() -> None:
        if not exit_hooks.has_failed():
            asked.set()
            thread.join(_DESTROY_SECONDS)
            if thread.is_alive():
                # If it came back from torch while Python shuts down, the process would abort.
                quick_exit.after_handlers(script)

    thread = threading.Thread(target=destroy, name="nodewise-group", daemon=True)
    thread.start()
    exit_hooks.at_exit(ask, last=True)


def adopt(session: Session) -> None:
    """The script started the group. Fill in the meeting place, if it used none."""

    def offer() -> tuple[str, int] | None:
        if session.rank != 0:
            return None
        with _listen(session.address) as listener:
            return session.address, listener.getsockname()[1]

    address, port = session.together("init", offer)[0]
    os.environ.setdefault("MASTER_ADDR", address)
    os.environ.setdefault("MASTER_PORT", str(port))


def _listen(address: str) -> socket.socket:
    """On MASTER_PORT if that is free. The store has no authentication, so on loopback where that will do."""
    local = sockets.is_loopback(address)
    with swallow(OSError):
        return sockets.listen(master_port(os.environ) or 0, local=local)
    return sockets.listen(local=local)


def _choose_interface(address: str) -> None:
    """Left alone, gloo listens where the host's name resolves to, which is loopback on many systems."""
    interfaces = sockets.interfaces()
    # A loopback interface is never the user's choice for several nodes: it is ours, from a parent process.
    chosen = os.environ.get("GLOO_SOCKET_IFNAME")
    if address in interfaces and chosen in (None, "", interfaces.get(sockets.LOOPBACK)):
        os.environ["GLOO_SOCKET_IFNAME"] = interfaces[address]
