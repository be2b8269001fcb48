"""The decisions about worker jobs, as pure functions: how many to have, and when one is to leave."""

import math
from collections.abc import Collection
from typing import NamedTuple

from ...messages import Drain, Needs

# An idle job stays for as long as it waited in the queue, which is what another would cost, within these limits.
IDLE_LEAST = 20.0
IDLE_MOST = 300.0
_LONGEST_LEAD = 120.0  # as for the warning that Slurm is asked for
_EARLY = 65.0  # Slurm may give that warning a minute early
_SHORT_GRACE = 2.0
_GRACE_AFTER_LOSS = 20.0
# A running job has a place in the queue to lose. While it stays, more tasks may come that could share the larger job.
MAKE_WAY_AFTER = 30.0
_BRIEFLY_IDLE = 2.0
_LONGEST_OVERTAKEN = 600.0


class Standing(NamedTuple):
    """A job that has joined, with times in seconds."""

    used: float  # since it started
    limit: float = math.inf
    idle: float = 0.0  # how long it has had no task
    queued: float = 0.0  # how long it waited to start
    signalled: bool = False
    is_spared: bool = False  # since the signal, Slurm has said that it is neither cancelled nor preempted
    lead: float = 0.0  # how long before the limit Slurm was asked to warn
    has_lost_a_node: bool = False
    is_larger: bool = False
    is_in_the_way: bool = False  # A job of another size is wanted, and the run has as many as it may have.
    makes_way: bool = False  # It is the one that is to leave for that, although it has tasks.


def drain(job: Standing, typical: float, grace: float | None) -> Drain | None:
    """How a job is to leave, or None while it may take tasks. A task may well take `typical` seconds."""
    left = job.limit - job.used
    lead = min(_LONGEST_LEAD, job.limit / 4)
    usable = max(0.0, left - min(10.0, 1 + left / 10))  # the last results need time to arrive
    if job.signalled or left < lead:
        expires = left < lead or (job.is_spared and left < max(lead, job.lead) + _EARLY)
        if grace is None:
            grace = usable if left < math.inf else _SHORT_GRACE
        reason = "reached its time limit" if expires else "was told to stop"
        return Drain(reason, min(grace, usable), warn=True, expires=expires)
    if job.has_lost_a_node:  # It would otherwise keep the place of a whole job.
        return Drain("has lost a node", min(_GRACE_AFTER_LOSS if grace is None else grace, usable), warn=True)
    # However long tasks take, a new job gets some: no other would have more time.
    if usable < typical and job.used > job.limit / 10:
        return Drain("reached its time limit", usable, expires=True)
    if job.makes_way:
        return Drain("makes way for a larger job", usable)
    patience = min(max(job.queued, _BRIEFLY_IDLE if job.is_larger else IDLE_LEAST), IDLE_MOST)
    if job.idle > (_BRIEFLY_IDLE if job.is_in_the_way else patience):
        return Drain("was idle", 0.0)
    return None


def typical_seconds(recent: Collection[float]) -> float:
    """A time within which nine tasks in ten have ended."""
    return sorted(recent)[len(recent) * 9 // 10] if recent else 0.0


def jobs_wanted(waiting: int, joined: int, slots_each: int, most: int) -> int:
    """`waiting` tasks have no place in the jobs that have `joined`."""
    return min(most, joined + math.ceil(max(0, waiting) / slots_each))


def larger_places(most: int, usual: int, larger: int, *, has_usual: bool, waited: float) -> int:
    """How many of a run's `most` jobs may be larger ones, when that many of each kind are wanted.

    They get half, and what the usual ones leave. A run's only job is not ended for one until it has `waited` long.
    """
    least = 0 if has_usual and waited < _LONGEST_OVERTAKEN else 1
    return min(larger, max(most - usual, most // 2, least))


def likely_slots(cpus: int, needs: Needs) -> int:
    """How many tasks a job with that many CPUs will run at once.

    Too low a guess only queues jobs that are then cancelled.
    """
    if needs.workers_per_node:
        return needs.workers_per_node
    if needs.gpus_per_task:
        return 1
    return max(1, cpus // (needs.cpus_per_task or 1))
