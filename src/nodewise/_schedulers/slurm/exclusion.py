"""Which nodes a waiting job can be kept off. Slurm would accept a list that leaves it none to run on. Pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._placement.hostlist import expand_hosts

FORMAT = "%N|%t|%c %m %G %f"  # for sinfo: a node's name, its state, and what makes it a node of its kind

_USABLE = re.compile(r"(idle|mix|alloc|comp|plnd)[~#+-]?")


class NodeWish(NamedTuple):
    partition: str
    required: list[str]
    excluded: list[str]


def wish_in(record: str) -> NodeWish | None:
    """From what scontrol shows of a job. None unless it waits, and is free to run anywhere in its partition."""
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", re.sub(r"JobName=.*", "", record))))
    # A requeued job shows as COMPLETING while its last run is cleared up, and can be changed already.
    may_be_waiting = fields.get("JobState") in ("PENDING", "COMPLETING")
    if not may_be_waiting or "Reservation" in fields or "Partition" not in fields:
        return None

    def hosts(name: str) -> list[str]:
        value = fields.get(name, "(null)")
        return [] if value == "(null)" else expand_hosts(value, "scontrol's answer")

    return NodeWish(fields["Partition"], hosts("ReqNodeList"), hosts("ExcNodeList"))


def dispensable(hosts: Sequence[str], needed: int, wish: NodeWish, listing: str) -> list[str]:
    """Those of `hosts` that leave `needed` working nodes of their own kind, which the job is known to fit."""
    rows = [line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2]
    kinds = {name: kind for name, _, kind in rows}
    usable = {name for name, state, _ in rows if _USABLE.fullmatch(state)}.difference(wish.excluded)
    chosen = []
    for host in hosts:
        if host not in kinds or host in wish.required or host in wish.excluded:
            continue
        others = [name for name in usable if name != host and kinds[name] == kinds[host]]
        if len(others) >= needed:
            chosen.append(host)
            usable.discard(host)
    return chosen
