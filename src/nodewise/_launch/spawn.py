"""`spawn`: runs a function on every rank, and makes the ranks if no launcher has."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from .._base.arguments import whole_number
from .._base.errors import BadValue, NodewiseError, RankLost
from .._base.exit_hooks import UNFINISHED
from .._base.processes import STOP_SIGNALS
from .._base.text import warn
from .._collective import identity, session
from .._collective.alone import is_alone
from .._schedulers.container import Words, container_of
from .._schedulers.hosts import host_names
from .._stopping import task
from .._watch import limits
from .._watch.progress import paused
from .agent import spawned
from .agent.bootstrap import SPAWNED
from .interruptions import caught
from .launcher import Launcher
from .options import Launch
from .result import AttemptResult

T = TypeVar("T")


def spawn(
    fn: Callable[..., T],
    *args: Any,
    per_node: int | None = None,
    simulate_nodes: int = 1,
    restarts: int = 0,
    spares: int = 0,
    min_nodes: int | None = None,
    stall_after: float | Literal["off"] | None = None,
    hosts: str | Sequence[str] | None = None,
    inside: Words | None = None,
    python: str | os.PathLike[str] | None = None,
) -> list[T]:
    """Run `fn(*args)` on every rank, and return their values in rank order, or raise the first cause.

    It starts `per_node` ranks on this machine, or on each node of the allocation that it is in. The default is
    one for each GPU, or else one. The calling script is not imported again, so it needs no `__main__` guard.
    Under a launcher that already made the ranks, every rank must call it, and those ranks are used.

    The other keywords are `nodewise run`'s options of those names. A restart calls `fn` again on every rank.
    """
    per_node = None if per_node is None else whole_number(per_node, "per_node", 1)
    simulate_nodes = whole_number(simulate_nodes, "simulate_nodes", 1)
    restarts = whole_number(restarts, "restarts", 0)
    spares = whole_number(spares, "spares", 0)
    min_nodes = None if min_nodes is None else whole_number(min_nodes, "min_nodes", 1)
    limit = limits.check(stall_after, "stall_after")
    names = [] if hosts is None else host_names(hosts)
    container = container_of(inside, python)
    if not callable(fn):
        raise BadValue(
            f"nw.spawn was given {fn!r}, which is not a function. Write nw.spawn(fn, *args, per_node=N)."
        )
    if not is_alone() and identity.locate().world_size != 1:
        if names or container.is_given:
            raise BadValue(
                "nw.spawn was given hosts=, inside= or python=, but a launcher has made its ranks already. Start the "
                "script with plain python, or give those options to `nodewise run`."
            )
        if (restarts or spares or min_nodes or stall_after) and identity.is_main():
            warn(
                "nw.spawn did not start these ranks, so restarts, spares, min_nodes and stall_after have no "
                "effect. Give them to `nodewise run`, or set NODEWISE_STALL_AFTER."
            )
        return _on_existing_ranks(lambda: fn(*args), per_node)

    launch = Launch(
        [SPAWNED],
        per_node,
        simulate_nodes if simulate_nodes > 1 else None,
        restarts,
        spares,
        min_nodes,
        limit,
        call=spawned.dump_call(fn, args),
        hosts=names,
        container=container,
    )
    allocation = launch.allocation(may_use_the_job=not is_alone())
    with caught([*STOP_SIGNALS, signal.SIGINT]) as signals, paused:
        if task.asked_to_stop:
            signals.append(signal.SIGUSR1)
        launcher = Launcher(launch, allocation, signals)
        result = launcher.run()
        if os.environ.get("NODEWISE_TASK"):
            _tell_the_map(result)
        if launcher.requeue():
            warn(f"the first cause: {result.why}")
            sys.exit(UNFINISHED)
    return _values(result)


def _tell_the_map(result: AttemptResult) -> None:
    """These ranks are one task of a map, so their saves and their stop are that task's."""
    if result.saved is not None or result.has_saved:
        task.note_progress()
    if result.stopped_by:
        task.asked_to_stop = True
        task.was_told |= bool(result.unfinished or result.deaths or not result.hosts)


def _values(result: AttemptResult) -> list[Any]:
    """What the ranks returned. If they did not, this raises or exits as the function itself would have."""
    if result.interrupted_by == signal.SIGINT:
        raise KeyboardInterrupt
    if result.interrupted_by:
        raise BrokenPipeError
    if result.deaths:
        cause = result.cause
        if result.was_ended_by_stop_signal:
            sys.exit(cause.status)
        if cause.error:
            raise spawned.load(cause.error).rebuild(cause.host)
        if cause.is_tie:
            raise RankLost(result.why)
        if result.hosts:
            raise RankLost(result.why, cause.rank, cause.host)
        raise NodewiseError(result.why)
    if result.unfinished or not result.hosts:
        sys.exit(result.unfinished or UNFINISHED)
    for rank, host in enumerate(result.hosts):
        if rank not in result.values:
            raise RankLost(f"rank {rank} on {host} exited before the function returned.", rank, host)
    return [spawned.load(result.values[rank]) for rank in range(len(result.hosts))]


def _on_existing_ranks(work: Callable[[], T], per_node: int | None) -> list[T]:
    ranks = session.current()
    if ranks.rank == 0 and per_node not in (None, len(ranks.node_ranks)):
        warn(
            f"nw.spawn uses the {ranks.world_size} ranks that {ranks.placement.launcher} made, "
            f"{len(ranks.node_ranks)} on this node, and not per_node={per_node}."
        )
    with ranks.block("spawn"):
        result = work()
    results: list[T] = ranks.exchange("spawn", result)
    return results
