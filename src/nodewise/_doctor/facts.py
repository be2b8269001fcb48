"""What one rank can see by itself. Only the variables named here are ever read into a report."""

import importlib.metadata
import os
import platform
import re
import shutil
import socket
from dataclasses import dataclass, field

import psutil

from .. import __version__
from .._base import sockets
from .._base.arguments import require
from .._base.debug import swallow
from .._base.errors import MissingExtra, NodewiseError
from .._base.variables import Env, number, text
from .._collective.session import Session
from .._devices import accelerators
from .._devices.choice import select_device
from .._devices.gpus import visible_gpus
from .._devices.protocol import RankDevice
from .._placement import cpus
from .._placement.hostlist import expand_counts, expand_hosts
from .._placement.placement import Placement
from .._schedulers.slurm import gres
from .._schedulers.slurm.allocation import other_components
from .paths import PathFacts, path_facts
from .probe import attempt, worded

_SETTINGS = re.compile(
    "(GLOO|NCCL)_SOCKET_IFNAME|OMP_NUM_THREADS|SLURM_(GPUS_PER_TASK|GPU_BIND|TRES_BIND|JOB_ID)|SLURMD_NODENAME"
)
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
    cpus: Cpus = field(default_factory=Cpus)
    gpus: list[str] = field(default_factory=list)  # visible, whether or not torch can use them
    job_gpus: dict[str, int] = field(default_factory=dict)  # by Slurm's name for each node; only rank 0 asks
    device: RankDevice | None = None  # None without a torch that works
    resolves_to: list[str] | None = None  # None in a job on one machine
    interfaces: dict[str, str] = field(default_factory=dict)  # names, by address
    shared_memory: int | None = None  # free bytes
    settings: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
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
        facts.node, facts.address = ranks.nodes[ranks.rank], ranks.address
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
    facts.interfaces, facts.gpus = sockets.interfaces(), visible_gpus()
    facts.settings = {
        name: value for name, value in os.environ.items() if value and _SETTINGS.fullmatch(name)
    }
    if placement.rank == 0 and "SLURM_JOB_ID" in facts.settings:
        held = attempt(lambda: gres.held(os.environ), patience)
        facts.job_gpus = {} if isinstance(held, str) else held.gpus  # a container may have no scontrol
    facts.paths = [path_facts(path, patience) for path in paths]
    facts.versions = _versions()
    _add_torch(facts)
    return facts


def _own_addresses() -> list[str]:
    return list(dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)))


def _cpus(placement: Placement, ranks: Session | None, env: Env) -> Cpus:
    machine = os.cpu_count() or 1
    found = Cpus(cpus.cpu_share(placement, ranks.masks if ranks else None), cpus.affinity(), machine)
    found.quota = cpus.cgroup_limit()
    found.threads_per_core = max(1, machine // (psutil.cpu_count(logical=False) or machine))
    found.of_step = number(env, "SLURM_CPUS_ON_NODE")
    found.of_task = number(env, "SLURM_CPUS_PER_TASK") if placement.launcher == "slurm" else None
    hosts = expand_hosts(env.get("SLURM_JOB_NODELIST", ""), "SLURM_JOB_NODELIST")
    layout = text(env, "SLURM_JOB_CPUS_PER_NODE")
    counts = expand_counts(layout, "SLURM_JOB_CPUS_PER_NODE") if layout else []
    found.of_job = dict(zip(hosts, counts, strict=False)).get(env.get("SLURMD_NODENAME", ""))
    one_thread = env.get("SLURM_HINT") == "nomultithread" or env.get("SLURM_THREADS_PER_CORE") == "1"
    if found.of_job and one_thread:
        found.of_job //= found.threads_per_core  # the other threads are idle on purpose
    found.job_nodes, found.other_components = len(hosts), len(other_components(env))
    return found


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
            facts.device = select_device("auto", facts.local_rank, keep_current=False)
        finally:  # NCCL's version is known only once a GPU is in use, and the others matter most when none can be.
            facts.versions |= accelerators.gpu().library_versions()
    except MissingExtra:
        pass  # it is optional; if other nodes have it, the versions show that
    except Exception as error:
        facts.errors["torch"] = worded(error)
