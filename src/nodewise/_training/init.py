"""`init`: connects, picks the device, starts torch's group, and says where this rank stands."""

import os
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._base.arguments import optional_seconds, require
from .._base.debug import swallow
from .._base.errors import BadValue, NodewiseError
from .._base.exit_hooks import per_process
from .._base.text import warn
from .._base.variables import text
from .._collective import identity, session
from .._collective.alone import is_alone
from .._collective.leaving import arm_watchdog
from .._collective.startup.rendezvous import master_port, parse_rendezvous
from .._devices import accelerators
from .._devices.choice import BACKENDS, DEVICES, choose_backend, select_device
from .._devices.protocol import RankDevice
from .._placement.cpus import cpu_share
from .._placement.placement import Placement
from .._schedulers import current as scheduler
from .._schedulers.own_gpus import hide_others_gpus
from .._watch import device_clock
from . import process_group

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Job(Placement):
    """Where this rank stands, with every rank and node field known. `nw.init()` returns it.

    Besides the fields of a `Placement`, it has its `host`, its share of the node's `cpus`, its `device`, and the
    process group's `backend`.
    """

    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    host: str
    cpus: int
    device: "torch.device"
    backend: str

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def is_node_leader(self) -> bool:
        """Whether this is its node's first rank."""
        return self.local_rank == 0


@dataclass
class _InitState:
    job: Job | None = None
    backends: str = ""  # what torch's group is started with
    lock: Any = field(default_factory=threading.Lock)


_state = per_process(_InitState())


def current_job() -> Job | None:
    """What `init` returned in this process, if it has been called."""
    return _state.job


def init(
    *,
    device: str = "auto",
    backend: str = "auto",
    group_timeout: float | None = None,
    rendezvous: str | None = None,
    watchdog: float | None = 30,
) -> Job:
    """Connect the ranks, pick this one's device, and start or adopt torch's default process group.

    Every rank must call it. A second call returns the same job. It exports RANK, MASTER_ADDR and their kin
    for other libraries, and sets torch's threads to `job.cpus` unless OMP_NUM_THREADS says otherwise.

    Args:
        device: "auto", "cpu" or "cuda", or "mps" in a job of one rank.
        backend: "auto", "gloo" or "nccl".
        group_timeout: The seconds that torch's own collectives may take. It does not limit nodewise's waits.
        rendezvous: Where the ranks meet, `tcp://HOST:PORT` or `file://FOLDER`. The default is
            `NODEWISE_RENDEZVOUS`, or else what the launcher says.
        watchdog: If another rank is gone without a clean finish, and this many seconds later this one has neither
            raised `RankLost` nor ended, it prints the cause and exits with status 1. `None` turns that off.
    """
    _check_choice(device, "device", DEVICES)
    _check_choice(backend, "backend", BACKENDS)
    group_timeout = optional_seconds(group_timeout, "group_timeout")
    watchdog = optional_seconds(watchdog, "watchdog")
    master_port(os.environ)
    if rendezvous is not None:
        parse_rendezvous(rendezvous, "rendezvous")
    with _state.lock:
        job = current_job()
        if is_alone() and job:
            return job
        if is_alone() and identity.locate().world_size != 1:
            raise NodewiseError(
                "The first nw.init() is inside nw.once, nw.first or nw.alone, where the other ranks cannot "
                "join it. Call it earlier, on every rank."
            )
        ranks = session.current(rendezvous=rendezvous)
        if job:
            if not identity.live_group():  # The script has destroyed it.
                process_group.start(_torch(), ranks, _state.backends, str(job.device), group_timeout)
            return job
        if ranks.tree and watchdog is not None:
            arm_watchdog(ranks.tree, ranks.hosts, watchdog)
        _state.job = _start(ranks, str(device), str(backend), group_timeout)
        return _state.job


def _check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if str(value) not in choices:
        raise BadValue(f"{name}={value!r} is not known. Give one of: {', '.join(map(repr, choices))}.")


def _torch() -> Any:
    return require("torch", "torch", "nw.init()")


def _start(ranks: session.Session, device: str, backend: str, group_timeout: float | None) -> Job:
    placement = ranks.placement
    local_rank = ranks.node_ranks.index(ranks.rank)
    # The launcher's number holds only if it counts the same ranks on this node as we do.
    if placement.local_rank is not None and placement.local_world_size == len(ranks.node_ranks):
        local_rank = placement.local_rank
    existing = identity.live_group()

    def prepare_rank() -> RankDevice:
        if device == "mps" and ranks.world_size > 1:
            raise BadValue(
                f'device="mps" is for a job of one, because torch cannot reduce on it, but there are '
                f'{ranks.world_size} ranks. Start one process, or use device="cpu".'
            )
        if existing and (existing.get_rank(), existing.get_world_size()) != (ranks.rank, ranks.world_size):
            raise NodewiseError(
                f"This is rank {ranks.rank} of {ranks.world_size} to its launcher, but rank {existing.get_rank()} "
                f"of {existing.get_world_size()} in torch's group. Let nw.init() start the group, or start it "
                "before any other nodewise call."
            )
        _torch()  # If it is missing on one rank, all raise that.
        return _select(device, local_rank, keep_current=bool(existing))

    devices = ranks.together("init", prepare_rank)
    torch = _torch()
    own = torch.device(devices[ranks.rank].device)
    if existing:
        process_group.adopt(ranks)
        _state.backends = str(existing.get_backend_config())
        backend = process_group.backend_for(own.type, _state.backends)
    else:
        is_named = backend != "auto"
        backend, warning = choose_backend(backend, devices, ranks.hosts)
        _state.backends = backend if is_named else process_group.beside_gloo(backend, own.type)
        if warning and ranks.rank == 0:
            warn(warning)
        process_group.start(torch, ranks, _state.backends, str(own), group_timeout)
    gpu = accelerators.gpu()
    if devices[ranks.rank].gpu is not None and gpu.is_asynchronous:
        device_clock.start(gpu, runs_ahead=backend == gpu.backend and ranks.world_size > 1)
    job = Job(
        launcher=placement.launcher,
        rank=ranks.rank,
        world_size=ranks.world_size,
        local_rank=local_rank,
        local_world_size=len(ranks.node_ranks),
        node_rank=ranks.nodes[ranks.rank],
        num_nodes=len(set(ranks.nodes)),
        job_id=placement.job_id,
        restart_count=placement.restart_count,
        host=ranks.hosts[ranks.rank],
        cpus=cpu_share(placement, ranks.masks),
        device=own,
        backend=backend,
    )
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK":
        os.environ[name] = str(getattr(job, name.lower()))
    _set_threads(torch, job)
    return job


def _select(device: str, local_rank: int, *, keep_current: bool) -> RankDevice:
    is_in_job = scheduler.node_name() is not None
    # A driver that has started already still shows the GPUs that were hidden just now.
    if is_in_job and device == "auto" and hide_others_gpus():
        device = "cpu"
    return select_device(device, local_rank, keep_current=keep_current, is_in_job=is_in_job)


def _set_threads(torch: Any, job: Job) -> None:
    chosen = text(os.environ, "OMP_NUM_THREADS", "MKL_NUM_THREADS")
    if chosen == "1" and job.launcher == "torchrun" and not text(os.environ, "MKL_NUM_THREADS"):
        import psutil

        # torchrun sets that itself when the user has not.
        with swallow(psutil.Error):
            chosen = text(psutil.Process(os.getppid()).environ(), "OMP_NUM_THREADS")
    if not chosen:
        torch.set_num_threads(job.cpus)
