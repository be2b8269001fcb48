"""Starts torch's default process group among ranks that have already met."""

import os
import socket
import threading
import weakref
from datetime import timedelta
from typing import Any

from .._base import exit_hooks, sockets
from .._base.debug import swallow
from .._base.sockets import connect_timeout
from .._collective.session import Session
from .._collective.startup.rendezvous import master_port
from .._devices import accelerators

# Rank 0's store serves the others until its process ends, even after its group is destroyed.
_stores: list[Any] = []


def start(torch: Any, session: Session, backend: str, device: str, timeout: float | None) -> None:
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
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("nodewise", _stores[-1]),
        rank=session.rank,
        world_size=session.world_size,
        # Connecting is under this timeout too, so the ranks have just been lined up.
        timeout=None if timeout is None else timedelta(seconds=timeout),
    )
    _destroy_at_exit(dist)
    if backend == accelerators.gpu().backend and session.tree:
        # Until a collective has shown it this rank's GPU, torch's barrier guesses one from the rank. `device_id`
        # would tell it too, but also changes how every later group is made.
        dist.all_reduce(torch.zeros(1, device=device))
    # torchrun's own store is at its MASTER_PORT, and libraries will expect it there.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))


def _release(torch: Any) -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def _destroy_at_exit(dist: Any) -> None:
    """NCCL warns of a leak if the group is left as it is.

    Destroying it may wait for peers, so a thread does that. It starts now, because Python may allow none at exit.
    """
    group = weakref.ref(dist.group.WORLD)
    asked = threading.Event()

    def destroy() -> None:
        asked.wait()
        with swallow(Exception):
            if dist.is_initialized() and dist.group.WORLD is group():
                dist.destroy_process_group()

    def ask() -> None:
        if not exit_hooks.has_failed():
            asked.set()
            thread.join(10)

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
