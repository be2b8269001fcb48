"""Which GPU or node is wrong or slow, given what the ranks measured. These are pure functions."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .._base.text import byte_size, listed
from .all_reduce import Pair
from .checks import Finding
from .facts import Facts
from .network import SOCKETS

_SLOW_GPU = 1.5  # times the usual time of its model
_SLOW_LINK = 3.0  # Nodes under different switches may well differ by less.
_NOISE = 0.001  # seconds
_ENOUGH_TO_LOCK = 1 << 30  # bytes
_LEAVE_OUT = "Leave the node out with --exclude, and tell the cluster's administrators."


def of_products(ranks: Sequence[Facts]) -> Iterator[Finding]:
    users = Counter(rank.gpu for rank in ranks)
    timed = defaultdict(list)
    for rank in ranks:
        for product in rank.products:
            if product.problem:
                problem = f"A small product on {product.device} {product.problem.rstrip('.')}."
                yield Finding("gpu-wrong", (rank.host,), problem, _LEAVE_OUT)
            elif product.seconds and users[rank.gpu] == 1:  # Ranks that share a GPU slow each other.
                timed[product.model].append((rank.host, product.device, product.seconds))
    for model, times in timed.items():
        usual = statistics.median_low(seconds for _, _, seconds in times)
        for host, device, seconds in times:
            if seconds > _SLOW_GPU * usual + _NOISE:
                problem = (
                    f"A product takes {seconds / usual:.1f} times as long on {device} as on another {model}."
                )
                remedy = f"It may be too hot, or in use by another process. {_LEAVE_OUT}"
                yield Finding("gpu-slow", (host,), problem, remedy)


def of_pairs(ranks: Sequence[Facts], views: Iterable[Pair]) -> Iterator[Finding]:
    """A node is at fault if it is in two bad pairs while some pair is good. Otherwise no node stands out."""
    hosts = {rank.node: rank.host for rank in ranks}
    views = list(views)
    pairs = {view.nodes: view for view in sorted(views, key=lambda view: view.seconds)}  # each one's slowest
    wrong = {view.nodes for view in views if view.is_wrong}
    slow = _slow_pairs(list(pairs.values()))
    for check, bad, what in (
        ("link-wrong", wrong, "gives wrong sums"),
        ("link-slow", slow, f"takes over {_SLOW_LINK:g} times as long as between other nodes"),
    ):
        if len(bad) == len(pairs):
            continue
        for node, count in Counter(node for both in sorted(bad) for node in both).items():
            if count == 2:
                problem = f"An all-reduce between this node and either of two others {what}."
                yield Finding(check, (hosts[node],), problem, _LEAVE_OUT)


def _slow_pairs(pairs: Sequence[Pair]) -> set[tuple[int, int]]:
    """One slow node slows two pairs, which may be most of them. So the measure is among the fastest."""
    slow = set()
    for size in {pair.size for pair in pairs}:
        alike = sorted((pair for pair in pairs if pair.size == size), key=lambda pair: pair.seconds)
        usual = alike[len(alike) // 4].seconds
        slow |= {pair.nodes for pair in alike if pair.seconds > _SLOW_LINK * usual + _NOISE}
    return slow


def of_fabric(ranks: Sequence[Facts]) -> Iterator[Finding]:
    """These matter only to GPUs on several nodes, and where there is something faster than TCP."""
    if len({rank.node for rank in ranks}) == 1:
        return
    for rank in ranks:
        if not (rank.gpu and rank.rdma_devices):
            continue
        if rank.lockable_memory is not None and rank.lockable_memory < _ENOUGH_TO_LOCK:
            problem = f"`ulimit -l` is {byte_size(rank.lockable_memory)}, and NCCL must lock more for RDMA."
            remedy = (
                "Set `ulimit -l unlimited`. Slurm passes on the limit of the shell that submits, unless you give "
                "it --propagate=NONE. A container needs --ulimit memlock=-1."
            )
            yield Finding("locked-memory", (rank.host,), problem, remedy)
        if rank.network == SOCKETS:
            problem = f"NCCL uses TCP sockets, although the node has {listed(rank.rdma_devices)}."
            remedy = (
                "Unset NCCL_IB_DISABLE and NCCL_NET, check NCCL_IB_HCA, and install libibverbs or your site's "
                "NCCL plugin, in a container too. NCCL_DEBUG=INFO shows what NCCL tries."
            )
            yield Finding("sockets", (rank.host,), problem, remedy)
