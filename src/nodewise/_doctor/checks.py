"""What is wrong, given what the ranks saw. These are pure functions."""

import errno
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from .._base import sockets
from .._base.text import counted, listed
from .._devices.gpus import BINDING_ADVICE
from .facts import Facts

K = TypeVar("K", bound=Hashable)

_LEAST_FREE = 100 << 20  # bytes, on a disk or in /dev/shm


@dataclass(frozen=True)
class Finding:
    check: str
    hosts: tuple[str, ...]
    problem: str
    remedy: str


_Issue = tuple[str, str, str]  # a finding without its hosts


def grouped(ranks: Iterable[Facts], key: Callable[[Facts], K]) -> dict[K, list[Facts]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return groups


def hosts_of(ranks: Iterable[Facts]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(rank.host for rank in ranks))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each problem, however many hosts have it."""
    hosts: dict[_Issue, dict[str, None]] = defaultdict(dict)
    for finding in findings:
        hosts[finding.check, finding.problem, finding.remedy].update(dict.fromkeys(finding.hosts))
    return [Finding(check, tuple(names), *texts) for (check, *texts), names in hosts.items()]


def of_rank(rank: Facts) -> Iterator[Finding]:
    """What one rank can tell without the others."""
    for check in _errors, _name, _interfaces, _unusable_gpus, _space:
        yield from (Finding(name, (rank.host,), *texts) for name, *texts in check(rank))


def of_job(ranks: Sequence[Facts], launcher: str, leaders: Mapping[int, Sequence[int]]) -> Iterator[Finding]:
    """`leaders` has each rank's filesystem group, by the index of each path for which those are known."""
    for rank in ranks:
        yield from of_rank(rank)
    for node in grouped(ranks, lambda rank: rank.node).values():
        held = ranks[0].job_gpus.get(node[0].node_name, 0)
        issues = chain(_idle_cpus(node), _crowded_cpus(node), _gpu_use(node, held))
        yield from (Finding(name, hosts_of(node), *texts) for name, *texts in issues)
    yield from _idle_nodes(ranks, launcher)
    yield from _differences(ranks)
    for index in range(len(ranks[0].paths)):
        yield from _uneven_path(ranks, index, leaders.get(index))


def _errors(rank: Facts) -> Iterator[_Issue]:
    if "variables" in rank.errors:
        yield (
            "variables",
            rank.errors["variables"],
            "Submit with `nodewise submit`, which drops inherited variables.",
        )
    if "torch" in rank.errors:
        remedy = "Load the same modules and environment on every node. If CUDA is at fault, see nvidia-smi."
        yield "torch", f"torch cannot be used: {rank.errors['torch']}", remedy


def _name(rank: Facts) -> Iterator[_Issue]:
    addresses = rank.resolves_to
    if addresses is None:
        return
    outside = [address for address in addresses if not sockets.is_loopback(address)]
    if not addresses:
        problem = "The node's own name does not resolve there."
    elif not outside:
        problem = f"The node's own name resolves to loopback ({addresses[0]}), which no other node can reach."
    elif not set(outside) & set(rank.interfaces):
        problem = f"The node's own name resolves to {outside[0]}, which is none of its addresses."
    else:
        return
    remedy = (
        "Have /etc/hosts or DNS give the node's real address. Until then, start torch's group with nw.init(), "
        "or set GLOO_SOCKET_IFNAME to the interface that reaches the other nodes."
    )
    yield "name", problem, remedy


def _interfaces(rank: Facts) -> Iterator[_Issue]:
    names = sorted(set(rank.interfaces.values()))
    for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        value = rank.settings.get(variable)
        if not value:
            continue
        wanted = value.lstrip("^=").split(",")
        if variable.startswith("GLOO"):
            fits = set(value.split(",")) <= set(names)
        else:  # prefixes; "=" makes them whole names, and "^" excludes them
            exact = "=" in value[:2]
            matches = [name in wanted if exact else name.startswith(tuple(wanted)) for name in names]
            fits = not all(matches) if value.startswith("^") else any(matches)
        if not fits:
            problem = f"{variable}={value} does not fit the node's interfaces, which are {', '.join(names)}."
            yield "interface", problem, f"Unset {variable}, or name an interface that every node has."


def _unusable_gpus(rank: Facts) -> Iterator[_Issue]:
    if rank.gpus and rank.device and not rank.gpu:
        problem = f"There are GPUs for this job, but torch {rank.versions['torch']} can use none."
        if "CUDA" in rank.versions or "ROCm" in rank.versions:  # Then it may be only this rank's that fails.
            problem = rank.errors.get("gpu", problem)
        if "CUDA" in rank.versions:
            remedy = f"Check with nvidia-smi that the driver works and supports CUDA {rank.versions['CUDA']}."
        elif "ROCm" in rank.versions:
            remedy = f"Check with rocm-smi that the driver works and supports ROCm {rank.versions['ROCm']}."
        else:
            remedy = "Install a CUDA or ROCm build of torch, or ask for no GPUs."
        yield "gpu-unusable", problem, remedy


def _space(rank: Facts) -> Iterator[_Issue]:
    for look in rank.paths:
        if look.free is None:
            yield "path", f"{look.path} cannot be read: {look.problem}.", "Check the path and its mount."
        elif look.free < _LEAST_FREE and look.problem in (None, os.strerror(errno.ENOSPC)):
            yield "space", f"{look.path} has less than 100 MiB free.", "Free some space, or use another disk."
        elif look.problem:
            problem = f"Nothing can be written at {look.path}: {look.problem}."
            yield "path", problem, "Check its permissions, mount options and quota, or write elsewhere."
    if rank.shared_memory is not None and rank.shared_memory < _LEAST_FREE:
        problem = "/dev/shm has less than 100 MiB free. Loader workers and NCCL pass tensors through it."
        yield "shared-memory", problem, "Clear it, or give the container more (docker run --shm-size=8g)."


def _granted(node: Sequence[Facts]) -> int | None:
    """The CPUs that Slurm lets these ranks use."""
    cpus = node[0].cpus
    return min(filter(None, [cpus.of_step, cpus.of_task and cpus.of_task * len(node)]), default=None)


def _unmasked(node: Sequence[Facts]) -> int:
    return len(frozenset().union(*(rank.cpus.mask for rank in node)))


def _idle_cpus(node: Sequence[Facts]) -> Iterator[_Issue]:
    cpus = node[0].cpus
    if not cpus.of_job:
        return
    granted = min(_granted(node) or cpus.of_job, cpus.of_job)
    real = min(granted, cpus.machine)  # Slurm can be told of more CPUs than there are
    step = "Give srun --cpus-per-task or more tasks, or use `nodewise run`. Other steps may be using them."
    whole_cores = math.ceil(granted / cpus.threads_per_core) * cpus.threads_per_core
    limits = [
        (whole_cores, cpus.of_job, "this step's size", step),
        (_unmasked(node), real, "CPU affinity", "Remove taskset, or pass --cpu-bind=none or --bind-to none."),
        (math.ceil(cpus.quota or real), real, "a cgroup's quota", "Raise the quota, or ask for fewer CPUs."),
    ]
    for usable, available, cause, remedy in limits:
        if usable <= 0.75 * available:  # a few spare CPUs are no fault
            held = f"The job has {cpus.of_job} CPUs on the node"
            yield "idle-cpus", f"{held}, but {cause} lets its ranks use only {usable}.", remedy


def _crowded_cpus(node: Sequence[Facts]) -> Iterator[_Issue]:
    granted = _granted(node)
    unmasked = _unmasked(node)
    machine = node[0].cpus.machine
    confined = min(granted or math.inf, unmasked if unmasked < machine else math.inf)
    if len(node) > confined:
        problem = f"{len(node)} ranks are confined to {confined} CPU(s)."
        yield "crowded-cpus", problem, "Ask for a CPU for each rank, and do not bind several to one."
    asked = [rank.settings.get("OMP_NUM_THREADS", "") for rank in node]
    threads = sum(int(count) if count.isdecimal() and len(count) < 10 else 1 for count in asked)
    if threads > max(granted or unmasked, len(node)):
        problem = f"OMP_NUM_THREADS={asked[0]} makes {threads} threads on {granted or unmasked} CPU(s)."
        yield "threads", problem, "Unset it: nw.init() gives each rank its share."


def _gpu_use(node: Sequence[Facts], held: int) -> Iterator[_Issue]:
    """`held` is how many GPUs Slurm says that the job has on this node."""

    def gpu_of(rank: Facts) -> str | None:
        if rank.gpu or not rank.gpus:
            return rank.gpu
        # Slurm can give each task a GPU of its own that all know as number 0.
        if len(rank.gpus) == 1 and rank.has_gpu_binding and not 0 < held < len(node):
            return f"rank {rank.rank}'s own"
        return rank.gpus[rank.local_rank % len(rank.gpus)]

    users = Counter(filter(None, map(gpu_of, node)))
    remedy = "Run one rank per GPU, as `nodewise run` does by default."
    if users.total() > len(users):
        problem = f"{users.total()} ranks share {len(users)} GPU(s), so they cannot use NCCL."
        yield "shared-gpu", problem, remedy
    elif len(node) > 1 and all(len(rank.gpus) == 1 and not rank.gpus[0].startswith("MIG-") for rank in node):
        yield "gpu-binding", f"The node's {len(node)} ranks each see only their own GPU.", BINDING_ADVICE
    held = max(held, len({gpu for rank in node for gpu in rank.gpus}))
    if held > len(users) and node[0].is_in_job:
        yield (
            "idle-gpus",
            f"The job has {counted(held, 'GPU')} on the node, and its ranks use {len(users)}.",
            remedy,
        )


def _idle_nodes(ranks: Sequence[Facts], launcher: str) -> Iterator[Finding]:
    allocated = ranks[0].cpus.job_nodes
    others = ranks[0].cpus.other_components
    used = len({rank.node for rank in ranks})
    if others and used <= allocated:
        problem = f"The job is heterogeneous, and no rank is on the {counted(others, 'node')} of its other components."
        yield Finding(
            "idle-nodes", hosts_of(ranks), problem, "Ask for all nodes in one component, without `:`."
        )
    if used < allocated and launcher != "slurm":  # srun was told to use fewer
        problem = f"The job has {allocated} nodes, but its ranks are on {used}. The others are not checked."
        remedy = "Start it on all of them: `srun nodewise doctor`, or `nodewise run -m nodewise doctor`."
        yield Finding("idle-nodes", hosts_of(ranks), problem, remedy)


def _differences(ranks: Sequence[Facts]) -> Iterator[Finding]:
    def compare(check: str, what: str, value: Callable[[Facts], str], remedy: str) -> Iterator[Finding]:
        sides = sorted(grouped(ranks, value).items(), key=lambda side: -len(side[1]))
        if len(sides) > 1:
            text = "; ".join(f"{value} on {listed(hosts_of(side))}" for value, side in sides[:8])
            odd = hosts_of(rank for _, side in sides[1:] for rank in side)
            yield Finding(check, odd, f"{what} differs: {text}.", remedy)

    for name in dict.fromkeys(name for rank in ranks for name in rank.versions):
        remedy = f"Use one environment on storage that all nodes share, or install the same {name} on each."
        yield from compare("versions", name, lambda rank: rank.versions.get(name, "none"), remedy)  # noqa: B023
    remedy = "Start from a folder that every node has. Where it is missing, Slurm uses /tmp."
    yield from compare("folder", "The working folder", lambda rank: rank.folder or "none", remedy)
    if all(rank.device for rank in ranks):
        remedy = "Ask for GPUs on every node (--gpus-per-node): with any rank on a CPU, all use gloo."
        yield from compare("devices", "The device", lambda rank: "a GPU" if rank.gpu else "a CPU", remedy)


def _uneven_path(ranks: Sequence[Facts], index: int, leaders: Sequence[int] | None) -> Iterator[Finding]:
    looks = {rank.rank: rank.paths[index] for rank in ranks}
    path = looks[0].path
    missing = [rank for rank in ranks if looks[rank.rank].free is not None and not looks[rank.rank].exists]
    if missing and any(look.exists for look in looks.values()):
        problem = f"{path} is missing, though other nodes have it."
        remedy = "Mount it there, or have the script make it with nw.ensure."
        yield Finding("missing-path", hosts_of(missing), problem, remedy)
    elif leaders:
        # Any mixture of sharing works. But one node with another kind of disk there has lost its mount.
        most = max(grouped(ranks, lambda rank: leaders[rank.rank]).values(), key=lambda g: len(hosts_of(g)))
        if len(hosts_of(most)) == 1:
            return
        kind = looks[most[0].rank].kind
        for rank in ranks:
            if leaders[rank.rank] != leaders[most[0].rank] and looks[rank.rank].kind != kind:
                problem = f"{path} is on {looks[rank.rank].kind}, not on the {kind} that other nodes share."
                yield Finding("mount", (rank.host,), problem, "Have it mounted there, or --exclude the node.")
