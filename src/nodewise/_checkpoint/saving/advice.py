"""Warnings about a save that works, but may not do what the user means."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..state import items
from ..storage.catalog import Rules
from .snapshot import Assignment


def for_save(
    named: Iterable[tuple[str, Any]],
    assignment: Assignment,
    rules: Rules,
    metrics: Mapping[str, float],
    perishable: Path | None,
) -> Iterator[str]:
    for name in assignment.unequal:
        yield (
            f"state[{name!r}] is not the same on all ranks, and rank 0's is saved. Name what differs in per_rank, "
            "or give a loader to nw.prepare, with split=False if it already gives each rank its own share. A "
            "model's weights stay the same only if their gradients are averaged."
        )
    for name, item in named:
        if items.is_optimizers_state(item):
            yield (
                f"{name!r} looks like an optimizer's state_dict(), which does not follow the optimizer. Unless you "
                "renew it for each save and load it after resume, give the optimizer itself."
            )
    if perishable:
        yield (
            f"{perishable} is in the nodes' memory or on their own disks. Many sites wipe local disks between "
            "jobs, and a requeued job may get other nodes. Give a mirror, or use shared storage, unless these "
            "disks outlast the job."
        )
    if rules.best and metrics and rules.best[0] not in metrics:
        yield (
            f"A save whose metrics lack {rules.best[0]!r} can never be the best. Until one has it, the best by each "
            "of the other metrics is kept."
        )
