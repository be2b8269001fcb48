"""Keeps a driver's job from taking the room that its own worker jobs would then wait for without end."""

import os
from collections.abc import Collection
from typing import NamedTuple

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._jobs.slurm import Slurm
from ..._schedulers.errors import SchedulerError
from ..._schedulers.slurm import job_size, sbatch_options
from ..._schedulers.slurm.job_size import NodeSize
from ..._schedulers.slurm.sbatch_options import Option
from .. import sizes
from ..messages import Size


class Room(NamedTuple):
    avoid: Collection[str] = ()  # The driver keeps off these nodes.
    # If there is no other node, one job with these options both drives the map and runs its tasks.
    one_job: list[str] | None = None


def for_driver(engine: Slurm, tasks: Collection[Size], memory: int) -> Room:
    """`tasks` are the sizes that tasks ask for, and `memory` is the driver's."""
    options = sbatch_options.parse(engine.words)
    nodes = {}
    with swallow(SchedulerError, BadValue):
        nodes = job_size.limits_by_node(options, os.environ)
    room = choose(options, nodes, tasks, memory)
    if room.one_job is not None and engine.container.is_given:
        raise BadValue(
            "The worker jobs need every node of their partition whole, which leaves no room for the job that drives "
            "a detached map. Ask for a CPU and 3 GiB less, or run the map without detaching it."
        )
    return room


def choose(options: list[Option], limits: dict[str, NodeSize], tasks: Collection[Size], memory: int) -> Room:
    nodes = {name: _size_of_node(each) for name, each in limits.items()}
    kinds = set(nodes.values())
    possible = [task for task in tasks if any(sizes.fits(task, kind) for kind in kinds)]
    if not possible:
        return Room()
    asked = Size(*(each or 0 for each in job_size.asked(options)[:3]))
    named = job_size.nodes_named(options, "nodelist", "w")
    is_whole = job_size.takes_whole_nodes(options)
    driver = Size(cpus=1, memory=memory)
    needed: set[str] = set()
    for measure in "gpus", "cpus", "memory":
        largest = max(possible, key=lambda task: getattr(task, measure))
        own = (
            min(largest.memory + sizes.JOBS_OWN_MEMORY, max(kind.memory for kind in kinds))
            if largest.memory
            else 0
        )
        job = sizes.at_least(asked, largest._replace(memory=own))
        able = [name for name in named or nodes if name in nodes and sizes.fits(job, nodes[name])]
        if len(able) <= job_size.node_count(options):
            needed.update(
                name for name in able if is_whole or not sizes.fits(job, sizes.without(nodes[name], [driver]))
            )
    if not needed or len(needed) < len(nodes):
        return Room(sorted(needed))
    most = sizes.at_least(*possible)
    least = Size._make(map(min, zip(*kinds, strict=True)))
    raised = NodeSize(
        least.gpus if most.gpus > asked.gpus else None,
        least.cpus if most.cpus > asked.cpus and not is_whole else None,
        least.memory if most.memory > asked.memory and least.memory < sizes.ANY else None,
    )
    return Room(one_job=job_size.resized(options, raised, one_node=False))


def _size_of_node(node: NodeSize) -> Size:
    memory = node.memory if node.memory and node.memory > sizes.UNTRACKED_MEMORY else sizes.ANY
    return sizes.UNLIMITED._replace(gpus=node.gpus or 0, cpus=node.cpus or sizes.ANY, memory=memory)
