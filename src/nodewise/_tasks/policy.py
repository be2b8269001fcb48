"""The farm's decisions, as pure functions: how a node is divided, and how much is handed out at a time."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, repeat, takewhile
from operator import itemgetter

from .._base.errors import BadValue
from .._base.text import byte_size
from .messages import (
    KILLED,
    LOST,
    NO_MEMORY,
    OUTLASTED,
    RAISED,
    STOPPED,
    WORK_SHIFT,
    Alone,
    Needs,
    Offer,
    Slots,
    Task,
)

# A batch should last this long. Handing one out and recording it cost about 0.5 ms.
BATCH_SECONDS = 0.04
BATCH_MOST = 1000
# An order and its report cost the caller and the scheduler about 2 ms each.
ORDERS_PER_SECOND = 200
# In all. The caller takes about a second to record this many results, so more would only delay them.
RESERVE_MOST = 150_000
KILLS = KILLED, NO_MEMORY, STOPPED

_payload = itemgetter(1)


def divide(offer: Offer, needs: Needs, earlier: Sequence[tuple[Offer, Slots]] = ()) -> Slots:
    """`workers_per_node` alone may exceed the CPUs, for tasks that wait. Stated needs are always met.

    `earlier` are the run's other pools. One on the same host uses up workers, GPUs and memory.
    """
    beside = [
        (other, slots) for other, slots in earlier if (other.host, other.job) == (offer.host, offer.job)
    ]
    taken = ",".join(
        gpu for other, slots in beside if other.gpu_scope == offer.gpu_scope for gpu in slots.gpus
    )
    gpus = [gpu for gpu in offer.gpus if gpu not in taken.split(",")]
    limits = [len(gpus) if needs.gpus_per_task else offer.cpus]  # no GPU idles for want of a whole CPU
    if needs.workers_per_node:
        limits = [needs.workers_per_node - sum(slots.size for _, slots in beside)]
    if needs.cpus_per_task:
        limits.append(offer.cpus // needs.cpus_per_task)
    if each := needs.gpus_per_task:
        limits.append(len(gpus) // each)
    if needs.mem_per_task and offer.memory:
        job = offer.gpu_scope.partition(".")[0]  # each Slurm job has memory of its own
        sharing = [slots.size for other, slots in beside if other.gpu_scope.partition(".")[0] == job]
        limits.append(offer.memory // needs.mem_per_task - sum(sharing))
    count = max(0, min(limits))
    threads = needs.cpus_per_task or max(1, offer.cpus // max(1, count))
    shares = [",".join(gpus[i * each : (i + 1) * each]) for i in range(count)]
    return Slots(offer.host, threads, shares, offer.mask)


def no_room(offers: Sequence[Offer], needs: Needs) -> BadValue:
    """The error for a task that fits none of these."""
    most = max(offers, key=lambda offer: offer.memory or 0)
    if needs.mem_per_task and most.memory and most.memory < needs.mem_per_task:
        return BadValue(
            f"A task with mem_per_task={byte_size(needs.mem_per_task)} fits nowhere: the most on offer is "
            f"{byte_size(most.memory)}, on {most.host}. Ask for less per task, or for a larger allocation."
        )
    best = max(offers, key=lambda offer: (min(len(offer.gpus), needs.gpus_per_task), offer.cpus))
    return BadValue(
        f"A task with cpus_per_task={needs.cpus_per_task or 1} and gpus_per_task={needs.gpus_per_task} fits "
        f"nowhere: the most on offer is {best.cpus} CPU(s) and {len(best.gpus)} GPU(s), on {best.host}. Ask for "
        "less per task, or for a larger allocation."
    )


def next_pace(pace: int, succeeded: int, seconds: float) -> int:
    """How many tasks fill a batch, given how the last one went. It grows by steps and shrinks at once."""
    return max(1, min(int(BATCH_SECONDS * succeeded / max(seconds, 1e-9)), 4 * pace, BATCH_MOST))


def fair_share(queued: int, workers: int, all_workers: int) -> int:
    """Half of what would be theirs, so that the last tasks go out singly and all workers end together."""
    return queued * workers // (2 * all_workers)


def gap(nodes: int) -> float:
    """The least time between two orders to one node."""
    return max(0.01, nodes / ORDERS_PER_SECOND)


def reserve(workers: int, succeeded: int, seconds: float, period: float, nodes: int) -> int:
    """How many tasks a node should have waiting, to stay busy until it is served again in `period` seconds.

    `succeeded` tasks took `seconds` in all. Slow tasks get no reserve: the wait for one is not worth saving.
    """
    finishing = workers * period * succeeded / max(seconds, 1e-9)
    if finishing < 0.02 * workers:
        return 0
    # Equal tasks end in waves, so a whole wave must be waiting. Three periods' worth on top outlasts two late
    # orders. It grows to at most 8x what was just seen, since a few quick tasks say little about the rest. And
    # no node gets over a tenth of the whole reserve, which it would have to give back to later nodes.
    return workers + min(int(3 * finishing), 8 * succeeded, RESERVE_MOST // max(nodes, 10))


def take(queue: deque[Task], count: int, size: int) -> list[Task]:
    """Up to `count` tasks from the left, stopping once they hold `size` bytes."""
    tasks = list(map(deque.popleft, repeat(queue, min(count, len(queue)))))
    if len(tasks) > 1 and sum(map(len, map(_payload, tasks))) > size:
        return _keep(tasks, bisect_left(list(accumulate(map(len, map(_payload, tasks)))), size) + 1, queue)
    return tasks


def take_batch(queue: deque[Task], count: int, size: int) -> list[Task]:
    """As `take`, for one worker: tasks of one work, or one task that must run alone."""
    tasks = take(queue, count, size)
    if len(tasks) > 1:
        ids, payloads = list(map(itemgetter(0), tasks)), map(_payload, tasks)
        if min(ids) >> WORK_SHIFT != max(ids) >> WORK_SHIFT or Alone in set(map(type, payloads)):
            work = ids[0] >> WORK_SHIFT
            alike = takewhile(
                lambda task: task[0] >> WORK_SHIFT == work and type(task[1]) is not Alone, tasks
            )
            return _keep(tasks, max(1, len(list(alike))), queue)
    return tasks


def _keep(tasks: list[Task], count: int, queue: deque[Task]) -> list[Task]:
    queue.extendleft(reversed(tasks[count:]))
    return tasks[:count]


def tries_left(tries: Sequence[int], retries: int) -> int:
    """How many more tries a task gets, after those that ended like this. Each kind of failure is counted apart."""
    if tries[-1] in KILLS:
        return 1 + max(2, retries) - sum(status in KILLS for status in tries)
    return 1 + {RAISED: retries, LOST: max(4, retries), OUTLASTED: 0}[tries[-1]] - tries.count(tries[-1])


def grace(wanted: float | None, seconds_left: float | None) -> float:
    """How long tasks get after a stop signal. `seconds_left` is given if that was the time limit's warning."""
    if seconds_left is None:
        return 2.0 if wanted is None else wanted  # Slurm may kill the job five seconds after its signal
    # The rest is for ending the tasks, recording what they finished, and the requeue.
    most = max(2.0, seconds_left - max(10.0, min(60.0, seconds_left / 5)))
    return most if wanted is None else min(wanted, most)
