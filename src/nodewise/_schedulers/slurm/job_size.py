"""The size of a job's nodes: what its options ask for, the options for another size, and the partition's limits."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._base.variables import Env
from ..._placement.hostlist import expand_hosts
from .controller import ask
from .sbatch_options import Option, given, job_cpus, parse, parse_time

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_MEBIBYTE = 1 << 20
_FOR_CPUS = "cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "mincpus"
_FOR_MEMORY = "mem", "mem-per-cpu", "mem-per-gpu"
_FOR_GPUS = "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"
# These reasons and refusals are about the job's own size, so no wait will help.
_NEVER = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Max\w*Per(Job|Node)|MaxMemPerLimit"
)
_FOR_NOW = re.compile(r"MaxSubmit|GrpSubmit|temporarily", re.IGNORECASE)


class NodeSize(NamedTuple):
    """None is for what is not known or not limited, or is to stay as it is."""

    gpus: int | None = None
    cpus: int | None = None
    memory: int | None = None  # in bytes
    seconds: float | None = None


def asked(options: Sequence[Option]) -> NodeSize:
    """What each node of such a job will have, as far as its options tell."""
    nodes = max(1, _number(given(options, "nodes")) or 1)
    _, gpus = _gpus(options, nodes)
    cpus = max(1, job_cpus(options).least // nodes, gpus * (_number(given(options, "cpus-per-gpu")) or 0))
    is_whole = given(options, "exclusive") is not None
    shares = {"mem": 1, "mem-per-cpu": 0 if is_whole else cpus, "mem-per-gpu": gpus}
    memory = max(count * _bytes(given(options, name)) for name, count in shares.items())
    if is_whole:
        return NodeSize(gpus or None, None, memory or None)
    return NodeSize(gpus, cpus, memory or None)


def names_memory(options: Sequence[Option], env: Env) -> bool:
    is_given = any(given(options, name) is not None for name in (*_FOR_MEMORY, "exclusive"))
    return is_given or any(name.startswith("SBATCH_MEM_PER_") for name in env)


def resized(options: Sequence[Option], size: NodeSize, *, one_node: bool) -> list[str]:
    """The words for a job that is like this one, but for that size."""
    dropped: list[str] = []
    added: list[str] = []
    if one_node:
        dropped += ["nodes"]
        added += ["--nodes=1"]
    if size.cpus:
        dropped += _FOR_CPUS
        added += ["--ntasks-per-node=1", f"--cpus-per-task={size.cpus}"]
    if size.memory:
        dropped += _FOR_MEMORY
        added += [f"--mem={math.ceil(size.memory / _MEBIBYTE)}M"]
    if size.seconds:
        dropped += ["time", "time-min"]
        added += [f"--time={math.ceil(size.seconds / 60)}"]
    if size.gpus:
        kind, _ = _gpus(options, 1)
        others = [each for each in (given(options, "gres") or "").split(",") if each and not _is_gpu(each)]
        dropped += [*_FOR_GPUS, "gres"]
        added += [f"--gres={','.join([*others, f'gpu:{kind}{size.gpus}'])}"]
    kept = [option for option in options if all(given([option], name) is None for name in dropped)]
    return [word for option in kept + parse(added) for word in option.words]


def limits(options: Sequence[Option], env: Env) -> list[NodeSize]:
    """The most that a job with these options can have, for each kind of node."""
    partitions = ask("scontrol", "--all", "--oneliner", "show", "partition")
    nodes = ask("sinfo", "--all", "--noheader", "--exact", "--format=%R|%c|%m|%G")
    return limits_in(partitions, nodes, _partition(options, env))


def limits_by_node(options: Sequence[Option], env: Env) -> dict[str, NodeSize]:
    """The same for each node that such a job may have, by its name."""
    partitions = ask("scontrol", "--all", "--oneliner", "show", "partition")
    found: dict[str, NodeSize] = {}
    for line in ask("sinfo", "--all", "--noheader", "--exact", "--format=%N|%R|%c|%m|%G").splitlines():
        names, _, kind = line.partition("|")
        for size in limits_in(partitions, kind, _partition(options, env)):
            found |= dict.fromkeys(expand_hosts(names), size)
    excluded = set(nodes_named(options, "exclude", "x"))
    return {name: size for name, size in found.items() if name not in excluded}


def nodes_named(options: Sequence[Option], name: str, letter: str) -> list[str]:
    return expand_hosts(given(options, name) or given(options, letter) or "", f"--{name}")


def node_count(options: Sequence[Option]) -> int:
    """The least that such a job has."""
    return max(1, _number(given(options, "nodes")) or 1, len(nodes_named(options, "nodelist", "w")))


def takes_whole_nodes(options: Sequence[Option]) -> bool:
    return given(options, "exclusive") == "" or _number(given(options, "mem")) == 0


def _partition(options: Sequence[Option], env: Env) -> str | None:
    return given(options, "partition") or given(options, "p") or env.get("SBATCH_PARTITION")


def limits_in(partitions: str, nodes: str, wanted: str | None) -> list[NodeSize]:
    """From what scontrol and sinfo say. A site's own rules may choose a partition, so none need be found."""
    records = [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in partitions.splitlines()]
    chosen = {
        record.get("PartitionName"): record
        for record in records
        if (record.get("PartitionName") in wanted.split(",") if wanted else record.get("Default") == "YES")
    }
    found = []
    for name, cpus, memory, gres in (
        line.split("|", 3) for line in nodes.splitlines() if line.count("|") >= 3
    ):
        if name in chosen:
            record = chosen[name]
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", gres.strip())))
            most_cpus = _least(_number(cpus), _number(record.get("MaxCPUsPerNode")))
            mebibytes = _least(_number(memory), _number(record.get("MaxMemPerNode"))) or 0
            found.append(NodeSize(gpus, most_cpus, mebibytes << 20, parse_time(record.get("MaxTime", ""))))
    return list(dict.fromkeys(found))


def will_never_start(reason: str) -> bool:
    """For the reason why a job waits."""
    return bool(_NEVER.search(reason))


def is_refused_for_now(said: str) -> bool:
    """Whether sbatch objects to the number of the user's jobs, and not to this one."""
    return bool(_FOR_NOW.search(said))


def _gpus(options: Sequence[Option], nodes: int) -> tuple[str, int]:
    """Their kind, such as "a100:" or nothing, and how many a node has."""
    in_gres = [
        each.partition(":")[2] or "1" for each in (given(options, "gres") or "").split(",") if _is_gpu(each)
    ]
    tasks = max(1, job_cpus(options).least // nodes // (_number(given(options, "cpus-per-task")) or 1))
    requests = [
        (next(iter(in_gres), None), 1.0),
        (given(options, "gpus-per-node"), 1.0),
        (given(options, "gpus-per-task"), tasks),
        (given(options, "gpus"), 1 / nodes),
    ]
    for text, factor in requests:
        if text:
            kind, colon, count = text.rpartition(":")
            if not count.isdecimal():  # It names only the kind.
                return f"{text}:", 1
            return kind + colon, math.ceil(int(count) * factor)
    return "", 0


def _is_gpu(resource: str) -> bool:
    return resource.partition(":")[0] == "gpu"


def _number(text: str | None) -> int | None:
    found = re.match(r"[0-9]{1,15}", text or "")
    return int(found[0]) if found else None


def _bytes(text: str | None) -> int:
    found = re.fullmatch(r"([0-9]{1,15})([KMGT]?)B?", (text or "").upper())
    return int(found[1]) * _UNITS[found[2] or "M"] if found else 0


def _least(*numbers: int | None) -> int | None:
    return min(filter(None, numbers), default=None)
