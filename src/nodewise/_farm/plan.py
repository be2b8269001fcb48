"""The farm's decisions, as pure functions: how a node is divided, and how much is handed out at a time."""

from collections.abc import Sequence

from .._errors import BadValue
from .messages import Needs, Slots

# A batch should last this long. Handing one out costs about 0.3 ms.
BATCH_SECONDS = 0.02
BATCH_MOST = 4000


def divide(host: str, cpus: int, gpus: Sequence[str], needs: Needs) -> Slots:
    """`workers_per_node` alone may exceed the CPUs, for tasks that wait. Stated needs are always met."""
    limits = [needs.workers_per_node or cpus]
    if needs.cpus_per_task:
        limits.append(cpus // needs.cpus_per_task)
    if each := needs.gpus_per_task:
        limits.append(len(gpus) // each)
    count = min(limits)
    threads = needs.cpus_per_task or max(1, cpus // max(1, count))
    return Slots(host, threads, [",".join(gpus[i * each : (i + 1) * each]) for i in range(count)])


def no_room(nodes: Sequence[tuple[str, int, int]], needs: Needs) -> BadValue:
    """The error for a task that fits none of these nodes, each given as host, CPUs and GPUs."""
    host, cpus, gpus = max(nodes, key=lambda node: (min(node[2], needs.gpus_per_task), node[1]))
    return BadValue(
        f"A task with cpus_per_task={needs.cpus_per_task or 1} and gpus_per_task={needs.gpus_per_task} fits "
        f"nowhere: the most on offer is {cpus} CPU(s) and {gpus} GPU(s), on {host}. Ask for less per task, or "
        "for a larger allocation."
    )


def next_pace(pace: int, succeeded: int, seconds: float) -> int:
    """How many tasks fill a batch, given how the last one went. It grows by steps and shrinks at once."""
    return max(1, min(int(BATCH_SECONDS * succeeded / max(seconds, 1e-9)), 4 * pace, BATCH_MOST))


def fair_share(queued: int, workers: int, all_workers: int) -> int:
    """Half of what would be theirs, so that the last tasks go out singly and all workers end together."""
    return queued * workers // (2 * all_workers)


def reserve(succeeded: int, seconds: float, round_trip: float) -> int:
    """How many tasks a node should have waiting, to stay busy until it is next served."""
    return int(succeeded * 3 * round_trip / max(seconds, 1e-9) + 0.9) if succeeded else 0
