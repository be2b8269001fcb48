"""What one rank can see by itself. Only the variables named here are ever read into a report."""

import importlib.metadata
import os
import platform
import shutil
import socket
from dataclasses import dataclass, field

import psutil

from .. import __version__
from .._base import sockets
from .._base.arguments import require
from .._base.debug import swallow
from .._base.errors import MissingExtra, NodeFault, NodewiseError
from .._base.features import features_that_are_off
from .._base.variables import Env, text
from .._collective.session import Session
from .._devices import accelerators
from .._devices.choice import select_device
from .._devices.protocol import RankDevice
from .._placement import cpus
from .._placement.gpu_binding import BINDING_VARIABLES
from .._placement.placement import Placement
from .._schedulers import current
from .._schedulers.own_gpus import hide_others_gpus, own_gpus
from . import network, product
from .paths import PathFacts, path_facts
from .probe import attempt, worded

_SETTINGS = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "OMP_NUM_THREADS"
_LIBRARIES = "numpy", "cloudpickle", "safetensors", "distributed"


@dataclass
class Cpus:
    share: int = 1  # job.cpus
    mask: frozenset[int] = frozenset({0})
    machine: int = 1
    threads_per_core: int = 1
    quota: float | None = None  # the cgroup's
    of_job: int | None = None  # what Slurm gave the job on this node
    of_step: int | None = None
    of_task: int | None = None
    job_nodes: int = 0
    other_components: int = 0  # the nodes that a heterogeneous job has beyond those


@dataclass
class Facts:
    rank: int
    host: str
    node: int = 0
    local_rank: int = 0
    address: str | None = None  # as the other ranks reach it
    folder: str = ""
    is_in_job: bool = False
    node_name: str = ""  # the scheduler's
    cpus: Cpus = field(default_factory=Cpus)
    gpus: list[str] = field(default_factory=list)  # visible, whether or not torch can use them
    job_gpus: dict[str, int] = field(default_factory=dict)  # by Slurm's name for each node; only rank 0 asks
    has_gpu_binding: bool = False  # Then each task may see only GPUs of its own.
    device: RankDevice | None = None  # None without a torch that works
    products: list[product.Product] = field(default_factory=list)  # one for each GPU that this rank checked
    rdma_devices: list[str] = field(default_factory=list)
    lockable_memory: int | None = None  # bytes, or None for no limit
    network: str | None = None  # the one that NCCL took, once the all-reduce is over
    resolves_to: list[str] | None = None  # None in a job on one machine
    interfaces: dict[str, str] = field(default_factory=dict)  # names, by address
    shared_memory: int | None = None  # free bytes
    settings: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    features_off: list[str] = field(default_factory=list)  # a sentence for each
    paths: list[PathFacts] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by what could not be examined

    @property
    def gpu(self) -> str | None:
        return self.device.gpu if self.device else None


def gather(placement: Placement, ranks: Session | None, paths: list[str], patience: float) -> Facts:
    """`ranks` is None if they could not connect."""
    facts = Facts(placement.rank, sockets.host_name(), placement.node_rank or 0, placement.local_rank or 0)
    is_spread = placement.num_nodes != 1
    if ranks:
        facts.node = ranks.nodes[ranks.rank]
        facts.address = ranks.address
        if placement.local_world_size != len(ranks.node_ranks):
            facts.local_rank = ranks.node_ranks.index(ranks.rank)
        is_spread = not sockets.is_loopback(ranks.address)
    if is_spread:
        found = attempt(_own_addresses, patience)
        facts.resolves_to = [] if isinstance(found, str) else found
    try:
        facts.cpus = _cpus(placement, ranks, os.environ)
    except NodewiseError as error:
        facts.errors["variables"] = worded(error)
    with swallow(OSError):
        facts.folder = os.getcwd()
    with swallow(OSError):
        facts.shared_memory = shutil.disk_usage("/dev/shm").free
    facts.interfaces = sockets.interfaces()
    facts.rdma_devices = network.rdma_devices()
    facts.lockable_memory = network.lockable_memory()
    facts.gpus = own_gpus()
    facts.has_gpu_binding = bool(text(os.environ, *BINDING_VARIABLES))
    facts.settings = {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}
    facts.is_in_job = current.own_job() is not None
    facts.node_name = current.node_name() or ""
    if placement.rank == 0 and facts.is_in_job:
        held = attempt(current.held_gpus, patience)
        # A container may lack the scheduler's commands.
        facts.job_gpus = {} if isinstance(held, str) else held
    facts.paths = [path_facts(path, patience) for path in paths]
    facts.versions = _versions()
    _add_torch(facts)
    if facts.gpu:
        ranks_on_node = len(ranks.node_ranks) if ranks else placement.local_world_size or 1
        facts.products = product.measure(facts.local_rank, ranks_on_node, patience)
    facts.features_off = _features_off()
    return facts


def _own_addresses() -> list[str]:
    return list(dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)))


def _cpus(placement: Placement, ranks: Session | None, env: Env) -> Cpus:
    machine = os.cpu_count() or 1
    found = Cpus(cpus.cpu_share(placement, ranks.masks if ranks else None), cpus.affinity(), machine)
    found.quota = cpus.cgroup_limit()
    found.threads_per_core = max(1, machine // (psutil.cpu_count(logical=False) or machine))
    found.of_step = cpus.cpus_of_step(env)
    found.of_task = cpus.cpus_of_task(env) if placement.launcher == "slurm" else None
    holdings = current.holdings(env)
    found.of_job = holdings.cpus.get(current.node_name(env) or "")
    if found.of_job and holdings.uses_one_thread_per_core:
        found.of_job //= found.threads_per_core
    found.job_nodes = len(current.given_hosts(env))
    found.other_components = len(holdings.idle_hosts)
    return found


def _features_off() -> list[str]:
    """Importing the module of a library's private names declares the features that rest on them."""
    from .._base import python_internals  # noqa: F401
    from .._devices import torch_private  # noqa: F401

    return features_that_are_off()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "nodewise": __version__}
    for name in _LIBRARIES:
        with swallow(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions | accelerators.gpu().driver_versions()


def _add_torch(facts: Facts) -> None:
    try:
        torch = require("torch", "torch", "The all-reduce")
        facts.versions["torch"] = str(torch.__version__)
        try:
            wanted = "cpu" if hide_others_gpus() else "auto"
            facts.device = select_device(wanted, facts.local_rank, keep_current=False)
        except NodeFault as error:
            facts.errors["gpu"] = worded(error).removeprefix("NodeFault: ")
            facts.device = RankDevice("cpu")
        finally:  # NCCL's version is known only once a GPU is in use, and the others matter most when none can be.
            facts.versions |= accelerators.gpu().library_versions()
    except MissingExtra:
        pass  # it is optional; if other nodes have it, the versions show that
    except Exception as error:
        facts.errors["torch"] = worded(error)
