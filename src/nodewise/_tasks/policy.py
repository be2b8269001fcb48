"""The decisions about tasks, as pure functions: how a node is divided, and how much is handed out at a time."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter

from .._base.errors import BadValue
from .._base.text import byte_size
from .messages import (
    ID,
    ITEM,
    KILLED,
    LOST,
    NO_MEMORY,
    OUT_OF_MEMORY,
    OUTLASTED,
    RAISED,
    STOPPED,
    WORK,
    Alone,
    Needs,
    Offer,
    Size,
    Slots,
    Task,
)
from .sizes import ANY

# A batch should last this long. Handing one out and recording it cost about 0.5 ms.
BATCH_SECONDS = 0.04
BATCH_MOST = 1000
# An order and its report cost the caller and the scheduler about 2 ms each.
ORDERS_PER_SECOND = 200
# The most tasks that all nodes together keep in reserve. The caller takes about a second to record this many
# results, so more would only delay them.
RESERVE_MOST = 150_000
KILLS = KILLED, NO_MEMORY, OUT_OF_MEMORY, STOPPED

_item = itemgetter(ITEM)


def divide(offer: Offer, needs: Needs, earlier: Sequence[tuple[Offer, Slots]] = ()) -> Slots:
    """`workers_per_node` alone may exceed the CPUs, for tasks that wait. Stated needs are always met.

    `earlier` are the run's other pools. One on the same host uses up workers, GPUs and memory.
    """
    beside = [
        (other, slots) for other, slots in earlier if (other.host, other.job) == (offer.host, offer.job)
    ]
    gpus = _free_gpus(offer, beside)
    gpus_each = needs.size.gpus
    loose = tuple(gpus) if "gpus" in needs.varying else ()
    sharing = [slots for other, slots in beside if _job_of(other) == _job_of(offer)]

    if needs.workers_per_node:
        count = needs.workers_per_node - sum(slots.size for _, slots in beside)
    elif gpus_each:
        count = len(gpus)  # No GPU idles for want of a whole CPU.
    else:
        count = max(offer.cpus, len(loose))
    if needs.cpus_per_task:
        count = min(count, offer.cpus // needs.cpus_per_task)
    if gpus_each:
        count = min(count, len(gpus) // gpus_each)
    if needs.mem_per_task and offer.memory:
        count = min(count, offer.memory // needs.mem_per_task - sum(slots.size for slots in sharing))
    count = max(0, count)

    threads = needs.cpus_per_task or max(1, offer.cpus // max(1, count))
    shares = [",".join(gpus[worker * gpus_each : (worker + 1) * gpus_each]) for worker in range(count)]
    room = None
    if needs.varying or offer.larger:
        seconds = offer.larger.seconds if offer.larger else math.inf
        room = Size(len(gpus), offer.cpus, offer.memory or ANY, seconds)
    # A job pays for all its CPUs. Elsewhere, those that the workers leave are free for other things.
    cpus = offer.cpus if room or offer.job or offer.gpu_scope else 0
    memory = 0 if sharing else offer.memory or 0
    return Slots(offer.host, threads, shares, offer.mask, room, loose, cpus, memory)


def memory_owner(offer: Offer) -> tuple[str, ...]:
    """Offers for which this is equal share their memory."""
    return offer.host, offer.job, _job_of(offer)


def _free_gpus(offer: Offer, beside: Sequence[tuple[Offer, Slots]]) -> list[str]:
    taken: set[str] = set()
    for other, slots in beside:
        if other.gpu_scope == offer.gpu_scope:
            for share in (*slots.gpus, *slots.loose_gpus):
                taken.update(share.split(","))
    return [gpu for gpu in offer.gpus if gpu not in taken]


def _job_of(offer: Offer) -> str:
    """The job whose memory it offers. A scope is a job's id, which a dot and a task's number may follow."""
    return offer.gpu_scope.partition(".")[0]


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


def first_reserve(workers: int, nodes: int) -> int:
    """Before anything is known of the tasks. Among many nodes, the wait for a second order would be long."""
    return workers if gap(nodes) > 0.1 else 0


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


def pop_left(queue: deque[Task], count: int) -> list[Task]:
    """Up to `count` tasks from the left. Another thread may be adding tasks at the right."""
    return list(map(deque.popleft, repeat(queue, min(count, len(queue)))))


def take(queue: deque[Task], count: int, size: int) -> list[Task]:
    """Up to `count` tasks from the left, stopping once they hold `size` bytes."""
    tasks = pop_left(queue, count)
    if sum(map(len, map(_item, tasks))) <= size:
        return tasks
    kept = 0
    while size > 0:
        size -= len(tasks[kept][ITEM])
        kept += 1
    return _keep(tasks, kept, queue)


def take_batch(queue: deque[Task], count: int, size: int) -> list[Task]:
    """As `take`, for one worker: tasks of one work, or one task that must run alone."""
    tasks = take(queue, count, size)
    if not tasks:
        return tasks
    first_work = tasks[0][ID][WORK]
    for place, (id, item) in enumerate(tasks):
        if id[WORK] != first_work or type(item) is Alone:
            return _keep(tasks, max(1, place), queue)
    return tasks


def _keep(tasks: list[Task], count: int, queue: deque[Task]) -> list[Task]:
    queue.extendleft(reversed(tasks[count:]))
    return tasks[:count]


def tries_left(tries: Sequence[int], retries: int) -> int:
    """How many more tries a task gets, after those that ended like this. Each kind of failure is counted apart."""
    latest = tries[-1]
    if latest in KILLS:
        allowed = max(2, retries)
        used = sum(status in KILLS for status in tries)
    else:
        allowed = {RAISED: retries, LOST: max(4, retries), OUTLASTED: 0}[latest]
        used = tries.count(latest)
    return 1 + allowed - used


def grace(wanted: float | None, seconds_left: float | None) -> float:
    """How long tasks get after a stop signal. `seconds_left` is given if that was the time limit's warning."""
    if seconds_left is None:
        return 2.0 if wanted is None else wanted  # Slurm may kill the job five seconds after its signal
    # The rest is for ending the tasks, recording what they finished, and the requeue.
    most = max(2.0, seconds_left - max(10.0, min(60.0, seconds_left / 5)))
    return most if wanted is None else min(wanted, most)
